"""Rows with empty cells: their marginal density, and draws of what is missing."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ebm.distributions.mixture import Mixture
from ebm.inference.latent import Latent
from ebm.tensors import normal_like, uniform_like

CHUNK_VALUES = 2**20


class Noise(NamedTuple):
    """What conditional draws are made from. A row axis of 1 gives every row the same."""

    uniform: Tensor  # (rows, draws), to pick components
    normal: Tensor  # (rows, draws, d)

    @classmethod
    def shared(cls, draws: int, d: int) -> "Noise":
        """A fixed low-discrepancy set, so that a row's result depends on that row alone."""
        points = sobol(draws, d + 1)[None]
        return cls(points[..., 0], torch.special.ndtri(points[..., 1:]))

    @classmethod
    def independent(cls, like: Tensor, generator: torch.Generator) -> "Noise":
        return cls(uniform_like(like[:, :1], generator), normal_like(like, generator)[:, None])

    def take(self, rows: Tensor) -> "Noise":
        return self if len(self.uniform) == 1 else Noise(self.uniform[rows], self.normal[rows])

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
    for rows, draws, _ in completions(mixture, w, Noise.independent(w, generator)):
        filled[rows] = draws[:, 0]
    return filled


def weighted_completions(
    latent: Latent, w: Tensor, draws: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Completions with log importance weights, whose mean is exp(−E) integrated over the gaps."""
    mixture, matrix = latent.column_mixture, latent.transform.matrix
    log_det = matrix.slogdet().logabsdet
    for rows, filled, log_seen in completions(mixture, w, Noise.shared(draws, w.shape[1])):
        flat = filled.flatten(0, 1)
        log_ratio = log_det - latent.energy(flat @ matrix) - mixture.log_prob(flat)
        yield rows, filled, log_ratio.view(len(rows), draws) + log_seen[:, None]


def marginal_log_density(latent: Latent, x: Tensor, draws: int) -> Tensor:
    """log p(observed cells) + log Z."""
    complete = ~x.isnan().any(1)
    result = x.new_empty(len(x))
    result[complete] = latent.log_density(x[complete])
    if not complete.all():
        w, log_slope = latent.transform.columnwise(x)
        log_slope = log_slope.masked_fill(x.isnan(), 0).sum(1)
        for rows, _, log_weights in weighted_completions(latent, w, draws):
            result[rows] = log_weights.logsumexp(1) - math.log(draws) + log_slope[rows]
    return result


def fill_centrally(latent: Latent, x: Tensor) -> Tensor:
    """`x` with each gap at the mixture's conditional mean."""
    if not x.isnan().any():
        return x
    w = latent.transform.columnwise(x)[0]
    for rows, draws, _ in completions(latent.column_mixture, w, Noise.shared(32, w.shape[1])):
        w[rows] = draws.mean(1)
    return torch.where(x.isnan(), latent.transform.columnwise_inverse(w), x)
