"""Whole samplers: where the chains start, and which transitions carry them to the density."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction
from ebm.distributions.mixture import Mixture
from ebm.distributions.proposal import HeavyTailed, Proposal, bridge
from ebm.errors import EBMError
from ebm.nets.blend import Blend
from ebm.nets.network_energy import NetworkEnergy
from ebm.samplers.chains import Mover, anneal, resample, run_chains
from ebm.samplers.jump import Jump
from ebm.samplers.mala import MALA
from ebm.samplers.state import Kernel, State

# Resampling needs a crowd to keep the modes' weights; a larger one only costs memory.
FEWEST_PARTICLES, MOST_PARTICLES = 1024, 16384
MOST_VALUES = 2**21
LOWEST_RUNG, MOST_UNRENEWED = 0.01, 0.01


class Target(NamedTuple):
    energy: EnergyFunction
    proposal: Proposal
    top_sigma: float | None = None  # of the noise ladder, if the energy was trained on one


@runtime_checkable
class Sampler(Protocol):
    def draw(self, target: Target, n: int, generator: torch.Generator) -> Tensor: ...


def in_crowds(
    crowd: Callable[[int], Tensor], n: int, dim: int, fewest: int = FEWEST_PARTICLES
) -> Tensor:
    count = math.ceil(n / min(MOST_PARTICLES, MOST_VALUES // dim))
    size = max(math.ceil(n / count), fewest)
    return torch.cat([crowd(size) for _ in range(count)])[:n]


@dataclass(frozen=True)
class Ladder:
    """Sequential Monte Carlo down the noise ladder.

    At each of `levels` rungs the particles are reweighted, resampled if their weights have grown
    uneven, and given `moves` MALA steps. At the bottom, `jumps` global moves part the copies that
    resampling made. An energy with no ladder is reached by tempering from the proposal instead.
    """

    levels: int = 24
    moves: int = 2
    jumps: int = 10

    def __post_init__(self) -> None:
        if self.levels < 2 or min(self.moves, self.jumps) < 0:
            raise EBMError("The ladder needs two or more levels, and no negative count of moves.")

    def path(self, target: Target) -> tuple[Proposal, list[EnergyFunction]]:
        energy, proposal, top = target
        levels = round(self.levels * max(1, math.sqrt(proposal.dim / 10)))
        if isinstance(energy, Blend):  # only the network's share is left to bring in
            levels = min(levels, max(8, round(levels * (1 - energy.share))))
        if top is None or not (
            isinstance(energy, NetworkEnergy) and isinstance(proposal, HeavyTailed)
        ):
            return proposal, bridge(proposal, energy, levels)
        mean, covariance = proposal.mixture.moments()
        start = HeavyTailed(Mixture(mean.new_ones(1), mean[None], covariance[None]))
        ends = [math.log10(sigma) for sigma in (top, max(energy.sigma, LOWEST_RUNG))]
        rungs = [energy.at(sigma) for sigma in torch.logspace(ends[0], ends[1], levels).tolist()]
        return start, [*bridge(start, rungs[0], 4), *rungs[1:-1], energy]

    @torch.no_grad()
    def draw(self, target: Target, n: int, generator: torch.Generator) -> Tensor:
        start, path = self.path(target)
        mover, jump = Mover(MALA(), generator), Jump(target.proposal)
        reusable: State | None = None

        def crowd(particles: int) -> Tensor:
            nonlocal reusable
            state = reusable
            if state is None:
                x = start.sample(particles, generator)
                mover.size = float(x.diff(dim=0).abs().median(0).values.min()) / 2
                state, log_weights = anneal(path, x, mover, self.moves, resampling=True)
                state = state.take(resample(log_weights, particles, generator))
            stayed = torch.ones_like(state.value, dtype=torch.bool)
            for _ in range(self.jumps):
                landed = jump.step(target.energy, state, generator)
                stayed &= (landed.x == state.x).all(1)
                state = mover.move(target.energy, landed, gain=0.2)
            # Once the jumps renew nearly every particle, they alone make a fresh crowd of this one.
            reusable = state if stayed.float().mean() < MOST_UNRENEWED else None
            return state.x

        return in_crowds(crowd, n, start.dim)


@dataclass(frozen=True)
class Markov:
    """One chain for each sample, run for `steps` from importance-resampled starts."""

    kernel: Kernel = field(default_factory=MALA)
    steps: int = 200

    @torch.no_grad()
    def draw(self, target: Target, n: int, generator: torch.Generator) -> Tensor:
        return in_crowds(
            lambda size: self._crowd(target, size, generator), n, target.proposal.dim, 1
        )

    def _crowd(self, target: Target, n: int, generator: torch.Generator) -> Tensor:
        # Local moves never correct the modes' weights, so the starts must have them right.
        pool = target.proposal.sample(max(8 * n, MOST_PARTICLES), generator)
        start = pool[resample(target.proposal(pool) - target.energy(pool), n, generator)]
        settled = self.steps // 4 + 1
        chains = run_chains(
            target.energy, start, self.kernel, self.steps - settled, 1, generator, settled
        )
        return chains.draws[-1]
