"""Denoising, inpainting and other inverse problems, on standardised images."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction
from ebm.errors import EBMError
from ebm.inference.priors import ImagePrior
from ebm.operations import Composed, Sum, flattened
from ebm.samplers import HMC
from ebm.samplers.chains import Mover
from ebm.samplers.flow import Flow, denoised, levels
from ebm.samplers.state import State
from ebm.tensors import in_chunks, normal_like, uniform_like

UNCLIPPING_ROUNDS, SETTLING_ROUNDS = 9, 3
INPAINTING_LEVELS, MOVES, LEAPFROG_STEPS, CHUNK_VALUES = 64, 4, 5, 2**17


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


def posterior_images(
    priors: Sequence[tuple[float, ImagePrior]],
    likelihood: EnergyFunction | None,
    n: int,
    generator: torch.Generator,
) -> Tensor:
    """Approximate draws of pixels from exp(−Σ weight · prior − likelihood), down the ladder."""
    base, total = priors[0][1], sum(weight for weight, _ in priors)
    if not total > 0:
        raise EBMError("The weights of the image models must have a positive sum.")
    net = Sum([(weight, prior.beside(base, total)) for weight, prior in priors])
    mean = base.mean.to(next(base.net.parameters()))

    def chunk(blanks: Tensor) -> Tensor:
        if likelihood is None:
            return Flow().descend(net, blanks, base.ends, generator)
        misfit = Composed(likelihood, lambda y: (y * base.scale + mean, 0.0))
        return _alternating(net, misfit, blanks, base.ends, generator)

    y = in_chunks(chunk, mean.expand(n, *mean.shape), max(8, CHUNK_VALUES // mean.numel()))
    return (y * base.scale + mean).clamp(0, 1)


def _alternating(
    net: EnergyFunction,
    misfit: EnergyFunction,
    blanks: Tensor,
    ends: tuple[float, float],
    generator: torch.Generator,
) -> Tensor:
    """At each level: add noise, denoise, and move to fit the likelihood, as far as σ allows.

    The moves sample exp(−misfit(y) − ‖y − denoised‖² / 2σ²), so they never call the network.
    """
    shape, y = blanks.shape[1:], torch.zeros_like(blanks)
    mover = Mover(HMC(LEAPFROG_STEPS), generator, size=0.01)
    for sigma in levels((ends[0], ends[1] / 8), INPAINTING_LEVELS):
        clean = denoised(net, y + sigma * normal_like(y, generator), sigma).flatten(1)

        def spring(rows: Tensor, centre: Tensor = clean, reach: float = sigma) -> Tensor:
            return (rows - centre).square().sum(1) / (2 * reach**2)

        tied = Sum([(1.0, flattened(misfit, shape)), (1.0, spring)])
        state = State.at(tied, clean)
        for _ in range(MOVES):
            state = mover.move(tied, state, gain=0.5)
        y = state.x.view_as(y)
    return denoised(net, y, ends[0])
