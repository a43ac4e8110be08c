"""Independent draws, for an energy that its proposal nearly matches."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ebm.distributions.proposal import importance_log_weights
from ebm.samplers.strategies import Ladder, Target
from ebm.tensors import uniform_like

PILOT_DRAWS, MOST_VALUES = 8192, 2**18
BOUNDS = 50 * 0.85 ** torch.arange(25)
LOST_SHARE, MOST_LOST_SHARE = 0.01, 0.07


@dataclass(frozen=True)
class Rejection:
    """Accept a draw of the proposal with chance w / M, or else fall back on `Ladder`.

    A bound M on the weights w thins out the places where the proposal has next to nothing. We take
    the smallest that keeps within `LOST_SHARE` of what 50 would keep. `log_z` then shows how much
    is lost in all, and so whether the proposal misses a mode.
    """

    log_z: float

    @torch.no_grad()
    def draw(self, target: Target, n: int, generator: torch.Generator) -> Tensor:
        def weighed(size: int) -> tuple[Tensor, Tensor]:
            x = target.proposal.sample(size, generator)
            log_weights = importance_log_weights(target.energy, target.proposal, x).float()
            return x, (log_weights - self.log_z).exp()

        x, weights = weighed(PILOT_DRAWS)
        masses = weights.minimum(BOUNDS.to(weights)[:, None]).mean(1)
        if not abs(masses[0] - 1) < MOST_LOST_SHARE:
            return Ladder().draw(target, n, generator)
        bound = float(BOUNDS[int((masses >= masses[0] - LOST_SHARE).sum()) - 1])
        kept = [x[uniform_like(weights, generator) * bound < weights]]
        while (missing := n - sum(map(len, kept))) > 0:
            x, weights = weighed(
                min(math.ceil(1.1 * missing * bound) + 64, MOST_VALUES // x.shape[1])
            )
            kept.append(x[uniform_like(weights, generator) * bound < weights])
        return torch.cat(kept)[:n]
