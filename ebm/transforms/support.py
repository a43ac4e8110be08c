"""Densities on a half-line or a box, reached from coordinates that have no edge."""

from dataclasses import dataclass

import torch
from torch import Tensor

NEAREST = 1e-12  # a value on an edge is taken to lie this far inside it
FARTHEST = 25.0  # and one on a half-line to lie within e²⁵ scales of its edge


@dataclass(frozen=True)
class Support:
    """t = log(x − low) on a half-line, and log((x − low) / (high − x)) in a box.

    Chains and importance draws move in t, so they cannot leave the support. The network itself
    sees x / `scale`, whose edges are where the data's are. Scaling alone would leave most rows of
    a heavy-tailed column crowded at its edge, so there the distance from the edge is first made
    logarithmic beyond `knee`.
    """

    low: Tensor
    high: Tensor  # infinite on a half-line
    scale: Tensor
    knee: Tensor  # infinite for a column that is only scaled

    def compressed(self, x: Tensor) -> Tensor:
        """The network's rows."""
        knee = self.knee.nan_to_num(posinf=1.0)  # an unused branch must still have a gradient
        bent = self.low + knee * ((x - self.low).clamp(min=0) / knee).log1p()
        return torch.where(self.knee.isinf(), x, bent) / self.scale

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """t, and log dt/dx, which is −∞ outside the support."""
        above, below = ((gap / self.scale).clamp(NEAREST) for gap in (x - self.low, self.high - x))
        t = above.log() - below.log().masked_fill(self.high.isinf(), 0)
        log_slope = (1 / above + 1 / below).log() - self.scale.log()
        return t, log_slope.masked_fill((x < self.low) | (x > self.high), -torch.inf)

    def inverse(self, t: Tensor) -> Tensor:
        return self.unfolded(t)[0]

    def unfolded(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """x, and log dx/dt."""
        boxed = self.high.isfinite()
        log_span = torch.where(boxed, self.high - self.low, self.scale).log()
        log_gap = log_span + torch.where(boxed, -(-t).logaddexp(t * 0), t.clamp(max=FARTHEST))
        return self.low + log_gap.exp(), log_gap - boxed * t.logaddexp(t * 0)


@dataclass(frozen=True)
class Chart:
    """From a sampler's coordinates to the network's: t = y @ matrix + shift, then the support."""

    support: Support
    matrix: Tensor
    shift: Tensor

    def __call__(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The network's rows, and what their Jacobian adds to the energy, less a constant."""
        support = self.support
        x, log_slope = support.unfolded(y.double() @ self.matrix + self.shift)
        log_slope = log_slope - ((x - support.low) / support.knee).log1p()
        return support.compressed(x), -log_slope.sum(1)
