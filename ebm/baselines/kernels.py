"""Radial kernels K(‖x‖) of unit bandwidth, with what each needs in d dimensions."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# log K as a function of the squared radius, which is what a matrix product gives.
LOG_KERNELS: dict[str, Callable[[Tensor], Tensor]] = {
    "gaussian": lambda r2: r2 * -0.5,
    "exponential": lambda r2: -r2.sqrt(),
    "tophat": lambda r2: (r2 < 1).to(r2.dtype).log(),
    "epanechnikov": lambda r2: (1 - r2).clamp(min=0).log(),
    "linear": lambda r2: (1 - r2.sqrt()).clamp(min=0).log(),
    "cosine": lambda r2: ((1 - r2.sqrt()).clamp(min=0) * (math.pi / 2)).sin().log(),
}
RADIAL_CELLS = 2**16


class RadialLaw:
    """The law of ‖x‖ under a kernel, with density ∝ K(r) rᵈ⁻¹, tabulated by the midpoint rule.

    One table gives every kernel its normaliser and its sampler in any dimension.
    """

    def __init__(self, kernel: str, dim: int) -> None:
        reach = {"gaussian": math.sqrt(dim) + 9, "exponential": dim + 9 * math.sqrt(dim) + 30}
        self.width = reach.get(kernel, 1.0) / RADIAL_CELLS
        radii = (torch.arange(RADIAL_CELLS, dtype=torch.float64) + 0.5) * self.width
        log_mass = LOG_KERNELS[kernel](radii**2) + (dim - 1) * radii.log() + math.log(self.width)
        log_sphere = math.log(2) + dim / 2 * math.log(math.pi) - math.lgamma(dim / 2)
        self.log_integral = float(log_mass.logsumexp(0)) + log_sphere
        self.mass = log_mass.softmax(0)
        self.coordinate_std = math.sqrt(float(self.mass @ radii**2) / dim)

    def sample(self, n: int, generator: torch.Generator) -> Tensor:
        cells = torch.multinomial(self.mass, n, replacement=True, generator=generator)
        return (cells + torch.rand(n, generator=generator, dtype=torch.float64)) * self.width
