"""Independent draws, for an energy that its proposal nearly matches."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ebm.distributions.proposal import log_ratio
from ebm.samplers.strategies import Ladder, Target
from ebm.tensors import uniform_like

PILOT_DRAWS, MOST_VALUES = 4096, 2**18
LOST_SHARE, LOWEST_ACCEPTANCE = 0.01, 0.02


@dataclass(frozen=True)
class Rejection:
    """Accept a draw of the proposal with chance w / M, or else fall back on `Ladder`.

    M cuts off a hundredth of the mass of the weights w, which bounds the error in any probability.
    The weights must also add up to `log_z`: if they do not, the proposal misses a mode.
    """

    log_z: float

    @torch.no_grad()
    def draw(self, target: Target, n: int, generator: torch.Generator) -> Tensor:
        def weighed(size: int) -> tuple[Tensor, Tensor]:
            x = target.proposal.sample(size, generator)
            return x, (log_ratio(target.energy, target.proposal, x) - self.log_z).exp()

        x, weights = weighed(PILOT_DRAWS)
        ordered = weights.sort(descending=True).values
        lost = (ordered.cumsum(0) - ordered * torch.arange(1, PILOT_DRAWS + 1)) / PILOT_DRAWS
        bound = float(ordered[int((lost <= LOST_SHARE).sum()) - 1])
        error = min(3 * float(weights.std()) / math.sqrt(PILOT_DRAWS) + LOST_SHARE, 0.1)
        if not (bound < 1 / LOWEST_ACCEPTANCE and abs(float(weights.mean()) - 1) < error):
            return Ladder().draw(target, n, generator)
        kept = [x[uniform_like(weights, generator) * bound < weights]]
        while (missing := n - sum(map(len, kept))) > 0:
            x, weights = weighed(
                min(math.ceil(1.1 * missing * bound) + 64, MOST_VALUES // x.shape[1])
            )
            kept.append(x[uniform_like(weights, generator) * bound < weights])
        return torch.cat(kept)[:n]
