"""Held-out likelihood during training, quick enough to ask for many times."""

import math
from typing import NamedTuple

import torch
from torch import nn

from ebm.nets.level import Level
from ebm.normalizer.importance import log_mean_weight
from ebm.samplers.chains import Mover, anneal, effective_size
from ebm.samplers.mala import MALA
from ebm.samplers.proposal import Proposal, bridge
from ebm.tensors import generator_for
from ebm.training.problem import Problem

MOST_ROWS = 5000
FEWEST_EFFECTIVE_DRAWS = 20


class Verdict(NamedTuple):
    """The likelihood is in the data's units; `merit` is what selection goes by."""

    merit: float
    log_likelihood: float
    sigma: float


class Validator:
    """Every call uses the same importance draws, so their error largely cancels in comparisons."""

    def __init__(self, problem: Problem, sigmas: list[float], draws: int, seed: int) -> None:
        self.problem, self.sigmas, self.seed = problem, sigmas, seed
        self.rows = problem.splits.val.take(slice(MOST_ROWS))
        y, log_det = problem.transform.forward(self.rows.x)
        self.y, self.log_det = (
            y.float(),
            log_det + problem.splits.schema.log_stretch(self.rows.values),
        )
        self.proposal = Proposal(problem.guide)
        self.draws = self.proposal.sample(draws, generator_for(seed, "validation"))
        self.proposal_energy = self.proposal(self.draws)

    def guide_log_likelihood(self) -> float:
        return self.rows.mean(self.log_det + self.problem.guide.log_prob(self.y.double()))

    @torch.no_grad()
    def log_z(self, level: Level) -> tuple[float, float]:
        log_weights = self.proposal_energy - level(self.draws)
        if effective_size(log_weights) < FEWEST_EFFECTIVE_DRAWS:
            mover = Mover(MALA(), generator_for(self.seed))
            path = bridge(self.proposal, level, 48)
            log_weights = anneal(path, self.draws[:256], mover, 1, resampling=False)[1]
        return log_mean_weight(log_weights)

    def _judge(self, net: nn.Module, sigma: float) -> Verdict:
        level = self.problem.level(net, sigma)
        log_z, stderr = self.log_z(level)
        likelihood = self.rows.mean(self.log_det - level(self.y)) - log_z
        # An uncertain log Z is usually too low, which flatters the likelihood.
        merit = likelihood - 2 * stderr
        return Verdict(merit if math.isfinite(merit) else -math.inf, likelihood, sigma)

    def __call__(self, net: nn.Module, near: float = 0.0) -> Verdict:
        """At the best of the candidate noise levels, climbing from the one closest to `near`."""
        index = min(range(len(self.sigmas)), key=lambda i: abs(self.sigmas[i] - near))
        best = self._judge(net, self.sigmas[index])
        for onward in (self.sigmas[index + 1 :], self.sigmas[:index][::-1]):
            for sigma in onward:
                if (verdict := self._judge(net, sigma)).merit <= best.merit:
                    break
                best = verdict
            if best.sigma != self.sigmas[index]:
                break
        return best
