"""Independent draws, for an energy that its proposal nearly matches."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ebm.distributions.proposal import importance_log_weights
from ebm.nets.blend import Blend
from ebm.parallel import side_by_side
from ebm.samplers.strategies import Ladder, Target
from ebm.tensors import generator_for, uniform_like

PILOT_DRAWS, ROUND_VALUES = 32_768, 2**18
MOST_DRAWS_A_SAMPLE = 100  # beyond which the ladder is quicker
BOUNDS = 50 * 0.85 ** torch.arange(25)
LOST_SHARE, MOST_LOST_SHARE = 0.002, 0.02


@dataclass(frozen=True)
class Rejection:
    """Accept a draw of the proposal with chance w / M, or else fall back on `Ladder`.

    A blend states the bound M on its weights w, so its samples are exact. For any other energy we
    take the smallest that keeps within `LOST_SHARE` of what 50 would keep. `log_z` then shows how
    much is lost in all, and so whether the proposal misses a mode.
    """

    log_z: float

    def _weighed(self, target: Target, n: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        x = target.proposal.sample(n, generator)
        log_weights = importance_log_weights(target.energy, target.proposal, x)
        return x, (log_weights - self.log_z).exp().float()

    def _bound(self, target: Target, generator: torch.Generator) -> float:
        if isinstance(target.energy, Blend):
            return math.exp(target.energy.ceiling - self.log_z)
        weights = self._weighed(target, PILOT_DRAWS, generator)[1]
        masses = weights.minimum(BOUNDS.to(weights)[:, None]).mean(1)
        if not abs(masses[0] - 1) < MOST_LOST_SHARE:
            return math.inf
        return float(BOUNDS[int((masses >= masses[0] - LOST_SHARE).sum()) - 1])

    @torch.no_grad()
    def draw(self, target: Target, n: int, generator: torch.Generator) -> Tensor:
        if (bound := self._bound(target, generator)) > MOST_DRAWS_A_SAMPLE:
            return Ladder().draw(target, n, generator)

        def accepted(size: int, seed: int) -> Tensor:
            own = generator_for(seed, device=generator.device)
            if isinstance(target.energy, Blend):
                return target.energy.accepted_draws(size, own)
            x, weights = self._weighed(target, size, own)
            return x[uniform_like(weights, own) * bound < weights]

        kept: list[Tensor] = []
        while (missing := n - sum(map(len, kept))) > 0:
            draws = bound * (missing + 2 * math.sqrt(missing)) + 16
            rounds = math.ceil(draws * target.proposal.dim / ROUND_VALUES)
            seeds = torch.randint(2**62, (rounds,), generator=generator, device=generator.device)
            kept += side_by_side(partial(accepted, math.ceil(draws / rounds)), seeds.tolist())
        return torch.cat(kept)[:n]
