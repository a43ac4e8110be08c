"""Value, gradient and curvature of the MLP energy, and their adjoint, without nested autograd.

    zₗ = Wₗ aₗ₋₁ + bₗ      a₁ = φ(z₁)      aₗ = aₗ₋₁ + φ(zₗ)      (r, s) = W a_L + b
    E = ½‖u + r‖² + s + ½ε‖u‖²,      where u is the first d entries of a₀ and φ is SiLU.

The Hessian of such a network is a sum over its units: with gₗ = ∂E/∂aₗ and a dot for the
derivative along v,

    vᵀHv = Σₗ gₗ · φ″(zₗ) żₗ² + ‖v + ṙ‖² + ε‖v‖².

So a forward, a reverse and a tangent sweep give all three. `adjoint` runs the same sweeps
backwards. Tensors are (members, rows, units); tangents are (members, directions, rows, units).
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ebm.nets.products import add_outer_sum, linear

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
    input_tangents: list[Tensor] = field(default_factory=list)  # ȧₗ₋₁, and last ȧ_L
    tangents: list[Tensor] = field(default_factory=list)  # żₗ, and last v + ṙ
    squares: list[Tensor] = field(default_factory=list)  # Σ żₗ² over directions
    stiffness: list[Tensor] = field(default_factory=list)  # gₗ φ″


def _over_directions(x: Tensor) -> Tensor:
    return x[:, 0] if x.shape[1] == 1 else x.sum(1)


def _bend(sigmoid: Tensor, slope: Tensor) -> Tensor:
    return torch.addcmul(sigmoid + slope, sigmoid, slope, value=-2)


def sweep(
    a: Tensor, v: Tensor | None, weights: list[Tensor], biases: list[Tensor], tape: Tape
) -> tuple[Tensor, Tensor, Tensor | None]:
    """E, ∂E/∂a₀, and Σ vᵀHv over the directions `v`, whose row axis may be 1."""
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
    if v is None:
        return value, gradient, None

    moving, bending = v, torch.zeros_like(a)
    for layer, weight in enumerate([weights[0][..., :d].contiguous(), *weights[1:-1]]):
        tape.input_tangents.append(moving)
        tangent = linear(moving, weight)
        tape.tangents.append(tangent)
        tape.squares.append(_over_directions(tangent * tangent))
        tape.bends.append(_bend(tape.sigmoids[layer], tape.slopes[layer]))
        tape.stiffness.append(tape.pulls[layer] * tape.bends[layer])
        bending = torch.addcmul(bending, tape.stiffness[layer], tape.squares[layer])
        slope = tape.slopes[layer][:, None]
        moving = torch.addcmul(moving, slope, tangent) if layer else slope * tangent
    tape.input_tangents.append(moving)
    head = v + linear(moving, weights[-1][:, :d])
    tape.tangents.append(head)
    return value, gradient, bending.sum(2) + (head * head + EPSILON * v * v).sum((1, 3))


def adjoint(
    tape: Tape, weights: list[Tensor], on_value: Tensor, on_gradient: Tensor, on_curvature: Tensor
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """Pull the cotangents of `sweep`'s outputs back to a₀, the weights and the biases."""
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

    if curved:  # against the tangent sweep
        twice = 2 * on_curvature
        on_head = twice[:, None] * tape.tangents[-1]
        add_outer_sum(on_weights[-1][:, :d], on_head, tape.input_tangents[-1])
        on_moving = linear(on_head, weights[-1][:, :d].mT)
        for layer in reversed(range(depth)):
            tangent, moving = tape.tangents[layer], tape.input_tangents[layer]
            on_z[layer].addcmul_(_over_directions(on_moving * tangent), tape.bends[layer])
            on_tangent = on_moving * tape.slopes[layer][:, None]
            on_tangent.addcmul_((twice * tape.stiffness[layer])[:, None], tangent)
            if layer:
                add_outer_sum(on_weights[layer], on_tangent, moving)
                on_moving += linear(on_tangent, weights[layer].mT)
            else:
                add_outer_sum(on_weights[0][..., :d], on_tangent.sum_to_size(tangent.shape), moving)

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
    return on_a, on_weights, on_biases


class Sweeps(torch.autograd.Function):
    """`sweep` as one node of the graph. Parameters are all the weights, then all the biases."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, v: Tensor | None, *parameters: Tensor) -> Any:
        layers = len(parameters) // 2
        ctx.tape = Tape()
        ctx.save_for_backward(*parameters[:layers])
        return sweep(a, v, list(parameters[:layers]), list(parameters[layers:]), ctx.tape)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        on_a, on_weights, on_biases = adjoint(ctx.tape, list(ctx.saved_tensors), *cotangents)
        return on_a, None, *on_weights, *on_biases
