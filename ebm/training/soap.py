"""SOAP (Vyas et al. 2024): Adam, in the eigenbases of a matrix's row and column covariances."""

import torch
from torch import Tensor

STEPS_BETWEEN_BASES, STEPS_BETWEEN_COVARIANCES, COVARIANCE_SHARE = 20, 2, 0.05


class Bases:
    """Of the gradients of one parameter (..., rows, columns)."""

    def __init__(self, parameter: Tensor) -> None:
        stack, sides = parameter.shape[:-2], parameter.shape[-2:]
        self.covariances = [parameter.new_zeros(*stack, n, n) for n in sides]
        self.vectors = [torch.eye(n).to(parameter).repeat(*stack, 1, 1) for n in sides]

    @property
    def state(self) -> list[Tensor]:
        return [*self.covariances, *self.vectors]

    def into(self, matrix: Tensor) -> Tensor:
        return self.vectors[0].mT @ matrix @ self.vectors[1]

    def out_of(self, matrix: Tensor) -> Tensor:
        return self.vectors[0] @ matrix @ self.vectors[1].mT

    def follow(self, gradient: Tensor, momentum: Tensor, step: int) -> None:
        """`momentum` is held in these bases, and so turns with them."""
        if step % STEPS_BETWEEN_COVARIANCES == 0:
            self.covariances[0].lerp_(gradient @ gradient.mT, COVARIANCE_SHARE)
            self.covariances[1].lerp_(gradient.mT @ gradient, COVARIANCE_SHARE)
        if step % STEPS_BETWEEN_BASES == 0:
            unrotated = self.out_of(momentum)
            for vectors, covariance in zip(self.vectors, self.covariances, strict=True):
                # Entries near underflow, as of a dead unit, would keep the solver from converging.
                scaled = covariance / covariance.amax((-2, -1), keepdim=True).clamp(min=1e-30)
                vectors.copy_(torch.linalg.eigh(scaled * (scaled.abs() > 1e-12)).eigenvectors)
            momentum.copy_(self.into(unrotated))
