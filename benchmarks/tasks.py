"""Seconds for what a user waits on: a default fit, then sampling, imputing and denoising.

    python benchmarks/tasks.py TABLE.npz [--rivals]

TABLE.npz holds the arrays `train` and `test`. `--rivals` needs `pip install zuko`. Only public
names are used, so PYTHONPATH can point at another version of the package.
"""

import argparse

import numpy as np
import torch
from peers import timed
from sklearn.impute import KNNImputer

import ebm

SAMPLES, HIDDEN_SHARE, NOISE = 50_000, 0.2, 0.3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--rivals", action="store_true")
    options = parser.parse_args()
    train, test = (np.load(options.table)[key].astype(float) for key in ("train", "test"))
    random, std = np.random.default_rng(0), train.std(0)
    hidden = random.random(test.shape) < HIDDEN_SHARE
    gappy = np.where(hidden, np.nan, test)
    noisy = test + NOISE * std * random.standard_normal(test.shape)

    def error(rows, cells=...):
        return f"error {np.sqrt(np.mean(((rows - test) / std)[cells] ** 2)):.4f}"

    def report(work, run, quality=lambda _: ""):
        result, seconds = timed(run)
        print(f"{work}: {seconds:.2f} s", quality(result), flush=True)
        return result

    def fit():
        model = ebm.DensityEstimator(random_state=0).fit(train).density_
        assert model.log_z.converged
        return model

    model = report("fit", fit, lambda model: f"{model.log_prob(test).mean():.3f} nats")
    report(f"{SAMPLES} samples", lambda: model.sample(SAMPLES, seed=0))
    report(f"impute {len(test)} rows", lambda: model.impute(gappy)[0], lambda x: error(x, hidden))
    report(f"denoise {len(test)} rows", lambda: model.denoise(noisy, NOISE * std), error)
    if options.rivals:
        import zuko

        # A flow samples at the same rate whatever its weights.
        flow = zuko.flows.NSF(train.shape[1], transforms=3, hidden_features=(128, 128))
        with torch.no_grad():
            report("spline flow", lambda: [flow().sample((SAMPLES // 10,)) for _ in range(10)])
        neighbours = KNNImputer().fit(train / std)
        report(
            "KNNImputer",
            lambda: neighbours.transform(gappy / std) * std,
            lambda x: error(x, hidden),
        )


if __name__ == "__main__":
    main()
