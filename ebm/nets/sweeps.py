"""Value, gradient and curvature of the MLP energy, and their adjoint, without nested autograd.

    zₗ = Wₗ aₗ₋₁ + bₗ      a₁ = φ(z₁)      aₗ = aₗ₋₁ + φ(zₗ)      (r, s) = W a_L + b
    E = ½‖u + r‖² + s + ½ε‖u‖²,      where u is the first d entries of a₀ and φ is SiLU.

The Hessian of such a network is a sum over its units: with gₗ = ∂E/∂aₗ and a dot for the
derivative along v,

    vᵀHv = Σₗ gₗ · φ″(zₗ) żₗ² + ‖v + ṙ‖² + ε‖v‖².

So a forward, a reverse and a tangent sweep give all three, and the adjoint runs the same sweeps
backwards. Tensors are (members, units, rows): with the rows last, a weight's gradient is a product
that needs no transposed copy.
"""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from ebm.nets.tangents import Ends, Tangents, mapped, outer_sum
from ebm.products import product, transposed
from ebm.tensors import is_transformed

# r can cancel u and s can fall linearly; this fixed quadratic keeps exp(−E) integrable regardless.
EPSILON = 0.02


class Sweeps:
    """The sweeps over one batch, and what they keep for the adjoint: an entry for each layer."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights, self.dim = weights, weights[-1].shape[1] - 1
        self.transposed = [transposed(weight) for weight in weights]
        self.inputs: list[Tensor] = []  # aₗ₋₁, and last a_L
        self.sigmoids: list[Tensor] = []
        self.slopes: list[Tensor] = []  # φ′
        self.pulls: list[Tensor] = []  # gₗ, and last ∂E/∂(r, s)
        self.deltas: list[Tensor] = []  # ∂E/∂zₗ
        self.bends: list[Tensor] = []  # φ″
        self.stiffness: list[Tensor] = []  # gₗ φ″
        self.squares: list[Tensor] = []  # Σ żₗ² over directions

    def run(
        self, order: int, a: Tensor, v: Tensor | None, biases: list[Tensor], ends: list[Tensor]
    ) -> tuple[Tensor, ...]:
        """Up to `order`: E, ∂E/∂a₀, and Σ vᵀHv over the directions `v` or else over `ends`."""
        found = [self._forward(a, biases)]
        if order > 0:
            found.append(self._reverse())
        if order > 1:
            found.append(self._curvature(v, ends))
        return tuple(found)

    def _forward(self, a: Tensor, biases: list[Tensor]) -> Tensor:
        d, one = self.dim, a.new_ones(())
        self.u = u = a[:, :d]
        recording = torch.is_grad_enabled()  # otherwise, working in place keeps more in cache
        for layer, (weight, bias) in enumerate(zip(self.weights[:-1], biases, strict=False)):
            self.inputs.append(a)
            z = product(weight, a, bias.mT)
            sigmoid = z.sigmoid()
            unit = z * sigmoid if recording else z.mul_(sigmoid)
            self.sigmoids.append(sigmoid)
            self.slopes.append(torch.lerp(unit, one, sigmoid))
            a = (unit + a if recording else unit.add_(a)) if layer else unit
        self.inputs.append(a)
        r, s = product(self.weights[-1], a).split_with_sizes([d, 1], 1)
        self.residual = residual = u + r + biases[-1].mT
        self.pulls.append(pad(residual, (0, 0, 0, 1), value=1.0))
        squares = torch.addcmul(residual * residual, u, u, value=EPSILON).sum(1)
        return s[:, 0].add(squares, alpha=0.5)

    def _reverse(self) -> Tensor:
        pull = product(self.transposed[-1], self.pulls[0])
        for layer in reversed(range(len(self.slopes))):
            self.pulls.insert(0, pull)
            self.deltas.insert(0, pull * self.slopes[layer])
            pull = product(self.transposed[layer], self.deltas[0], pull if layer else None)
        pull[:, : self.dim].add_(self.residual).add_(self.u, alpha=EPSILON)
        return pull

    def _bend(self, layer: int) -> Tensor:
        sigmoid, slope = self.sigmoids[layer], self.slopes[layer]
        return (sigmoid + slope).addcmul_(sigmoid, slope, value=-2)

    def _curvature(self, v: Tensor | None, ends: list[Tensor]) -> Tensor:
        d, weights = self.dim, self.weights
        if v is None:
            start, head, offset = ends
            flat: Tensor | float = (1 + EPSILON) * d
        else:
            start = mapped(weights[0][..., :d], v)
            head, offset, flat = weights[-1][:, :d], v, EPSILON * (v * v).sum((1, 2))
        self.tangents = Tangents(Ends(start, head, offset, v is None), weights[1:-1], self.slopes)
        self.squares, through_head = self.tangents.sweep()
        for layer, squares in enumerate(self.squares):
            self.bends.append(self._bend(layer))
            self.stiffness.append(self.pulls[layer] * self.bends[layer])
            if layer == 0:
                bending = self.stiffness[layer] * squares
            else:
                bending.addcmul_(self.stiffness[layer], squares)
        return bending.sum(1) + through_head + flat

    def adjoint(
        self,
        to_input: bool,
        on_value: Tensor | None,
        on_gradient: Tensor | None = None,
        on_curvature: Tensor | None = None,
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Pull back cotangents of what `run` gave, to a₀ if `to_input`, and to the parameters."""
        d, depth = self.dim, len(self.slopes)
        on_weights: list[Any] = [None] * len(self.weights)
        on_z: list[Any] = [None] * depth
        on_ends: list[Tensor] = []
        if on_curvature is not None:
            on_curvature = on_curvature[:, None]
            on_gradient = torch.zeros_like(self.inputs[0]) if on_gradient is None else on_gradient
        if on_gradient is None:
            on_output = torch.zeros_like(self.pulls[-1])
        else:
            on_output = self._against_reverse(on_gradient, on_curvature, on_weights, on_z)
        if on_curvature is not None:
            on_ends = self._against_tangents(on_curvature, on_weights, on_z)
        if on_value is not None:
            on_output.addcmul_(on_value[:, None], self.pulls[-1])

        on_weights[-1] = product(on_output, self.inputs[-1].mT, on_weights[-1])
        on_a = product(self.transposed[-1], on_output)
        for layer in reversed(range(depth)):
            slope, known = self.slopes[layer], on_z[layer]
            on_z[layer] = on_a * slope if known is None else known.addcmul_(on_a, slope)
            on_weights[layer] = product(on_z[layer], self.inputs[layer].mT, on_weights[layer])
            if layer:
                on_a = product(self.transposed[layer], on_z[layer], on_a)
        on_biases = [each.sum(2).unsqueeze(1) for each in (*on_z, on_output[:, :d])]
        on_input = None
        if to_input:
            on_input = product(self.transposed[0], on_z[0])
            on_u = on_input[:, :d].add_(on_output[:, :d])
            if on_gradient is not None:
                on_u.add_(on_gradient[:, :d], alpha=EPSILON)
            if on_value is not None:
                on_u.addcmul_(on_value[:, None], self.u, value=EPSILON)
        return on_input, [*on_weights, *on_biases, *on_ends]

    def _against_reverse(
        self, on_gradient: Tensor, on_curvature: Tensor | None, on_weights: list, on_z: list
    ) -> Tensor:
        """From the first layer to the last. It fills both lists, and gives the output's share."""
        on_pull = on_gradient
        for layer, (sigmoid, slope) in enumerate(zip(self.sigmoids, self.slopes, strict=True)):
            on_weights[layer] = product(self.deltas[layer], on_pull.mT)
            on_delta = product(self.weights[layer], on_pull)
            on_pull = on_pull.addcmul_(on_delta, slope) if layer else on_delta * slope
            bend = self.bends[layer] if self.bends else self._bend(layer)
            on_unit = on_delta.mul_(bend)
            if on_curvature is not None:
                weighted = on_curvature * self.squares[layer]
                on_pull.addcmul_(weighted, bend)
                # φ‴ = σ(1 − σ)(1 − 2φ′) + (1 − 2σ)φ″, where σ is the sigmoid
                third = torch.addcmul(sigmoid, sigmoid, sigmoid, value=-1)
                third.addcmul_(third, slope, value=-2).add_(bend).addcmul_(sigmoid, bend, value=-2)
                on_unit.addcmul_(third, weighted)
            on_z[layer] = on_unit.mul_(self.pulls[layer])
        on_weights[-1] = product(self.pulls[-1], on_pull.mT)
        on_output = product(self.weights[-1], on_pull)
        on_residual, on_s = on_output.split_with_sizes([self.dim, 1], 1)
        on_residual.add_(on_gradient[:, : self.dim])
        on_s.zero_()
        return on_output

    def _against_tangents(self, on_curvature: Tensor, on_weights: list, on_z: list) -> list[Tensor]:
        """It adds to both lists, and gives the cotangents of any ends that were passed in."""
        on_slopes, on_weights[1:-1], found = self.tangents.adjoint(
            2 * on_curvature, self.stiffness, self.transposed[1:-1], on_weights[1:-1]
        )
        for each, on_slope, bend in zip(on_z, on_slopes, self.bends, strict=True):
            each.addcmul_(on_slope, bend)
        if found.gram:
            return [found.start, found.head, found.offset]
        on_weights[0][..., : self.dim].add_(outer_sum(found.start, self.tangents.ends.offset))
        on_weights[-1][:, : self.dim].add_(found.head)
        return []


def _run(
    order: int, layers: int, a: Tensor, v: Tensor | None, *parameters: Tensor
) -> tuple[Sweeps, tuple[Tensor, ...]]:
    """Parameters are the weights, the biases and any ends."""
    sweeps, biases = Sweeps(list(parameters[:layers])), list(parameters[layers : 2 * layers])
    with _in_full_precision(a):
        return sweeps, sweeps.run(order, a, v, biases, list(parameters[2 * layers :]))


def _in_full_precision(x: Tensor) -> AbstractContextManager[Any]:
    device = x.device.type
    if torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()


class _Node(torch.autograd.Function):
    """The sweeps as one node of the graph."""

    @staticmethod
    def forward(ctx: Any, order: int, layers: int, *inputs: Any) -> Any:
        ctx.sizes = order, layers
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        ctx.sweeps, found = _run(order, layers, *inputs)
        return found

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        inputs = ctx.saved_tensors
        if all(each is None for each in cotangents):
            return (None,) * len(ctx.needs_input_grad)
        with _in_full_precision(inputs[0]):
            if torch.is_grad_enabled() or ctx.needs_input_grad[3]:
                return None, None, *_recorded_adjoint(ctx.sizes, inputs, cotangents)
            on_a, on_parameters = ctx.sweeps.adjoint(ctx.needs_input_grad[2], *cotangents)
        unused_ends = len(inputs) - 2 - len(on_parameters)
        return None, None, on_a, None, *on_parameters, *[None] * unused_ends


def _recorded_adjoint(
    sizes: tuple[int, int], inputs: Sequence[Any], cotangents: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """By autograd, for a gradient that will be differentiated again, or one for the directions."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that the share of a weight leaves out that of the ends made from it.
        views: list[Any] = [each if each is None else each.view_as(each) for each in inputs]
        pairs = zip(_run(*sizes, *views)[1], cotangents, strict=True)
        outputs, weights = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
    wanted = [each is not None and each.requires_grad for each in views]
    sources = [*itertools.compress(views, wanted)]
    found = iter(torch.autograd.grad(outputs, sources, weights, None, again, allow_unused=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def swept(
    order: int,
    a: Tensor,
    v: Tensor | None,
    weights: list[Tensor],
    biases: list[Tensor],
    ends: list[Tensor],
) -> tuple[Tensor, ...]:
    """`Sweeps.run`, with a gradient. The compiler and torch.func derive their own adjoints."""
    arguments: Any = order, len(weights), a, v, *weights, *biases, *ends
    if torch.is_grad_enabled() and not (torch.compiler.is_compiling() or is_transformed()):
        return cast(tuple, _Node.apply(*arguments))
    return _run(*arguments)[1]
