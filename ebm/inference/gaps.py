"""Draws of empty cells from a Gaussian mixture's conditionals."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ebm.distributions.mixture import Mixture
from ebm.tensors import normal_like, uniform_like

CHUNK_VALUES = 2**20


class Noise(NamedTuple):
    """What conditional draws are made from. A row axis of 1 gives every row the same."""

    uniform: Tensor  # (rows, draws), to pick components
    normal: Tensor  # (rows, draws, d)
    discrete: Tensor  # (rows, draws, m), uniform, for the discrete variables

    @classmethod
    def shared(cls, draws: int, d: int, m: int = 0) -> "Noise":
        """A fixed low-discrepancy set, so that a row's result depends on that row alone."""
        return cls._of(sobol(draws, d + 1 + m)[None], d)

    @classmethod
    def fresh(cls, rows: int, draws: int, d: int, m: int, generator: torch.Generator) -> "Noise":
        points = torch.rand(rows, draws, d + 1 + m, generator=generator, dtype=torch.float64)
        return cls._of(points.clamp(1e-9, 1 - 1e-9), d)

    @classmethod
    def _of(cls, points: Tensor, d: int) -> "Noise":
        return cls(
            points[..., 0], torch.special.ndtri(points[..., 1 : d + 1]), points[..., d + 1 :]
        )

    def take(self, rows: Tensor) -> "Noise":
        return self if len(self.uniform) == 1 else Noise(*(each[rows] for each in self))

    def components(self, log_mass: Tensor) -> Tensor:
        """A component for each draw, from unnormalised log probabilities (rows, components)."""
        uniform = self.uniform.expand(len(log_mass), -1).contiguous()
        chosen = torch.searchsorted(log_mass.softmax(1).cumsum(1), uniform)
        return chosen.clamp(max=log_mass.shape[1] - 1)


@functools.cache
def sobol(n: int, d: int) -> Tensor:
    engine = torch.quasirandom.SobolEngine(d, scramble=True, seed=0)
    return engine.draw(n, dtype=torch.float64).clamp(1e-9, 1 - 1e-9)


def coloured(normal: Tensor, roots: Tensor, component: Tensor) -> Tensor:
    """normal @ root, with each draw's own component's root from `roots` (rows or 1, K, d, d)."""
    d, normal = normal.shape[2], normal.expand(len(component), -1, -1)
    if component.numel() * d * d <= 4 * CHUNK_VALUES:
        chosen = roots[torch.arange(len(roots))[:, None], component]
        return (normal[..., None] * chosen).sum(2)
    result = torch.empty_like(normal)  # a matrix for each draw would not fit in memory
    for row, own in enumerate(roots):
        rows = slice(None) if len(roots) == 1 else slice(row, row + 1)
        for k in component[rows].unique().tolist():
            drawn = component[rows] == k
            result[rows][drawn] = normal[rows][drawn] @ own[k]
    return result


def completions(
    mixture: Mixture, w: Tensor, noise: Noise
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Fill the NaNs of `w` from the mixture's conditionals, one pattern of gaps at a time.

    Yields row indices, their completions (rows, draws, d), and log q of their observed cells.
    """
    gappy = w.isnan().any(1).nonzero()[:, 0]
    patterns, label, counts = (
        w[gappy].isnan().unique(dim=0, return_inverse=True, return_counts=True)
    )
    groups = gappy[label.argsort(stable=True)].split(counts.tolist())
    draws = noise.uniform.shape[1]
    for empty, group in zip(patterns, groups, strict=False):
        marginal, slopes, covariances = mixture.split(~empty)
        factors = torch.linalg.cholesky(covariances)
        size = CHUNK_VALUES // max(draws * max(16, w.shape[1]), mixture.means.numel())
        for rows in group.split(max(1, size)):
            seen = w[rows][:, ~empty]
            joint = marginal.log_joint(seen)
            means = mixture.means[:, None, empty] + (seen - marginal.means[:, None]) @ slopes
            component = noise.take(rows).components(joint)
            spread = coloured(noise.take(rows).normal[..., empty], factors.mT[None], component)
            filled = w[rows, None].repeat(1, draws, 1)
            filled[:, :, empty] = means[component, torch.arange(len(rows))[:, None]] + spread
            yield rows, filled, joint.logsumexp(1)


def fill_once(mixture: Mixture, w: Tensor, generator: torch.Generator) -> Tensor:
    filled = w.clone()
    uniform, normal = uniform_like(w[:, :1], generator), normal_like(w, generator)[:, None]
    for rows, draws, _ in completions(mixture, w, Noise(uniform, normal, normal[..., :0])):
        filled[rows] = draws[:, 0]
    return filled
