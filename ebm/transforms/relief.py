"""A piecewise-linear map that flattens what a smooth warp leaves: spikes, gaps and combs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ebm.transforms.robust import FEWEST_POOLED

CELLS, REACH = 2048, 5.0
WIDTH = 2 * REACH / CELLS
BANDWIDTHS = (0.5, 1.5, 4.0, 12.0, 36.0)  # in cells
PRIOR_ROWS = 10.0
SMALLEST_GAIN = 0.015  # nats a row; for less, the wrinkles cost the joint density more


@dataclass(frozen=True)
class Relief:
    """w ↦ Φ⁻¹(F(w)) for each roughly Gaussian column, tabulated at `knots`: (CELLS + 1, d).

    F mixes the unit Gaussian with kernel estimates at five bandwidths. The mixing weights maximise
    leave-one-out likelihood, so a column with no fine structure is left alone. So is all that
    lies beyond ±REACH.
    """

    knots: Tensor

    def _line(self, cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Left end, its image and the slope of each cell."""
        image = self.knots.gather(0, cell)
        slope = (self.knots.gather(0, cell + 1) - image) / WIDTH
        return cell.double() * WIDTH - REACH, image, slope

    def forward(self, w: Tensor) -> tuple[Tensor, Tensor]:
        left, image, slope = self._line(_cell(w))
        beyond = w.abs() >= REACH
        return torch.where(beyond, w, image + slope * (w - left)), slope.log().masked_fill(
            beyond, 0
        )

    def inverse(self, v: Tensor) -> Tensor:
        cell = torch.searchsorted(self.knots.T.contiguous(), v.T.contiguous()).T - 1
        left, image, slope = self._line(cell.clamp(0, CELLS - 1))
        return torch.where(v.abs() >= REACH, v, left + (v - image) / slope)

    @classmethod
    def fit(cls, w: Tensor) -> "Relief | None":
        """None if no column gains."""
        n, d = w.shape
        counts = w.new_zeros(d, CELLS).scatter_add_(1, _cell(w).T, (w.abs() < REACH).T.to(w))
        edges = torch.linspace(-REACH, REACH, CELLS + 1, dtype=w.dtype)
        gaussian = torch.special.ndtr(edges).diff().expand(d, -1)
        cells = torch.arange(CELLS, dtype=w.dtype)
        fits, left_out = [gaussian], [gaussian]
        sparse = gaussian, gaussian
        for bandwidth in reversed(BANDWIDTHS):
            kernel = (-0.5 * (cells / bandwidth) ** 2).clamp(min=-100).exp()
            kernel = kernel[(cells[:, None] - cells).abs().long()]
            # A bump on fewer than five rows would show them, so there the next wider fit stands in.
            crowded = counts @ (kernel > 0.01).to(w) >= FEWEST_POOLED
            kernel /= kernel.sum(1, keepdim=True)
            fit = counts @ kernel / n
            without = (fit * n - kernel.diagonal()).clamp(min=0) / (n - 1)
            fit, without = (
                torch.where(crowded, fit, sparse[0]),
                torch.where(crowded, without, sparse[1]),
            )
            sparse = fit, without
            fits.append(fit / fit.sum(1, keepdim=True))
            left_out.append(without / fit.sum(1, keepdim=True))
        others = torch.stack(left_out)
        weights = w.new_ones(len(fits), d, 1)
        for _ in range(100):  # EM
            shares = weights * others
            weights = (shares * (counts / shares.sum(0))).sum(2, keepdim=True)
            weights[0] += PRIOR_ROWS
            weights /= weights.sum(0)
        gain = (((weights * others).sum(0) / gaussian).log() * counts).sum(1, keepdim=True) / n
        gains = gain > max(SMALLEST_GAIN, 5 / n)
        if not gains.any():
            return None
        mass = torch.where(gains, (weights * torch.stack(fits)).sum(0), gaussian)
        tail = torch.special.ndtr(edges[0])
        cumulative = torch.nn.functional.pad(mass.cumsum(1), (1, 0)) / mass.sum(1, keepdim=True)
        return cls(torch.special.ndtri(tail + cumulative * (1 - 2 * tail)).T.contiguous())


def _cell(w: Tensor) -> Tensor:
    return ((w + REACH) / WIDTH).nan_to_num().clamp(0, CELLS - 1).long()
