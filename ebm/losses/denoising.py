"""Denoising score matching (Vincent 2011)."""

import torch
from torch import Tensor

from ebm.derivatives import Derivatives, EnergyFunction
from ebm.errors import EBMError
from ebm.losses.objective import Batch, Objective, dot


class DenoisingScoreMatching(Objective):
    """The mean of ½‖∇E(x + σz) − z/σ‖² for z ~ N(0, I): it fits the data blurred by σ.

    `rows` leaves out the constant ½‖z‖²/σ², and so estimates the same value as the other losses.
    `sigma` applies where the batch brings no noise of its own.
    """

    needs_curvature = False
    paired = True  # ±z cancels the term of order 1/σ in the gradient

    def __init__(self, sigma: float = 0.1) -> None:
        super().__init__()
        if not sigma > 0:
            raise EBMError(f"The denoising loss needs a positive sigma, not {sigma}.")
        self.sigma = sigma

    def rows(self, net: EnergyFunction, batch: Batch) -> tuple[Tensor, Derivatives]:
        assert batch.z is not None and batch.sigma is not None
        found = batch.differentiate(net)
        gradient = found.gradient
        target = batch.z / batch.sigma.view(-1, *[1] * (gradient.ndim - 1))
        return dot(gradient, gradient / 2 - target), found

    def forward(self, net: EnergyFunction, x: Tensor, context: Tensor | None = None) -> Tensor:
        z = torch.randn_like(x)
        batch = Batch(x + self.sigma * z, x.new_full((len(x),), self.sigma), z, context=context)
        return (self.rows(net, batch)[0] + dot(z, z) / (2 * self.sigma**2)).mean()
