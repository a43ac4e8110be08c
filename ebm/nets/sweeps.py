"""Value, gradient and curvature of the MLP energy, and their adjoint, without nested autograd.

    zₗ = Wₗ aₗ₋₁ + bₗ      a₁ = φ(z₁)      aₗ = aₗ₋₁ + φ(zₗ)      (r, s) = W a_L + b
    E = ½‖u + r‖² + s + ½ε‖u‖²,      where u is the first d entries of a₀ and φ is SiLU.

The Hessian of such a network is a sum over its units: with gₗ = ∂E/∂aₗ and a dot for the
derivative along v,

    vᵀHv = Σₗ gₗ · φ″(zₗ) żₗ² + ‖v + ṙ‖² + ε‖v‖².

So a forward, a reverse and a tangent sweep give all three. `adjoint` runs the same sweeps
backwards. Tensors are (members, rows, units).
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ebm.nets.tangents import Ends, Tangents
from ebm.products import add_outer_sum, linear

# r can cancel u and s can fall linearly; this fixed quadratic keeps exp(−E) integrable regardless.
EPSILON = 0.02


@dataclass
class Tape:
    """What the sweeps compute, one entry a layer, kept for the adjoint."""

    inputs: list[Tensor] = field(default_factory=list)  # aₗ₋₁, and last a_L
    sigmoids: list[Tensor] = field(default_factory=list)
    slopes: list[Tensor] = field(default_factory=list)  # φ′
    bends: list[Tensor] = field(default_factory=list)  # φ″
    pulls: list[Tensor] = field(default_factory=list)  # gₗ, and last ∂E/∂(r, s)
    deltas: list[Tensor] = field(default_factory=list)  # ∂E/∂zₗ
    tangents: Tangents | None = None
    squares: list[Tensor] = field(default_factory=list)  # Σ żₗ² over directions
    stiffness: list[Tensor] = field(default_factory=list)  # gₗ φ″


def _bend(sigmoid: Tensor, slope: Tensor) -> Tensor:
    return torch.addcmul(sigmoid + slope, sigmoid, slope, value=-2)


def sweep(
    a: Tensor,
    v: Tensor | None,
    weights: list[Tensor],
    biases: list[Tensor],
    ends: list[Tensor],
    tape: Tape,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """E, ∂E/∂a₀, and Σ vᵀHv over the directions `v`, whose row axis may be 1, or over `ends`."""
    d = weights[-1].shape[1] - 1
    u, one = a[..., :d], a.new_ones(())
    for layer, (weight, bias) in enumerate(zip(weights[:-1], biases, strict=False)):
        tape.inputs.append(a)
        z = linear(a, weight, bias)
        sigmoid = z.sigmoid()
        unit = z * sigmoid
        tape.sigmoids.append(sigmoid)
        tape.slopes.append(torch.lerp(unit, one, sigmoid))
        a = a + unit if layer else unit
    tape.inputs.append(a)
    output = linear(a, weights[-1])
    residual = u + output[..., :d] + biases[-1]
    value = torch.addcmul(residual * residual, u, u, value=EPSILON).sum(2) / 2 + output[..., d]

    tape.pulls.append(torch.nn.functional.pad(residual, (0, 1), value=1.0))
    pull = linear(tape.pulls[0], weights[-1].mT)
    for layer in reversed(range(len(tape.slopes))):
        tape.pulls.insert(0, pull)
        tape.deltas.insert(0, pull * tape.slopes[layer])
        through = linear(tape.deltas[0], weights[layer].mT)
        pull = pull + through if layer else through
    gradient = pull + torch.nn.functional.pad(
        residual.add(u, alpha=EPSILON), (0, pull.shape[2] - d)
    )
    if v is None and not ends:
        return value, gradient, None

    if v is None:
        start, head, offset = ends
        flat: Tensor | float = (1 + EPSILON) * d
    else:
        start, head, offset = linear(v, weights[0][..., :d]), weights[-1][:, :d], v
        flat = EPSILON * (v * v).sum((1, 3))
    tape.tangents = Tangents(Ends(start, head, offset, v is None), weights[1:-1], tape.slopes)
    tape.squares, through_head = tape.tangents.sweep()
    tape.bends = list(map(_bend, tape.sigmoids, tape.slopes))
    tape.stiffness = [pull * bend for pull, bend in zip(tape.pulls, tape.bends, strict=False)]
    bending = tape.stiffness[0] * tape.squares[0]
    for stiffness, squares in zip(tape.stiffness[1:], tape.squares[1:], strict=True):
        bending = torch.addcmul(bending, stiffness, squares)
    return value, gradient, bending.sum(2) + through_head + flat


def adjoint(
    tape: Tape, weights: list[Tensor], on_value: Tensor, on_gradient: Tensor, on_curvature: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Pull the cotangents of `sweep`'s outputs back to a₀ and the parameters."""
    d, depth, curved = weights[-1].shape[1] - 1, len(tape.slopes), bool(tape.tangents)
    on_weights = [torch.zeros_like(weight) for weight in weights]
    on_value = on_value[..., None]
    if curved:
        on_curvature = on_curvature[..., None]

    # Against the reverse sweep, so from the first layer to the last.
    on_z, on_pull = [], on_gradient
    for layer in range(depth):
        sigmoid, slope = tape.sigmoids[layer], tape.slopes[layer]
        bend = tape.bends[layer] if curved else _bend(sigmoid, slope)
        add_outer_sum(on_weights[layer], tape.deltas[layer], on_pull)
        on_delta = linear(on_pull, weights[layer])
        on_pull = torch.addcmul(on_pull, on_delta, slope) if layer else on_delta * slope
        on_unit = on_delta.mul_(bend)
        if curved:
            weighted = on_curvature * tape.squares[layer]
            on_pull.addcmul_(weighted, bend)
            spread = torch.addcmul(sigmoid, sigmoid, sigmoid, value=-1)
            third = (bend + spread).addcmul_(sigmoid, bend, value=-2)
            on_unit.addcmul_(third.addcmul_(spread, slope, value=-2), weighted)
        on_z.append(on_unit.mul_(tape.pulls[layer]))
    add_outer_sum(on_weights[-1], tape.pulls[-1], on_pull)
    on_residual = linear(on_pull, weights[-1][:, :d]) + on_gradient[..., :d]
    on_output = torch.nn.functional.pad(on_residual, (0, 1)).addcmul_(on_value, tape.pulls[-1])

    on_ends: list[Tensor] = []
    if tape.tangents:
        on_slopes, found = tape.tangents.adjoint(2 * on_curvature, tape.stiffness, on_weights[1:-1])
        for each, on_slope, bend in zip(on_z, on_slopes, tape.bends, strict=True):
            each.addcmul_(on_slope, bend)
        if found.gram:
            on_ends = [found.start, found.head, found.offset]
        else:
            add_outer_sum(on_weights[0][..., :d], found.start, tape.tangents.ends.offset)
            on_weights[-1][:, :d] += found.head

    # Against the forward sweep.
    add_outer_sum(on_weights[-1], on_output, tape.inputs[-1])
    on_a = linear(on_output, weights[-1].mT)
    for layer in reversed(range(depth)):
        on_z[layer].addcmul_(on_a, tape.slopes[layer])
        add_outer_sum(on_weights[layer], on_z[layer], tape.inputs[layer])
        through = linear(on_z[layer], weights[layer].mT)
        on_a = on_a.add_(through) if layer else through
    u = tape.inputs[0][..., :d]
    on_a[..., :d] += on_output[..., :d] + EPSILON * torch.addcmul(on_gradient[..., :d], on_value, u)
    on_biases = [each.sum(1, keepdim=True) for each in (*on_z, on_output[..., :d])]
    return on_a, [*on_weights, *on_biases, *on_ends]


class Sweeps(torch.autograd.Function):
    """`sweep` as one node of the graph. Parameters are the weights, the biases and any ends."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, v: Tensor | None, layers: int, *parameters: Tensor) -> Any:
        weights, biases, ends = (
            list(parameters[i:j])
            for i, j in ((0, layers), (layers, 2 * layers), (2 * layers, None))
        )
        ctx.tape = Tape()
        ctx.save_for_backward(*weights)
        return sweep(a, v, weights, biases, ends, ctx.tape)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        on_a, on_parameters = adjoint(ctx.tape, list(ctx.saved_tensors), *cotangents)
        return on_a, None, None, *on_parameters
