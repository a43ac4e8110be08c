"""A smooth monotone warp of each column toward a unit Gaussian."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ebm.tensors import in_chunks

TERMS, STEPS, SUMMARY_ROWS = 6, 300, 512
NARROWEST = 0.01  # in robust standard deviations; bounds the density that a tie can earn
STRAIGHT = 1e3
FARTHEST = 40.0  # the inverse is sought within sinh(±40) robust standard deviations


@dataclass(frozen=True)
class Warp:
    """w = b + Σₖ aₖ asinh((x − cₖ) / sₖ), with a, s > 0.

    It grows like a logarithm, so Gaussian tails in w are heavy tails in x.
    """

    amplitudes: Tensor  # (d, terms), as are the next two
    centres: Tensor
    widths: Tensor
    offsets: Tensor  # (d,)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        t = (x[..., None] - self.centres) / self.widths
        slope = (self.amplitudes / self.widths / t.hypot(t.new_ones(()))).sum(-1)
        return (self.amplitudes * t.asinh()).sum(-1) + self.offsets, slope.log()

    @cached_property
    def _table(self) -> tuple[Tensor, Tensor]:
        ticks = torch.linspace(-1, 1, 8193, dtype=self.offsets.dtype)
        grid = (ticks * (2 + (FARTHEST - 2) * ticks**4)).sinh()
        table = in_chunks(lambda x: self.forward(x)[0], grid[:, None], 512)
        return grid, table.T.contiguous()

    def inverse(self, w: Tensor, newton_steps: int = 2) -> Tensor:
        """Interpolate in a table of the warp, then take Newton steps inside that cell."""
        grid, table = self._table
        above = torch.searchsorted(table, w.T.contiguous()).clamp(1, len(grid) - 1)
        start, end = table.gather(1, above - 1).T, table.gather(1, above).T
        low, high = grid[above.T - 1], grid[above.T]
        x = low.lerp(high, ((w - start) / (end - start)).clamp(0, 1))
        for _ in range(newton_steps):
            value, log_slope = self.forward(x)
            x = (x - (value - w) * (-log_slope).exp()).clamp(low, high)
        return x

    def sparing(self, columns: list[int]) -> "Warp":
        """With those columns left as they are, by terms so wide that they are straight."""
        index = torch.tensor(columns, dtype=torch.long)
        parts = self.amplitudes, self.centres, self.widths, self.offsets
        values = STRAIGHT / TERMS, 0.0, STRAIGHT, 0.0
        return Warp(*(p.index_fill(0, index, v) for p, v in zip(parts, values, strict=True)))

    @classmethod
    def fit(cls, x: Tensor) -> "Warp":
        """Maximum likelihood on robustly standardised columns."""
        n, d = x.shape
        ordered = x.sort(0).values.clamp(-1e12, 1e12).float()
        # Weighted order statistics stand for all the rows: every one in the tails, few between.
        angles = torch.linspace(0, math.pi, min(2 * n, SUMMARY_ROWS) + 1, dtype=torch.float64)
        edges = ((1 - angles.cos()) / 2 * n).round().long().unique()
        rows, shares = ordered[(edges[1:] + edges[:-1] - 1) // 2], edges.diff() / n
        # With few rows, a sharp term would put a wall at the last of them.
        narrowest = max(NARROWEST, 20 / n)
        centres = ordered[((torch.arange(TERMS) + 0.5) / TERMS * n).long()].T.clone()
        log_amplitudes = torch.full((d, TERMS), math.log(1.3 / TERMS))
        free = [log_amplitudes, centres, torch.zeros(d, TERMS), torch.zeros(d)]

        def build(a: Tensor, c: Tensor, s: Tensor, b: Tensor) -> "Warp":
            return cls(a.exp(), c, s.exp() + narrowest, b)

        with torch.enable_grad():
            optimizer = torch.optim.Adam([p.requires_grad_() for p in free], betas=(0.9, 0.99))
            for step in range(STEPS):
                optimizer.param_groups[0]["lr"] = 0.08 * min(1, 2 * (1 - step / STEPS))
                w, log_slope = build(*free).forward(rows)
                optimizer.zero_grad()
                (shares @ (w * w / 2 - log_slope)).sum().backward()
                optimizer.step()
        return build(*(p.detach().double() for p in free))
