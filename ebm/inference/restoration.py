"""Denoising and inpainting of standardised images."""

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction
from ebm.samplers.flow import denoised, levels
from ebm.tensors import normal_like, uniform_like

UNCLIPPING_ROUNDS, SETTLING_ROUNDS = 9, 3
INPAINTING_LEVELS = 64


def unclipped(
    net: EnergyFunction, y: Tensor, sigma: Tensor, side: Tensor, generator: torch.Generator
) -> Tensor:
    """The posterior mean when noisy pixels were cut off at black (`side` −1) or white (+1).

    An image file cannot hold noise beyond its range, and taking those pixels at face value would
    turn a black background grey. Each round redraws them beyond the cut, about the last estimate.
    """
    clean, spread, total = y, sigma.view(-1, 1, 1, 1), torch.zeros_like(y)
    # One stratified set of draws for all images, so that a result does not depend on its batch.
    offsets, kept = uniform_like(y[:1], generator), UNCLIPPING_ROUNDS - SETTLING_ROUNDS
    for number in range(UNCLIPPING_ROUNDS):
        beyond = torch.special.ndtr(side * (clean - y) / spread)
        tail = -torch.special.ndtri(((offsets + number / kept) % 1 * beyond).clamp(1e-7, 1 - 1e-7))
        clean = denoised(net, torch.where(side == 0, y, clean + side * spread * tail), sigma)
        clean = torch.where(side * (clean - y) > 0, y, clean)
        total += clean * (number >= SETTLING_ROUNDS)
    return total / kept


def inpainted(
    net: EnergyFunction, y: Tensor, ends: tuple[float, float], generator: torch.Generator
) -> Tensor:
    """Fill the NaNs: add noise and remove it at ever lower levels, restoring the known pixels."""
    filled = y.nan_to_num()
    for sigma in levels((ends[0], ends[1] / 8), INPAINTING_LEVELS):
        clean = denoised(net, filled + sigma * normal_like(y[:1], generator), sigma)
        filled = torch.where(y.isnan(), clean, y)
    return filled
