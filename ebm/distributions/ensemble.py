"""The mean of several Gaussian mixtures, which is well ahead of any one of them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ebm.distributions.em import Statistics, initial_mixture, run_em
from ebm.distributions.fitting import MOST_COVARIANCE_VALUES, MOST_ROWS, pooled
from ebm.distributions.mixture import Mixture

SIZES = (1.0, 1.5, 0.7, 2.0, 1.25, 0.5, 1.0, 0.85)  # times the size that was tuned for one
RIDGES = (1e-6, 1e-5, 1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1)
# Many rows leave less to gain from more members, each of which slows every later use.
FEWEST_MEMBERS, MEMBER_ROWS = 3, 40_000
ITERATIONS, TOLERANCE = 30, 3e-3


@dataclass(frozen=True)
class MixtureEnsemble:
    members: list[Mixture]
    ridge: float

    @property
    def mixture(self) -> Mixture:
        joined = self.members[0]
        for count, member in enumerate(self.members[1:], start=2):
            joined = joined.joined(member, 1 / count)
        return joined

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

    def refitted(self, y: Tensor, weights: Tensor) -> "MixtureEnsemble":
        statistics = Statistics(y[:MOST_ROWS], weights[:MOST_ROWS], diagonal=False)
        members = [run_em(statistics, each, self.ridge, 3, TOLERANCE)[0] for each in self.members]
        return replace(self, members=[pooled(each, statistics, self.ridge) for each in members])
