"""Ratio matching for binary data (Hyvärinen 2007)."""

import torch
from torch import Tensor

from ebm.derivatives import Energy, axes, energy
from ebm.errors import EBMError
from ebm.losses.objective import Objective


class RatioMatching(Objective):
    """The mean of Σⱼ sigmoid(E(x) − E(x with bit j flipped))², for x of zeros and ones.

    All the flips go through the network in one batch. Given `flips`, each row gets only that many,
    evenly spaced from a random start, which is unbiased for the same value.
    """

    suits = ("binary",)
    takes_noise = needs_curvature = False

    def __init__(self, flips: int | None = None) -> None:
        super().__init__()
        if flips is not None and not (isinstance(flips, int) and flips > 0):
            raise EBMError(f"flips must be a positive integer, not {flips!r}.")
        self.flips = flips

    def forward(self, net: Energy, x: Tensor) -> Tensor:
        d = x[0].numel()
        count = min(self.flips or d, d)
        if count == d:
            masks = axes(x)
        else:
            starts = torch.randint(d, (len(x),), device=x.device)
            bits = (starts + torch.arange(count, device=x.device)[:, None] * d // count) % d
            masks = x.new_zeros(count, len(x), d).scatter_(2, bits[..., None], 1).view(-1, *x.shape)
        # Each row's flips are a whole batch apart, so they meet the same member of an ensemble.
        energies = energy(net, torch.cat([x, (x - masks).abs().flatten(0, 1)])).view(-1, len(x))
        return (energies[0] - energies[1:]).sigmoid().square().mean() * d
