"""The default energy for tables and toys."""

import math

import torch
from torch import Tensor, nn

from ebm.derivatives import Derivatives, axes
from ebm.errors import EBMError
from ebm.nets.context import ContextEmbedding
from ebm.nets.sweeps import EPSILON, swept
from ebm.nets.tangents import along_every_axis
from ebm.products import linear
from ebm.tensors import is_count

# σ enters as 2(1 + σ²/k²)^−½ − 1 for these knees k. Each feature is flat in σ near zero, as the
# energy of a smooth density is, so the network extends sensibly below the levels that it has seen.
KNEES = (1.0, 0.25, 0.1)


class MLP(nn.Module):
    """E(y, σ) = ½‖u + r(u, σ)‖² + s(u, σ) + ½ε‖u‖², with u = y / √(1 + σ²).

    r and s are the outputs of `depth` SiLU layers with skip connections. They grow at most
    linearly, so exp(−E) is integrable whatever the weights. A new network is a unit Gaussian, up
    to ε.

    With several `members`, E is the mean of that many such energies. In training mode, row i goes
    through member i mod `members` alone, so that one loss trains them all independently.

    `dim` is the number of values in a row. A `context` of that many numbers, or a label with that
    many classes, is embedded by two layers and joins the inputs; without one it counts as zeros.
    """

    knees: Tensor

    def __init__(
        self, dim: int, width: int = 128, depth: int = 3, members: int = 1, context: int = 0
    ) -> None:
        super().__init__()
        self.arguments = {"dim": dim, "width": width, "depth": depth, "members": members}
        for name, size in self.arguments.items():
            if not is_count(size):
                raise EBMError(f"The MLP's {name} must be a positive integer, not {size!r}.")
        self.dim, self.members = dim, members
        self.takes_context = bool(context)
        if context:
            self.arguments["context"] = context
            self.embedding = ContextEmbedding(context, width)
        fan_in = dim + len(KNEES) + (width if context else 0)
        bound = 1 / math.sqrt(width)
        self.first = nn.Parameter(torch.randn(members, width, fan_in) / math.sqrt(fan_in))
        if context:  # the many embedded inputs must not drown the few of y
            self.first.data[..., : dim + len(KNEES)] *= math.sqrt(fan_in / (dim + len(KNEES)))
        self.first_bias = nn.Parameter(torch.empty(members, 1, width).uniform_(-1, 1))
        hidden = torch.empty(depth - 1, members, width, width).uniform_(-bound, bound)
        self.hidden = nn.Parameter(hidden)
        self.hidden_bias = nn.Parameter(hidden[:, :, :1].clone().uniform_(-bound, bound))
        # Small rather than zero, so that every parameter has a gradient from the first step.
        self.last = nn.Parameter(torch.randn(members, dim + 1, width) * bound / 100)
        # s has no bias: a constant in E would get no gradient.
        self.last_bias = nn.Parameter(torch.zeros(members, 1, dim))
        self.register_buffer("knees", torch.tensor(KNEES)[:, None] ** -2, persistent=False)

    def _layers(self) -> tuple[list[Tensor], list[Tensor]]:
        weights = [self.first, *self.hidden.unbind(), self.last]
        return weights, [self.first_bias, *self.hidden_bias.unbind(), self.last_bias]

    def _inputs(
        self, y: Tensor, sigma: Tensor | float | None, context: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """a₀ and the factors (1 + σ²/k²)^−½, with the rows last. The first turns y into u."""
        if y.numel() != len(y) * self.dim or y.dtype.itemsize > self.first.dtype.itemsize:
            raise EBMError(
                f"This MLP takes rows of {self.dim} values in {self.first.dtype}, "
                f"not {tuple(y.shape)} in {y.dtype}."
            )
        if context is not None and not self.takes_context:
            raise EBMError("This MLP was built without a context; give it context=SIZE.")
        # A number is filled in on the device: copying it there would wait for the device.
        sigma = sigma.to(y).flatten() if isinstance(sigma, Tensor) else y.new_full((), sigma or 0.0)
        factors = (self.knees * sigma.square()).add_(1).rsqrt().expand(-1, len(y))
        inputs = [factors[0] * y.reshape(len(y), self.dim).T, (2 * factors).sub_(1)]
        if self.takes_context:
            inputs.append(self.embedding(context, len(y)).T)
        return torch.cat(inputs), factors

    def _dealt(self, rows: int) -> bool:
        return self.training and self.members > 1 and rows % self.members == 0

    def _deal(self, x: Tensor, dealt: bool) -> Tensor:
        """(..., rows) to (members, ..., rows of a member)."""
        if dealt and x.shape[-1] > 1:
            return x.unflatten(-1, (-1, self.members)).movedim(-1, 0).contiguous()
        return x.expand(self.members, *x.shape)

    def _gather(self, x: Tensor, dealt: bool) -> Tensor:
        if dealt:
            return x.movedim(0, -1).flatten(-2)
        return x.squeeze(0) if self.members == 1 else x.mean(0)

    def _trunk(self, a: Tensor) -> Tensor:
        weights, biases = self._layers()
        in_place = not torch.is_grad_enabled()
        a = nn.functional.silu(linear(a, weights[0], biases[0]), in_place)
        for weight, bias in zip(weights[1:-1], biases[1:-1], strict=True):
            a = nn.functional.silu(linear(a, weight, bias), in_place).add_(a)
        return a

    def features(
        self, y: Tensor, sigma: Tensor | float | None = None, context: Tensor | None = None
    ) -> Tensor:
        """The last hidden layer of every member: (B, members · width)."""
        a = self._deal(self._inputs(y, sigma, context)[0], False).mT
        return self._trunk(a).transpose(0, 1).flatten(1)

    def forward(
        self, y: Tensor, sigma: Tensor | float | None = None, context: Tensor | None = None
    ) -> Tensor:
        """(B, *shape) to (B,). `sigma` is a number or (B,); omitted, it is zero."""
        dealt = self._dealt(len(y))
        a = self._deal(self._inputs(y, sigma, context)[0], dealt).mT
        u, output = a[..., : self.dim], linear(self._trunk(a), self.last)
        residual = u + output[..., :-1] + self.last_bias
        value = (residual.square() + EPSILON * u.square()).sum(2) / 2 + output[..., -1]
        return self._gather(value, dealt)

    def values(self, y: Tensor, sigma: Tensor | float | None = None) -> Tensor:
        """`forward` by the sweeps, whose backward pass is quicker."""
        dealt = self._dealt(len(y))
        a = self._deal(self._inputs(y, sigma, None)[0], dealt)
        return self._gather(swept(0, a, None, *self._layers(), [])[0], dealt)

    def sweep(
        self,
        y: Tensor,
        sigma: Tensor | None,
        directions: Tensor | None,
        level: bool,
        context: Tensor | None = None,
    ) -> Derivatives:
        """What `ebm.derivatives.by_autograd` gives, several times sooner."""
        return self._sweep(y, sigma, directions, [], level, context)

    def laplacian(
        self, y: Tensor, sigma: Tensor | None, level: bool, context: Tensor | None = None
    ) -> Derivatives:
        """The same along every axis, in memory that does not grow with their number."""
        if self.dim <= self.first.shape[1]:
            return self._sweep(y, sigma, axes(y), [], level, context)
        ends = along_every_axis(self.first[..., : self.dim], self.last[:, : self.dim])
        return self._sweep(y, sigma, None, list(ends), level, context)

    def _sweep(
        self,
        y: Tensor,
        sigma: Tensor | None,
        directions: Tensor | None,
        ends: list[Tensor],
        level: bool,
        context: Tensor | None,
    ) -> Derivatives:
        dealt = self._dealt(len(y))
        a, factors = self._inputs(y, sigma, context)
        shrink, v = factors[0], None
        if directions is not None:
            by_column = directions.reshape(*directions.shape[:2], self.dim).permute(2, 0, 1)
            v = self._deal(by_column.contiguous(), dealt)
        order = 1 if v is None and not ends else 2
        parts = swept(order, self._deal(a, dealt), v, *self._layers(), ends)
        value, by_input, *second = (self._gather(part, dealt) for part in parts)
        curvature = second[0] * shrink.square() if second else None
        slope = None
        if level:
            rates = factors.square() - 1  # ∂ log factor / ∂ log σ
            moves = torch.cat([a[: self.dim] * rates[0], 2 * factors * rates])
            slope = (by_input[: len(moves)] * moves).sum(0)
        gradient = (by_input[: self.dim] * shrink).T.contiguous().view_as(y)
        return Derivatives(value, gradient, curvature, slope)
