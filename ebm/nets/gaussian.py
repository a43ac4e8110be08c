"""A Gaussian in its natural parameters, in which the energy is linear."""

import torch
from torch import Tensor, nn


class Gaussian(nn.Module):
    """E(x) = ½xᵀPx − bᵀx: precision P, the symmetric part of `matrix`, and mean P⁻¹b."""

    # Noise or a warp would make it a fit to something other than the rows.
    takes_noise, transform_kind = False, "whiten"

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.arguments = {"dim": dim}
        self.matrix = nn.Parameter(torch.eye(dim))
        self.bias = nn.Parameter(torch.zeros(dim))

    @property
    def precision(self) -> Tensor:
        return (self.matrix + self.matrix.T) / 2

    @property
    def mean(self) -> Tensor:
        mean: Tensor = torch.linalg.solve(self.precision, self.bias)
        return mean

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        return ((x @ self.matrix / 2 - self.bias) * x).sum(1)
