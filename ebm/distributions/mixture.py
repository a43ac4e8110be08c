"""A Gaussian mixture as a distribution: p(x) = Σₖ πₖ N(x; μₖ, Σₖ), in float64."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from ebm.errors import EBMError
from ebm.products import linear
from ebm.tensors import in_chunks, normal_like, recording_if_needed

CHUNK_VALUES = 2**20
MOST_GATHERED_AXES = 12  # beyond this, a product for each component beats a matrix for each row


@dataclass(frozen=True)
class Mixture:
    weights: Tensor  # (K,)
    means: Tensor  # (K, d)
    covariances: Tensor  # (K, d, d)

    @property
    def dim(self) -> int:
        return self.means.shape[1]

    def to(self, device: torch.device) -> "Mixture":
        if self.means.device == device:
            return self
        return Mixture(*(part.to(device) for part in (self.weights, self.means, self.covariances)))

    @cached_property
    def factors(self) -> Tensor:
        factors, failures = torch.linalg.cholesky_ex(self.covariances)
        if self.means.is_cpu and failures.any():
            raise EBMError("A component of the mixture is singular; give it a larger ridge.")
        return cast(Tensor, factors)

    @cached_property
    def inverse_factors(self) -> Tensor:
        identity = torch.eye(self.dim).to(self.means)
        inverse: Tensor = torch.linalg.solve_triangular(self.factors, identity, upper=False)
        return inverse

    @cached_property
    def log_scales(self) -> Tensor:
        """log πₖ − ½ log det Σₖ."""
        return self.weights.log() - self.factors.diagonal(dim1=1, dim2=2).log().sum(1)

    @cached_property
    def natural_parameters(self) -> tuple[Tensor, Tensor]:
        """Σₖ⁻¹ and Σₖ⁻¹μₖ, with the components along the last axis."""
        precisions = self.inverse_factors.mT @ self.inverse_factors
        pulls = (precisions @ self.means[..., None])[..., 0]
        return precisions.permute(1, 2, 0).contiguous(), pulls.T.contiguous()

    @property
    def chunk_rows(self) -> int:
        values = self.means.numel() if self._variances is None else 8 * sum(self.means.shape)
        return max(64, CHUNK_VALUES // max(1, values))

    @cached_property
    def _whitening(self) -> dict[torch.dtype, tuple[Tensor, Tensor, Tensor]]:
        """In each precision: a centre, and the weight and bias that `standardised` applies."""
        centre = self.weights @ self.means
        offsets = (self.inverse_factors @ (centre - self.means)[..., None])[..., 0]
        weight = self.inverse_factors.transpose(0, 1).flatten(0, 1)[None]
        bias = offsets.T.flatten()[None, None]
        return {
            kind: (centre.to(kind), weight.to(kind), bias.to(kind))
            for kind in (torch.float32, torch.float64)
        }

    def standardised(self, x: Tensor) -> Tensor:
        """Lₖ⁻¹(x − μₖ) in the precision of x: (n, d, K), so that a sum over d is vectorised."""
        centre, weight, bias = self._whitening[x.dtype]
        with recording_if_needed(x):
            return linear((x - centre)[None], weight, bias)[0].unflatten(1, self.means.T.shape)

    def unstandardised(self, gradient: Tensor) -> Tensor:
        """A gradient with respect to x, from one with respect to `standardised`."""
        return gradient.flatten(1) @ self._whitening[gradient.dtype][1][0]

    @cached_property
    def _variances(self) -> Tensor | None:
        """(K, d), if the covariances are diagonal, and wide enough for that to save time."""
        variances = self.covariances.diagonal(dim1=1, dim2=2)
        wide = self.dim > MOST_GATHERED_AXES and self.means.is_cpu
        return variances if wide and self.covariances.count_nonzero() == variances.numel() else None

    def squared_distances(self, x: Tensor) -> Tensor:
        if self._variances is not None:  # expanded, which needs float64
            centre, precisions = self.weights @ self.means, self._variances.T.reciprocal()
            rows, means = x.double() - centre, (self.means - centre).T
            linear_part = (means.square() * precisions).sum(0) - 2 * rows @ (means * precisions)
            return torch.addmm(linear_part, rows.square(), precisions).clamp(min=0).to(x)
        offsets = self.standardised(x)
        return offsets.square_().sum(1)

    def log_joint(self, x: Tensor) -> Tensor:
        """log p(x, k): (n, K)."""
        squared = in_chunks(self.squared_distances, x.to(self.means), self.chunk_rows)
        return self.log_scales - self.dim / 2 * math.log(2 * math.pi) - squared / 2

    def log_prob(self, x: Tensor) -> Tensor:
        return in_chunks(lambda rows: self.log_joint(rows).logsumexp(1), x, self.chunk_rows)

    def components(self, n: int, generator: torch.Generator) -> Tensor:
        return torch.multinomial(self.weights, n, replacement=True, generator=generator)

    def placed(self, components: Tensor, offsets: Tensor) -> Tensor:
        """μₖ + Lₖz, for each row's component k and standardised offset z, in the latter's type."""
        means = self.means.to(offsets)
        if self._variances is not None:
            return means[components] + self._variances.sqrt().to(offsets)[components] * offsets
        factors = self.factors.to(offsets)
        if self.dim <= MOST_GATHERED_AXES or not offsets.is_cpu:
            rows = max(1, CHUNK_VALUES // self.dim**2) if offsets.is_cpu else len(offsets)
            pairs = zip(components.split(rows), offsets.split(rows), strict=True)
            transposed = factors.mT.contiguous()
            parts = [transposed.index_select(0, k).mul_(z[..., None]).sum(1) for k, z in pairs]
            return means.index_select(0, components) + torch.cat(parts)
        placed = torch.empty_like(offsets)
        for k, rows in enumerate(components.argsort().split(components.bincount().tolist())):
            placed[rows] = torch.addmm(means[k], offsets[rows], factors[k].T)
        return placed

    def sample(self, n: int, generator: torch.Generator) -> Tensor:
        components = self.components(n, generator)
        return self.placed(components, normal_like(self.means.new_empty(n, self.dim), generator))

    def moments(self) -> tuple[Tensor, Tensor]:
        """The mean and covariance of the whole mixture."""
        mean = self.weights @ self.means
        offsets = self.means - mean
        spread = self.covariances + offsets[:, :, None] * offsets[:, None]
        return mean, torch.einsum("k,kij->ij", self.weights, spread)

    def joined(self, other: "Mixture", share: float) -> "Mixture":
        """This mixture, with `share` of its mass given to the other."""
        return Mixture(
            torch.cat([(1 - share) * self.weights, share * other.weights]),
            torch.cat([self.means, other.means]),
            torch.cat([self.covariances, other.covariances]),
        )

    def mapped(self, matrix: Tensor, shift: Tensor) -> "Mixture":
        """The law of x @ matrix + shift."""
        return Mixture(
            self.weights, self.means @ matrix + shift, matrix.T @ self.covariances @ matrix
        )

    def split(self, observed: Tensor) -> tuple["Mixture", Tensor, Tensor]:
        """The marginal of the `observed` coordinates, and each component's law for the others.

        Given x_o, component k has mean μₖ + (x_o − μₖ,ₒ) @ slopes[k] and covariance covariances[k].
        """
        known, unknown = self.covariances[:, observed], self.covariances[:, ~observed]
        marginal = Mixture(self.weights, self.means[:, observed], known[:, :, observed])
        half = marginal.inverse_factors @ known[:, :, ~observed]
        slopes = marginal.inverse_factors.mT @ half
        return marginal, slopes, unknown[:, :, ~observed] - half.mT @ half
