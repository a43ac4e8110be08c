"""log Z on densities whose normaliser is known: its error, and how often the interval covers.

    python benchmarks/normalizer.py [--trials 13] [--dims 10 50 200]

Each trial gets 20,000 fresh exact samples to fit its proposal to. Every energy here has log Z = 0.
"""

import argparse
import math
import time

import torch
from torch.distributions import Normal, StudentT

from ebm.normalizer import estimate_log_z

SAMPLES, FREEDOM = 20_000, 3.0


def log_normal(x, mean=0.0, std=1.0):
    return Normal(mean, std, validate_args=False).log_prob(x).sum(1)


class Funnel:
    """Neal's: v ~ N(0, 3²), and the rest N(0, exp v)."""

    def sample(self, z):
        return torch.cat([3 * z[:, :1], z[:, 1:] * (1.5 * z[:, :1]).exp()], 1)

    def energy(self, x):
        v = x[:, :1].double().clamp(-300, 300)
        return -(log_normal(v, std=3.0) + log_normal(x[:, 1:], std=(v / 2).exp())).float()


class Banana:
    """Haario's: a Gaussian with x₁ ~ N(0, 10²), and x₂ bent by 0.1 (x₁² − 100)."""

    def sample(self, z):
        return torch.cat([10 * z[:, :1], z[:, 1:2] + 10 * (z[:, :1] ** 2 - 1), z[:, 2:]], 1)

    def energy(self, x):
        bend = 0.1 * (x[:, :1] ** 2 - 100)
        return -log_normal(x[:, :1], std=10.0) - log_normal(x[:, 1:2], bend) - log_normal(x[:, 2:])


class HeavyTails:
    """Independent Student t coordinates with three degrees of freedom."""

    def sample(self, z):
        return StudentT(FREEDOM).sample(z.shape)

    def energy(self, x):
        return -StudentT(FREEDOM, validate_args=False).log_prob(x).sum(1)


class Modes:
    """0.8 N(−3, I) + 0.2 N(3, I/4)."""

    def sample(self, z):
        return torch.where(torch.rand(len(z), 1) < 0.8, z - 3, z / 2 + 3)

    def energy(self, x):
        return -torch.logaddexp(
            math.log(0.8) + log_normal(x, -3.0), math.log(0.2) + log_normal(x, 3.0, 0.5)
        )


TARGETS = {"funnel": Funnel(), "banana": Banana(), "heavy_tails": HeavyTails(), "modes": Modes()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=13, help="for each target")
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--dims", nargs="+", type=int, default=[10, 50, 200])
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    options = parser.parse_args()
    print(
        "| Target | d | Largest error | Covered | Annealed | Refused | Seconds |\n"
        + "|---" * 7
        + "|"
    )
    for d in options.dims:
        for name in options.targets:
            target, found, start = TARGETS[name], [], time.perf_counter()
            for trial in range(options.first_seed, options.first_seed + options.trials):
                torch.manual_seed(trial)
                found.append(
                    estimate_log_z(
                        target.energy, target.sample(torch.randn(SAMPLES, d)), seed=trial
                    )
                )
            trusted = [each for each in found if each.converged]
            error = max((abs(each.value) for each in trusted), default=math.nan)
            covered = sum(each.interval[0] <= 0 <= each.interval[1] for each in trusted)
            annealed = sum(each.method == "annealing" for each in found)
            seconds = (time.perf_counter() - start) / len(found)
            print(
                f"| {name} | {d} | {error:.3f} | {covered} of {len(found)} | {annealed} | "
                f"{len(found) - len(trusted)} | {seconds:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
