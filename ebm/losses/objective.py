"""What a loss is: `loss(net, x)`, and for score matching a value for each row."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from ebm.derivatives import Derivatives, EnergyFunction, derivatives


class Batch(NamedTuple):
    """Rows y = x + σz. Clean rows have no `sigma` and no `z`."""

    y: Tensor
    sigma: Tensor | None = None
    z: Tensor | None = None
    level: bool = False  # whether ∂E/∂log σ is wanted too
    context: Tensor | None = None

    def differentiate(self, net: EnergyFunction, directions: Tensor | None = None) -> Derivatives:
        return derivatives(net, self.y, self.sigma, directions, self.level, self.context)


def dot(a: Tensor, b: Tensor) -> Tensor:
    """The inner product of each row, whatever its shape."""
    products = a * b
    return (products if products.ndim == 2 else products.reshape(len(a), -1)).sum(1)


class Objective(nn.Module):
    """A loss that takes noise defines `rows`; any other defines `forward`."""

    suits: tuple[str, ...] = ("real", "images", "regression")  # or another of plan.KINDS
    takes_noise = True
    needs_curvature = True
    paired = False  # whether noise should come in ±z pairs
    samples = False  # whether it draws from a model or a mixture, by a generator of its own
    takes_axes = False  # whether it needs the curvature along every axis

    def prepare(self, mixture: Any, batch_size: int) -> None:
        """Called once before training on a table, with a mixture that roughly fits it."""

    def rows(self, net: EnergyFunction, batch: Batch) -> tuple[Tensor, Derivatives]:
        """Unbiased estimates of ½‖∇E‖² − ΔE, (B,), and the derivatives that they came from."""
        raise NotImplementedError

    def forward(self, net: EnergyFunction, x: Tensor, context: Tensor | None = None) -> Tensor:
        """The mean loss on rows `x` (B, *shape). `context` goes to a network that names one."""
        return self.rows(net, Batch(x, context=context))[0].mean()
