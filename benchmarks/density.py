"""Test log-likelihood of the defaults beside tuned mixtures, KDE and zuko's spline flow.

    python benchmarks/density.py FOLDER [--tables magic ...] [--seeds 0 1 2] [--rivals]

FOLDER holds NAME.npz files with the arrays `train` and `test`. `--rivals` needs `pip install zuko`.
"""

import argparse
import copy
import math
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import ebm
from ebm.baselines import GMM, KDE
from ebm.evaluation.baselines import Baseline
from ebm.evaluation.metrics import classifier_accuracy
from ebm.losses import FixedNoise, NoiseLadder
from ebm.transforms.transform import Transform

VARIANTS = {
    "default": {},
    "exact": {"loss": "exact"},
    "ssm": {"loss": "ssm"},
    "no_blend": {"anchor": False},
    "no_contrast": {"contrastive": 0.0},
    "plain": {"loss": "ssm", "noise": "none", "transform_kind": "standardize"},
    "no_relief": {"transform_kind": "warp"},
    "no_warp": {"transform_kind": "whiten"},
    "no_level_term": {"noise": NoiseLadder(level_weight=0.0)},
    "no_knee": {"noise": NoiseLadder(knee=0.0, level_weight=0.5)},
    "no_ladder": {"noise": FixedNoise(0.1)},
}


class Flow:
    """zuko's neural spline flow, with averaged weights and early stopping."""

    def fit(self, x, validation):
        import zuko

        x, validation = x.float(), validation.float()
        flow = zuko.flows.NSF(x.shape[1], transforms=3, hidden_features=(128, 128))
        average = torch.optim.swa_utils.AveragedModel(
            flow, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.99)
        )
        optimizer, best, misses = torch.optim.Adam(flow.parameters(), 2e-3), -math.inf, 0
        while misses < 15:
            for _ in range(50):
                optimizer.zero_grad()
                (-flow().log_prob(x[torch.randint(len(x), (256,))]).mean()).backward()
                optimizer.step()
                average.update_parameters(flow)
            with torch.no_grad():
                score, misses = float(average.module().log_prob(validation).mean()), misses + 1
            if score > best:
                best, misses, self.flow = score, 0, copy.deepcopy(average.module)
        return self

    @torch.no_grad()
    def score_samples(self, x):
        return self.flow().log_prob(x.float())

    @torch.no_grad()
    def sample(self, n, seed):
        torch.manual_seed(seed)
        return self.flow().sample((n,)).double()


RIVALS = {
    "kde": (KDE, "whiten"),
    "gmm": (GMM, "whiten"),
    "flow": (Flow, "whiten"),
    "warped_gmm": (GMM, "warp"),
    "warped_flow": (Flow, "warp"),
    "fine_gmm": (GMM, "fine"),
    "fine_flow": (Flow, "fine"),
}


def fit_rival(name, train, seed):
    kind, transform_kind = RIVALS[name]
    torch.manual_seed(seed)
    rows, held = train[torch.randperm(len(train))], round(0.12 * len(train))
    transform = Transform.fit(rows[held:], transform_kind)
    y = transform.forward(rows)[0]
    rival = Baseline(kind().fit(y[held:], y[:held]), transform)
    return rival.log_prob, rival.sample, ""


def fit_ebm(name, train, seed):
    density = ebm.DensityEstimator(random_state=seed, **VARIANTS[name]).fit(train).density_
    log_z, latent = density.log_z, density.latent
    note = f"{latent.transform.kind} {latent.network.sigma:.3f} {log_z.method} ±{log_z.stderr:.3f}"
    refuse = lambda x: np.array([math.nan])  # noqa: E731
    return density.log_prob if log_z.converged else refuse, density.sample, log_z.failure or note


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tables", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=["default"])
    parser.add_argument("--rivals", nargs="*", choices=RIVALS)
    options = parser.parse_args()
    rivals = [] if options.rivals is None else options.rivals or list(RIVALS)
    results = []
    for table in options.tables or sorted(path.stem for path in options.folder.glob("*.npz")):
        arrays = np.load(options.folder / f"{table}.npz")
        train, test = (torch.tensor(arrays[key]).double() for key in ("train", "test"))
        whitening = Transform.fit(train, "whiten")
        for name in [*options.variants, *rivals]:
            for seed in options.seeds:
                start = time.perf_counter()
                log_prob, sample, note = (fit_rival if name in RIVALS else fit_ebm)(
                    name, train, seed
                )
                seconds = time.perf_counter() - start
                clouds = (torch.as_tensor(sample(len(test), seed)), test)
                views = [torch.cat([x, whitening.forward(x)[0]], 1) for x in clouds]
                nats, accuracy = float(log_prob(test).mean()), classifier_accuracy(*views, seed)
                results.append((table, name, nats, seconds, accuracy))
                print(
                    f"{table} {name} {seed}: {nats:.3f} nats, {seconds:.0f} s, {accuracy:.3f}",
                    note,
                    flush=True,
                )
    frame = pd.DataFrame(results, columns=["table", "model", "nats", "seconds", "classifier"])
    print(frame.groupby(["table", "model"], sort=False).mean().unstack(0).round(3).to_string())


if __name__ == "__main__":
    main()
