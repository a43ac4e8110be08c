"""A normaliser for each row of a conditional energy: by quadrature, or by importance sampling."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ebm.nets.mixtures import RowMixtures
from ebm.nets.row_energies import RowEnergies
from ebm.normalizer.importance import pareto_k
from ebm.tensors import in_chunks, uniform_like

REACH, TICKS = 6, 19  # the cells span so many standard deviations of each component
CHUNK_POINTS = 2**13
SMALL_SHARE, LARGEST_PARETO_K = 0.01, 0.7


def _interpolated(x: Tensor, known_x: Tensor, known_y: Tensor) -> Tensor:
    """Piecewise linear, along the last axis; `known_x` ascends."""
    x = x.expand(*known_x.shape[:-1], -1).contiguous()
    above = torch.searchsorted(known_x.contiguous(), x).clamp(1, known_x.shape[-1] - 1)
    start, end = known_x.gather(-1, above - 1), known_x.gather(-1, above)
    share = ((x - start) / (end - start)).nan_to_num().clamp(0, 1)
    return known_y.gather(-1, above - 1).lerp(known_y.gather(-1, above), share)


@dataclass(frozen=True)
class Weighted:
    """Each row's density as weighted points, whose weights sum to its Z."""

    points: Tensor  # (B, N, d)
    log_weights: Tensor  # (B, N)

    @property
    def log_z(self) -> Tensor:
        return self.log_weights.logsumexp(1)

    @property
    def mean(self) -> Tensor:
        return (self.log_weights.softmax(1)[..., None] * self.points).sum(1)

    def cdf(self, y: Tensor) -> Tensor:
        """Of each coordinate on its own: (B, d) to (B, d)."""
        return (self.log_weights.softmax(1)[..., None] * (self.points < y[:, None])).sum(1)

    def quantiles(self, levels: Tensor) -> Tensor:
        """Of each coordinate on its own, at `levels` (Q,) or (B, 1, Q): (B, Q, d)."""
        ordered, order = self.points.mT.sort(2)
        shares = self.log_weights.softmax(1)[:, None].expand_as(order).gather(2, order)
        return _interpolated(levels, shares.cumsum(2) - shares / 2, ordered).mT

    def sample(self, n: int, generator: torch.Generator) -> Tensor:
        """(B, n, d): by the inverse CDF in one dimension, or else as n distinct points."""
        if self.points.shape[2] == 1:
            levels = uniform_like(self.points.new_empty(len(self.points), 1, n), generator)
            return self.quantiles(levels)
        gumbel = -(-uniform_like(self.log_weights, generator).log()).log()
        picks = (self.log_weights + gumbel).topk(n).indices
        return self.points.take_along_dim(picks[..., None], 1)

    def are_reliable(self, effective_size: float) -> Tensor:
        """Whether each row's importance weights are worth so many draws, and light-tailed: (B,)."""
        shares = self.log_weights.softmax(1)
        reliable = 1 / shares.square().sum(1) >= effective_size
        # Among nearly equal weights, the shape of the tail is noise.
        for row in (reliable & (shares.amax(1) > SMALL_SHARE)).nonzero()[:, 0]:
            reliable[row] = pareto_k(self.log_weights[row]) < LARGEST_PARETO_K
        return reliable


def _edges(proposal: RowMixtures, cells: int) -> Tensor:
    """(B, cells + 1). Each component gets cells by a root of its weight, however narrow it is."""
    ticks = torch.linspace(-REACH, REACH, TICKS).to(proposal.means)[:, None]
    points, order = (proposal.means + proposal.variances.sqrt() * ticks).flatten(1).sort(1)
    shares = (
        (proposal.log_weights[:, None] / 2 - ticks**2 / 6).flatten(1).softmax(1).gather(1, order)
    )
    levels = torch.linspace(0, 1, cells + 1).to(shares)
    return _interpolated(levels, shares.cumsum(1) - shares / 2, points)


def by_quadrature(energies: RowEnergies, cells: int) -> Weighted:
    """For one target. A cell's mass under the proposal is exact; only exp(−E) / q is sampled."""
    edges = _edges(energies.proposal, cells)
    masses = energies.proposal.cdf(edges).diff().clamp(min=0)
    middles = (edges[:, 1:, None] + edges[:, :-1, None]) / 2
    return Weighted(middles, masses.log() + energies.log_weights(middles.transpose(0, 1)).T)


def by_importance(
    energies: RowEnergies, count: int, generator: torch.Generator, shared: bool = False
) -> Weighted:
    """From `count` draws of each row's proposal; see `RowMixtures.sample` for `shared`."""
    draws = energies.proposal.sample(count, generator, shared)
    log_weights = in_chunks(energies.log_weights, draws, CHUNK_POINTS // draws.shape[1])
    return Weighted(draws.transpose(0, 1), log_weights.T - math.log(count))
