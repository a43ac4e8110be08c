"""What a score-matching loss is: a value for each row, from the energy's derivatives."""

from typing import NamedTuple

from torch import Tensor, nn

from ebm.derivatives import Derivatives, Energy, derivatives


class Batch(NamedTuple):
    """Rows y = x + σz. Clean rows have no `sigma` and no `z`."""

    y: Tensor
    sigma: Tensor | None = None
    z: Tensor | None = None
    level: bool = False  # whether ∂E/∂log σ is wanted too

    def differentiate(self, net: Energy, directions: Tensor | None = None) -> Derivatives:
        return derivatives(net, self.y, self.sigma, directions, self.level)


def dot(a: Tensor, b: Tensor) -> Tensor:
    """The inner product of each row, whatever its shape."""
    return (a * b).reshape(len(a), -1).sum(1)


class Objective(nn.Module):
    needs_curvature = True
    paired = False  # whether noise should come in ±z pairs

    def rows(self, net: Energy, batch: Batch) -> tuple[Tensor, Derivatives]:
        """Unbiased estimates of ½‖∇E‖² − ΔE, (B,), and the derivatives that they came from."""
        raise NotImplementedError

    def forward(self, net: Energy, x: Tensor) -> Tensor:
        return self.rows(net, Batch(x))[0].mean()
