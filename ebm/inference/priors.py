"""A trained model as a differentiable term of an `Energy`."""

import copy
import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from ebm.derivatives import EnergyFunction, energy
from ebm.inference.conditional import Conditional
from ebm.inference.latent import Latent
from ebm.operations import Bound, Composed
from ebm.tensors import moved
from ebm.transforms.schema import Schema


@dataclass(frozen=True)
class TablePrior:
    """x ↦ −log p(x) over the columns that have an axis, less those that are `fixed`."""

    schema: Schema
    latent: Latent
    log_z: float
    fixed: Tensor  # a value for each axis; NaN where it is free
    _copies: dict[torch.device, Latent] = field(default_factory=dict, compare=False)

    def given(self, row: Tensor) -> "TablePrior":
        return replace(self, fixed=self.fixed.masked_scatter(self.fixed.isnan(), row))

    def _whole(self, x: Tensor) -> Tensor:
        fixed = self.fixed.to(x.device)
        return fixed.repeat(len(x), 1).masked_scatter(fixed.isnan(), x.flatten(1).double())

    def __call__(self, x: Tensor) -> Tensor:
        if x.device not in self._copies:
            self._copies[x.device] = moved(self.latent, x.device)
        latent = self._copies[x.device]
        latent = latent.precise if x.dtype == torch.float64 else latent
        coordinates, log_slopes = self.schema.along_axes(self._whole(x))
        return (self.log_z - latent.log_density(coordinates) - log_slopes.sum(1)).to(x)

    @cached_property
    def conditional(self) -> Conditional:
        """The coordinates z in which samplers move."""
        return Conditional.of(
            self.latent.transform,
            self.latent.column_mixture,
            self.schema.along_axes(self.fixed[None])[0],
        )

    def rows(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """x, and log |det ∂z/∂x|."""
        coordinates, free = self.conditional.rows(z), self.fixed.isnan()
        x = self.schema.from_axes(coordinates)
        log_slopes = self.latent.transform.columnwise(coordinates)[1] + self.schema.along_axes(x)[1]
        return x[:, free], log_slopes[:, free].sum(1) - self.conditional.root.logdet()

    def over_z(self, sigma: float) -> EnergyFunction:
        """The energy of z at a noise level: at the model's own, self(x) + log |det ∂z/∂x|."""
        return Composed(
            self.conditional.restricted(self.latent.energy.at(sigma)), lambda z: (z, self._constant)
        )

    @cached_property
    def _constant(self) -> float:
        coordinates, log_slopes = self.schema.along_axes(self.fixed[None])
        log_slopes = log_slopes + self.latent.transform.columnwise(coordinates)[1]
        matrices = self.latent.transform.matrix, self.conditional.root
        volume = sum(matrix.slogdet().logabsdet for matrix in matrices)
        return float(self.log_z - log_slopes[0, ~self.fixed.isnan()].sum() - volume)


@dataclass(frozen=True)
class ImagePrior:
    """x ↦ E((x − mean) / scale) at the lowest noise level, for pixels from 0 to 1."""

    net: nn.Module
    mean: Tensor
    scale: float
    ends: tuple[float, float]
    context: Tensor | None = None
    _copies: dict[tuple, nn.Module] = field(default_factory=dict, compare=False)

    def __call__(self, x: Tensor) -> Tensor:
        if (kind := (x.device, x.dtype)) not in self._copies:
            self._copies[kind] = copy.deepcopy(self.net).to(x).requires_grad_(False)
        y, context = (x - self.mean.to(x)) / self.scale, moved(self.context, x.device)
        return energy(self._copies[kind], y, x.new_full((len(x),), self.ends[0]), context)

    def beside(self, base: "ImagePrior", total_weight: float) -> EnergyFunction:
        """(y, σ) ↦ E in the coordinates of `base`, as one term of a weighted sum.

        A Gaussian to the power w, blurred by σ, has w times its energy at σ√w.
        """
        like, ratio = next(self.net.parameters()), base.scale / self.scale
        shift = ((base.mean - self.mean) / self.scale).to(like)
        net = Bound(self.net, context=moved(self.context, like.device))
        return Composed(net, lambda y: (y * ratio + shift, 0.0), ratio * math.sqrt(total_weight))
