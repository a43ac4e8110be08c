"""The mean of several Gaussian mixtures, which is well ahead of any one of them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction
from ebm.distributions.em import Statistics, initial_mixture, run_em
from ebm.distributions.fitting import MOST_COVARIANCE_VALUES, MOST_ROWS, pooled
from ebm.distributions.mixture import Mixture

SIZES = (1.0, 1.5, 0.7, 2.0, 1.25, 0.5, 1.0, 0.85)  # times the size that was tuned for one
RIDGES = (1e-6, 1e-5, 1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1)
# Many rows leave less to gain from more members, each of which slows every later use.
FEWEST_MEMBERS, MEMBER_ROWS = 3, 40_000
ITERATIONS, TOLERANCE = 30, 3e-3
# The share of the rows that a patch is fitted to, and of the probability that it gets.
PATCHED_ROWS, PATCH_MASS, ROWS_A_PATCH_COMPONENT = 0.15, 0.1, 40


@dataclass(frozen=True)
class MixtureEnsemble:
    members: list[Mixture]
    ridge: float
    patch: Mixture | None = None

    @property
    def mixture(self) -> Mixture:
        joined = self.members[0]
        for count, member in enumerate(self.members[1:], start=2):
            joined = joined.joined(member, 1 / count)
        return joined.joined(self.patch, PATCH_MASS) if self.patch else joined

    @classmethod
    def fit(
        cls, tuned: Mixture, y: Tensor, weights: Tensor, held: Tensor, generator: torch.Generator
    ) -> "MixtureEnsemble":
        """Around a `tuned` mixture of standardised rows. `held` rows choose the ridge."""
        statistics = Statistics(y[:MOST_ROWS], weights[:MOST_ROWS], diagonal=False)
        refits = {ridge: run_em(statistics, tuned, ridge, 1, 0)[0] for ridge in RIDGES}
        ridge = max(refits, key=lambda ridge: float(refits[ridge].log_prob(held).mean()))
        count = max(FEWEST_MEMBERS, MEMBER_ROWS // len(y))
        members, room = [refits[ridge]], MOST_COVARIANCE_VALUES // y.shape[1] ** 2
        for factor in SIZES[1:count]:
            size = max(1, min(round(factor * len(tuned.weights)), len(y) // 10))
            if size + sum(len(member.weights) for member in members) <= room:
                start = initial_mixture(statistics, size, ridge, generator)
                members.append(run_em(statistics, start, ridge, ITERATIONS, TOLERANCE)[0])
        return cls([pooled(each, statistics, ridge) for each in members], ridge)

    def patched(
        self, energy: EnergyFunction, y: Tensor, weights: Tensor, generator: torch.Generator
    ) -> "MixtureEnsemble | None":
        """With more components on the rows that `energy` fits far better, if there are enough.

        EM seldom finds a thin sheet inside a broad cloud, but it does once the cloud is gone.
        """
        y, weights = y[:MOST_ROWS], weights[:MOST_ROWS]
        count = int(PATCHED_ROWS * len(y))
        size = min(len(self.members[0].weights), count // max(ROWS_A_PATCH_COMPONENT, y.shape[1]))
        if size < 2:
            return None
        worst = (-self.mixture.log_prob(y) - energy(y)).topk(count).indices
        statistics = Statistics(y[worst], weights[worst], diagonal=False)
        start = initial_mixture(statistics, size, self.ridge, generator)
        patch = run_em(statistics, start, self.ridge, ITERATIONS, TOLERANCE)[0]
        return replace(self, patch=pooled(patch, statistics, self.ridge))

    def refitted(self, y: Tensor, weights: Tensor) -> "MixtureEnsemble":
        statistics = Statistics(y[:MOST_ROWS], weights[:MOST_ROWS], diagonal=False)
        members = [run_em(statistics, each, self.ridge, 3, TOLERANCE)[0] for each in self.members]
        return replace(self, members=[pooled(each, statistics, self.ridge) for each in members])
