"""Imputation beside scikit-learn's imputers, and denoising beside a GMM's posterior mean.

    python benchmarks/gaps_and_noise.py FOLDER [--tables magic ...]

FOLDER holds NAME.npz files with the arrays `train` and `test`. Errors are root mean squares over
standardised columns. The imputers all see one table, a fifth of whose cells are hidden.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer

import ebm

HIDDEN_SHARE, NOISE = 0.2, 0.3


def rms(errors):
    return float(np.sqrt(np.mean(np.square(errors))))


def imputation(x, random):
    hidden, mean, std = random.random(x.shape) < HIDDEN_SHARE, x.mean(0), x.std(0)
    gappy, start = np.where(hidden, np.nan, x), time.perf_counter()
    filled, lower, upper = ebm.DensityEstimator(random_state=0).fit(gappy).density_.impute(gappy)
    seconds, z = time.perf_counter() - start, (x - mean) / std
    rivals = [
        rms((imputer.fit_transform((gappy - mean) / std) - z)[hidden])
        for imputer in (KNNImputer(), IterativeImputer(random_state=0))
    ]
    covered = ((lower <= x) & (x <= upper))[hidden].mean()
    return (
        f"imputation: ebm {rms(((filled - x) / std)[hidden]):.3f}, KNN {rivals[0]:.3f}, "
        f"iterative {rivals[1]:.3f}; 90% intervals cover {covered:.1%}; {seconds:.0f} s"
    )


def gmm_posterior_mean(gmm, noisy, sigma):
    weights, means, covariances = gmm.weights_, gmm.means_, gmm.covariances_
    blurred = covariances + torch.tensor(sigma**2).diag()
    rows = torch.tensor(noisy)[:, None]
    fits = torch.distributions.MultivariateNormal(means, blurred).log_prob(rows)
    each = means + torch.einsum(
        "nkd,kde->nke", rows - means, torch.linalg.solve(blurred, covariances)
    )
    return ((fits + weights.log()).softmax(1)[..., None] * each).sum(1).numpy()


def denoising(train, test, random):
    std = train.std(0)
    noisy = test + NOISE * std * random.standard_normal(test.shape)
    ours = ebm.DensityEstimator(random_state=0).fit(train).density_.denoise(noisy, NOISE * std)
    theirs = gmm_posterior_mean(ebm.baselines.GMM().fit(train), noisy, NOISE * std)
    return f"denoising: ebm {rms((ours - test) / std):.4f}, GMM {rms((theirs - test) / std):.4f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tables", nargs="+", default=["white_wine", "parkinsons", "magic"])
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="sklearn")
    for table in options.tables:
        train, test = (
            np.load(options.folder / f"{table}.npz")[k].astype(float) for k in ("train", "test")
        )
        random = np.random.default_rng(0)
        print(table, imputation(np.vstack([train, test]), random), flush=True)
        print(table, denoising(train, test, random), flush=True)


if __name__ == "__main__":
    main()
