"""Draws of empty or noisy cells from a Gaussian mixture's conditionals."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ebm.distributions.mixture import Mixture
from ebm.tensors import UNDERFLOW, normal_like, uniform_like

CHUNK_VALUES = 2**19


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
        shares = (log_mass - log_mass.amax(1, keepdim=True)).clamp_(min=UNDERFLOW).softmax(1)
        return torch.searchsorted(shares.cumsum(1), uniform).clamp(max=log_mass.shape[1] - 1)


@functools.cache
def sobol(n: int, d: int) -> Tensor:
    engine = torch.quasirandom.SobolEngine(d, scramble=True, seed=0)
    return engine.draw(n, dtype=torch.float64).clamp(1e-9, 1 - 1e-9)


def _shifts(
    precisions: Tensor, pulls: Tensor, log_peaks: Tensor, noise: Noise
) -> tuple[Tensor, Tensor]:
    """Draws (rows, draws, m) of s from Σₖ exp(log_peak + pull · s − ½ sᵀPs), and its log integral.

    `precisions` (m, m, rows, K) and `pulls` (m, rows, K) are overwritten. With the matrices' axes
    first, each step of Cholesky's method is one operation on all rows and components, which is
    many times sooner than a LAPACK call for each.
    """
    m, rows, size = pulls.shape
    log_mass = log_peaks + m / 2 * math.log(2 * math.pi)
    for j in range(m):  # P = UᵀU in place, and U⁻ᵀ pull
        root = precisions[j, j].sqrt()
        row, pull = precisions[j, j:].div_(root)[1:], pulls[j].div_(root)
        precisions[j + 1 :, j + 1 :].addcmul_(row[:, None], row, value=-1)
        pulls[j + 1 :].addcmul_(row, pull, value=-1)
        log_mass.addcmul_(pull, pull, value=0.5).sub_(root.log_())
    chosen = (noise.components(log_mass) + size * torch.arange(rows)[:, None]).flatten()
    normal = noise.normal.expand(rows, -1, -1).flatten(0, 1).T
    shifts = pulls.flatten(1).index_select(1, chosen) + normal
    for j in reversed(range(m)):
        row = precisions[j, j:].flatten(1).index_select(1, chosen)
        shifts[j].sub_((row[1:] * shifts[j + 1 :]).sum(0)).div_(row[0])
    return shifts.T.unflatten(0, (rows, -1)), log_mass.logsumexp(1)


def _pulls(mixture: Mixture, w: Tensor) -> tuple[Tensor, Tensor]:
    """Of each component at each row: the gradient of log p(w, k), (rows, d, K), and its value."""
    weight, bias = mixture.natural_parameters
    pulls = torch.addmm(bias.flatten(), w, weight.flatten(1), alpha=-1).unflatten(1, bias.shape)
    squared = ((mixture.means.T - w[..., None]).mul_(pulls)).sum(1)
    return pulls, mixture.log_scales - mixture.dim / 2 * math.log(2 * math.pi) - squared / 2


def _chunk_rows(mixture: Mixture, free: int, noise: Noise) -> int:
    of_matrices = len(mixture.weights) * max(free * free, mixture.dim)
    return max(1, CHUNK_VALUES // max(of_matrices, noise.uniform.shape[1] * mixture.dim))


def completions(
    mixture: Mixture, w: Tensor, noise: Noise
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Fill the NaNs of `w` from the mixture's conditionals, in rows with equally many of them.

    Yields row indices, their completions (rows, draws, d), and log q of their observed cells.
    """
    counts, draws = w.isnan().sum(1), noise.uniform.shape[1]
    for m in counts[counts > 0].unique().tolist():
        for rows in (counts == m).nonzero()[:, 0].split(_chunk_rows(mixture, m, noise)):
            start, empty = w[rows].nan_to_num(), w[rows].isnan().nonzero()[:, 1].view(-1, m)
            empty = empty.flip(1)  # so that each draw depends on the noise of earlier columns only
            pulls, log_peaks = _pulls(mixture, start)
            precisions = mixture.natural_parameters[0][empty.T[:, None], empty.T]
            pulls = pulls[torch.arange(len(rows)), empty.T]
            own, places = noise.take(rows), empty[:, None].expand(-1, draws, -1)
            own = own._replace(normal=own.normal.expand(len(rows), -1, -1).gather(2, places))
            shifts, log_seen = _shifts(precisions, pulls, log_peaks, own)
            filled = start[:, None].repeat(1, draws, 1)
            yield rows, filled.scatter_(2, places, shifts), log_seen


def posterior_draws(mixture: Mixture, centres: Tensor, precisions: Tensor, noise: Noise) -> Tensor:
    """From the mixture times a Gaussian for each cell: (rows, draws, d). The noise is shared."""
    found, size = [], _chunk_rows(mixture, mixture.dim, noise)
    for centre, precision in zip(centres.split(size), precisions.split(size), strict=True):
        pulls, log_peaks = _pulls(mixture, centre)
        added = precision.diag_embed().permute(1, 2, 0)[..., None].contiguous()
        total = mixture.natural_parameters[0][:, :, None] + added
        shifts, _ = _shifts(total, pulls.transpose(0, 1).contiguous(), log_peaks, noise)
        found.append(centre[:, None] + shifts)
    return torch.cat(found)


def fill_once(mixture: Mixture, w: Tensor, generator: torch.Generator) -> Tensor:
    filled = w.clone()
    uniform, normal = uniform_like(w[:, :1], generator), normal_like(w, generator)[:, None]
    for rows, draws, _ in completions(mixture, w, Noise(uniform, normal, normal[..., :0])):
        filled[rows] = draws[:, 0]
    return filled
