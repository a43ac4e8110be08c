"""Score matching on a half-line or a box (Hyvärinen 2007; Yu, Drton and Shojaie 2019)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction, axes, derivatives
from ebm.errors import EBMError
from ebm.losses.objective import Objective, dot

WEIGHTS = ("capped", "square", "box")
Edge = float | Sequence[float] | Tensor


class NonNegativeScoreMatching(Objective):
    """The mean of Σⱼ ½ h(xⱼ) sⱼ² + h(xⱼ) ∂ⱼsⱼ + h′(xⱼ) sⱼ, with s = −∇E.

    h vanishes at the edge, and with it the boundary term that biases plain score matching. With g
    the distance to the nearer of `low` and `high`, `weight` chooses h = g² ("square"),
    min(g², cap²) ("capped"), which heavy tails cannot dominate, or g itself ("box").
    """

    suits = ("bounded",)
    takes_noise = False
    takes_axes = True
    low: Tensor
    high: Tensor

    def __init__(
        self, weight: str = "capped", cap: float = 1.0, low: Edge = 0.0, high: Edge = math.inf
    ) -> None:
        super().__init__()
        if weight not in WEIGHTS:
            raise EBMError(f"Unknown weight {weight!r}; choose from {', '.join(WEIGHTS)}.")
        self.weight, self.cap = weight, cap
        for name, edge in (("low", low), ("high", high)):
            self.register_buffer(name, torch.as_tensor(edge, dtype=torch.float64), False)
        if not (cap > 0 and self.low.isfinite().all() and self.low.min() < self.high.min()):
            raise EBMError("The loss needs a positive cap, and a finite low that is below high.")

    def weights(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """h and h′."""
        above, below = x - self.low.to(x), self.high.to(x) - x
        gap, side = above.minimum(below).clamp(min=0), (below - above).sign()
        if self.weight == "box":
            return gap, side
        cap = self.cap if self.weight == "capped" else math.inf
        return gap.clamp(max=cap).square(), 2 * gap * side * (gap < cap)

    def forward(self, net: EnergyFunction, x: Tensor, context: Tensor | None = None) -> Tensor:
        h, slope = self.weights(x.detach())
        found = derivatives(net, x, None, axes(x) * h.sqrt(), context=context)
        assert found.curvature is not None
        return (dot(found.gradient, h * found.gradient / 2 - slope) - found.curvature).mean()
