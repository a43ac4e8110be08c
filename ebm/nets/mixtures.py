"""A different Gaussian mixture for every row of a batch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ebm.tensors import log_sum

NEGLIGIBLE = 25.0  # nats; the gradients of smaller terms would be denormal


@dataclass(frozen=True)
class RowMixtures:
    """q(y) = Σₖ πₖ N((I + Lₖ)(y − μₖ); 0, diag vₖ), with L strictly lower triangular.

    That spans every covariance, and needs no factorisation. Components lie along the last axis,
    which torch vectorises.
    """

    log_weights: Tensor  # (*rows, K)
    means: Tensor  # (*rows, d, K)
    variances: Tensor  # (*rows, d, K)
    shears: Tensor | None = None  # L: (*rows, d, d, K)

    @property
    def mean(self) -> Tensor:
        """(*rows, d)."""
        return (self.means * self.log_weights.exp().unsqueeze(-2)).sum(-1)

    def log_prob(self, y: Tensor) -> Tensor:
        """(..., *rows, d) to (..., *rows)."""
        z = y[..., None] - self.means
        if self.shears is not None:
            z = z + (self.shears * z.unsqueeze(-3)).sum(-2)
        heights = self.log_weights - (2 * math.pi * self.variances).log().sum(-2) / 2
        terms = heights + (z.square() * (-0.5 / self.variances)).sum(-2)
        return log_sum(terms, NEGLIGIBLE)

    def cdf(self, y: Tensor) -> Tensor:
        """Of the first coordinate: (B, N) to (B, N)."""
        z = (y[..., None] - self.means[:, :1]) * self.variances[:, :1].rsqrt()
        return (torch.special.ndtr(z.clamp(-8, 8)) @ self.log_weights.exp()[..., None]).squeeze(-1)

    def pooled(self) -> "RowMixtures":
        """From rows (B, m) to (B,): the even blend of each row's m mixtures."""

        def joined(part: Tensor) -> Tensor:
            return part.movedim(1, -2).flatten(-2)

        log_weights = joined(self.log_weights) - math.log(self.log_weights.shape[1])
        shears = None if self.shears is None else joined(self.shears)
        return RowMixtures(log_weights, joined(self.means), joined(self.variances), shears)

    @torch.no_grad()
    def sample(
        self, n: int, generator: torch.Generator | None = None, shared: bool = False
    ) -> Tensor:
        """(n, B, d). If rows share their random numbers, none depends on the rest of its batch."""
        rows, d, components = self.means.shape
        size, device = (n, 1 if shared else rows), self.means.device
        uniform = torch.rand(size, generator=generator, device=device).to(self.means)
        normal = torch.randn(*size, d, generator=generator, device=device).to(self.means)
        ends = self.log_weights.exp().cumsum(1)
        chosen = torch.searchsorted(ends, uniform.T.expand(rows, n).contiguous())
        picks = torch.arange(rows, device=device), ..., chosen.T.clamp(max=components - 1)
        z = normal * self.variances[picks].sqrt()
        if self.shears is not None:
            shears = self.shears[picks]
            for j in range(1, d):
                z[..., j] -= (shears[..., j, :j] * z[..., :j]).sum(-1)
        return self.means[picks] + z
