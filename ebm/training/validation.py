"""Held-out likelihood of a table during training, quick enough to ask for many times."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ebm.data.splits import Rows
from ebm.distributions.proposal import Proposal, bridge
from ebm.nets.network_energy import NetworkEnergy
from ebm.normalizer.importance import log_mean_weight
from ebm.samplers.chains import Mover, anneal, effective_size
from ebm.samplers.state import Kernel
from ebm.tensors import generator_for
from ebm.training.problem import Validation
from ebm.transforms.transform import Transform

MOST_ROWS, DRAWS, FINAL_DRAWS = 5000, 6000, 30_000
FEWEST_EFFECTIVE_DRAWS, FEWEST_TEMPERATURES, CHAINS = 20, 48, 256


class LikelihoodValidator:
    """Every call uses the same importance draws, so their error largely cancels in comparisons."""

    def __init__(
        self,
        rows: Rows,
        log_rest: Callable[[Rows], Tensor],
        transform: Transform,
        level: Callable[[nn.Module, float], NetworkEnergy],
        proposal: Proposal,
        kernel: Kernel,
        sigmas: list[float],
        draws: int,
        seed: int,
        moves: int = 1,  # at each temperature
    ) -> None:
        self.level, self.proposal, self.kernel, self.moves = level, proposal, kernel, moves
        self.sigmas, self.seed, self.rows = sigmas, seed, rows.take(slice(MOST_ROWS))
        y, log_det = transform.forward(self.rows.x)
        self.y, self.log_det = y.float(), log_det + log_rest(self.rows)
        self.draws = proposal.sample(draws, generator_for(seed, "validation"))
        self.proposal_energy = proposal(self.draws)

    @torch.no_grad()
    def log_z(self, level: NetworkEnergy) -> tuple[float, float]:
        log_weights = self.proposal_energy - level(self.draws)
        if effective_size(log_weights) < FEWEST_EFFECTIVE_DRAWS:
            mover = Mover(self.kernel, generator_for(self.seed))
            path = bridge(self.proposal, level, max(FEWEST_TEMPERATURES, self.y.shape[1]))
            log_weights = anneal(path, self.draws[:CHAINS], mover, self.moves, resampling=False)[1]
        return log_mean_weight(log_weights)

    def _at(self, net: nn.Module, sigma: float) -> Validation:
        level = self.level(net, sigma)
        log_z, stderr = self.log_z(level)
        likelihood = self.rows.mean(self.log_det - level(self.y)) - log_z
        # An uncertain log Z is usually too low, which flatters the likelihood.
        merit = likelihood - 2 * stderr
        return Validation(merit if math.isfinite(merit) else -math.inf, likelihood, sigma)

    def __call__(self, net: nn.Module, near: float = 0.0) -> Validation:
        return climb(partial(self._at, net), self.sigmas, near)


def climb(at: Callable[[float], Validation], sigmas: list[float], near: float) -> Validation:
    """The best of the candidate noise levels that is reached from the one closest to `near`."""
    index = min(range(len(sigmas)), key=lambda i: abs(sigmas[i] - near))
    best = at(sigmas[index])
    for onward in (sigmas[index + 1 :], sigmas[:index][::-1]):
        for sigma in onward:
            if (validation := at(sigma)).merit <= best.merit:
                break
            best = validation
        if best.sigma != sigmas[index]:
            break
    return best
