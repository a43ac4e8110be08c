"""Value, gradient and curvature of any energy: the one place that picks sweeps or autograd."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ebm.arguments import context_for, wanted
from ebm.errors import EBMError
from ebm.higher_order import unfused

EnergyFunction = Callable[..., Tensor]
MOST_TANGENT_VALUES = 2**27


class Derivatives(NamedTuple):
    value: Tensor  # E: (B,)
    gradient: Tensor  # ∇E: like x
    curvature: Tensor | None  # Σ vᵀHv over the given directions: (B,)
    level: Tensor | None  # ∂E/∂log σ at fixed x: (B,)


def has_sweeps(net: EnergyFunction) -> bool:
    """A module's `sweep` counts only beside the `forward` it was written for, and with no hooks."""
    if not isinstance(net, nn.Module):
        return hasattr(net, "sweep")
    owner = next(kind for kind in type(net).__mro__ if "forward" in kind.__dict__)
    altered = "forward" in net.__dict__ or net._forward_hooks or net._forward_pre_hooks
    return "sweep" in owner.__dict__ and not altered


def energy(
    net: EnergyFunction, x: Tensor, sigma: Tensor | None = None, context: Tensor | None = None
) -> Tensor:
    """E(x, σ, context) of shape (B,). A network gets only what it names; no σ means σ = 0."""
    wants, keywords = wanted(net), context_for(net, x, context)
    if wants.needs_context and context is None:
        raise EBMError(f"{type(net).__name__} takes a context, and none was given.")
    if wants.sigma:
        keywords[wants.sigma] = x.new_zeros(len(x)) if sigma is None else sigma
    value = net(x, **keywords)
    if not isinstance(value, Tensor):
        raise EBMError(f"{type(net).__name__} must return a tensor, not {type(value).__name__}.")
    if value.shape != x.shape[:1]:
        raise EBMError(
            f"{type(net).__name__} must return one energy a row, of shape ({len(x)},), "
            f"but returned {tuple(value.shape)}. Try .squeeze(-1)."
        )
    return value


def axes(x: Tensor, chosen: range | None = None) -> Tensor:
    """The coordinate directions, along which curvature sums to the Laplacian: (d, 1, *shape)."""
    d = math.prod(x.shape[1:])
    every = torch.arange(d, device=x.device)
    some = every if chosen is None else every[chosen.start : chosen.stop]
    return (some[:, None] == every).to(x.dtype).view(-1, 1, *x.shape[1:])


def derivatives(
    net: EnergyFunction,
    x: Tensor,
    sigma: Tensor | None = None,
    directions: Tensor | None = None,
    level: bool = False,
    context: Tensor | None = None,
) -> Derivatives:
    """Differentiate E at `x` (B, *shape); `directions` is (k, B or 1, *shape).

    The results carry parameter gradients when gradients are enabled, and are also right under
    `no_grad` and inference mode.
    """
    if has_sweeps(net):
        keywords = context_for(net, x, context)
        return net.sweep(x, sigma, directions, level, **keywords)  # type: ignore[attr-defined]
    return by_autograd(net, x, sigma, directions, level, context)


def laplacian(
    net: EnergyFunction,
    x: Tensor,
    sigma: Tensor | None = None,
    level: bool = False,
    context: Tensor | None = None,
) -> Derivatives:
    """`derivatives` along every axis, a chunk of them at a time if their graph would be large.

    A network may state its `tangent_values`, the memory of one row along one direction.
    """
    if has_sweeps(net) and hasattr(net, "laplacian"):
        return net.laplacian(x, sigma, level, **context_for(net, x, context))
    d = x[0].numel()
    size = max(1, MOST_TANGENT_VALUES // (len(x) * getattr(net, "tangent_values", 4000 + 8 * d)))
    learnt_context = context is not None and context.requires_grad
    if size >= d or not isinstance(net, nn.Module) or learnt_context:
        return derivatives(net, x, sigma, axes(x), level, context)
    trained = [parameter for parameter in net.parameters() if parameter.requires_grad]

    def along(rows: Tensor, chunk: range) -> Tensor | None:
        return derivatives(net, rows, sigma, axes(rows, chunk), False, context).curvature

    curvature = _Recomputed.apply(along, size, x, *trained)
    return derivatives(net, x, sigma, None, level, context)._replace(curvature=curvature)


class _Recomputed(torch.autograd.Function):
    """The Laplacian with no graph; the backward pass builds one for each chunk of axes in turn."""

    @staticmethod
    def forward(
        ctx: Any, along: Callable[..., Tensor], size: int, x: Tensor, *trained: Tensor
    ) -> Any:
        d, ctx.trained = x[0].numel(), trained
        ctx.x, ctx.chunks = x.detach(), [range(i, min(i + size, d)) for i in range(0, d, size)]
        ctx.curvature = along
        return sum(ctx.curvature(ctx.x, chunk) for chunk in ctx.chunks)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise EBMError(
                "The exact loss on so many values keeps no graph for create_graph=True; "
                "use fewer rows, or the sliced loss."
            )
        inputs = [ctx.x.clone().requires_grad_(), *ctx.trained]
        totals = [torch.zeros_like(each) for each in inputs]
        for chunk in ctx.chunks:
            with torch.enable_grad():
                part = ctx.curvature(inputs[0], chunk)
            if part.requires_grad:
                found = torch.autograd.grad(part, inputs, cotangent, materialize_grads=True)
                torch._foreach_add_(totals, found)
        return None, None, *totals


def by_autograd(
    net: EnergyFunction,
    x: Tensor,
    sigma: Tensor | None,
    directions: Tensor | None,
    level: bool,
    context: Tensor | None = None,
) -> Derivatives:
    training = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        # Clones, since tensors made in inference mode cannot enter a graph.
        x = x.clone().requires_grad_()
        sigma = None if sigma is None else sigma.clone().requires_grad_(level)
        with unfused() if training or directions is not None else nullcontext():
            value = energy(net, x, sigma, None if context is None else context.clone())
        if not value.requires_grad:
            raise EBMError(
                f"{type(net).__name__} gives an energy with no gradient. Write it in torch, "
                "without NumPy, detach or no_grad; for a trained model, use model.as_energy()."
            )
        inputs = [x, sigma] if level and sigma is not None else [x]
        gradient, *by_sigma = torch.autograd.grad(
            value.sum(),
            inputs,
            create_graph=training or directions is not None,
            materialize_grads=True,
        )
        curvature = None if directions is None else torch.zeros_like(value)
        if directions is not None and gradient.requires_grad:
            for v in directions.clone().expand(-1, *x.shape):
                (product,) = torch.autograd.grad(
                    gradient, x, v, retain_graph=True, create_graph=training, materialize_grads=True
                )
                curvature = curvature + (product * v).reshape(len(x), -1).sum(1)
        slope = by_sigma[0] * inputs[1].detach() if by_sigma else None
    parts = (value, gradient, curvature, slope)
    return Derivatives(*(p if training or p is None else p.detach() for p in parts))  # type: ignore[arg-type]
