"""Value, gradient and curvature of any energy: the one place that picks sweeps or autograd."""

import inspect
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ebm.errors import EBMError

Energy = Callable[..., Tensor]
SIGMA_NAMES = ("sigma", "sigmas", "σ", "noise", "noise_level")


class Derivatives(NamedTuple):
    value: Tensor  # E: (B,)
    gradient: Tensor  # ∇E: like x
    curvature: Tensor | None  # Σ vᵀHv over the given directions: (B,)
    level: Tensor | None  # ∂E/∂log σ at fixed x: (B,)


def takes_sigma(net: Energy) -> bool:
    """Whether there is a second argument that is required, or is named like a noise level."""
    function = net.forward if isinstance(net, nn.Module) else net
    parameters = list(inspect.signature(function).parameters.values())[1:2]
    return any(
        p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        and (p.default is p.empty or p.name in SIGMA_NAMES)
        for p in parameters
    )


def has_sweeps(net: Energy) -> bool:
    """A module's `sweep` counts only beside the `forward` it was written for, and with no hooks."""
    if not isinstance(net, nn.Module):
        return hasattr(net, "sweep")
    owner = next(kind for kind in type(net).__mro__ if "forward" in kind.__dict__)
    altered = "forward" in net.__dict__ or net._forward_hooks or net._forward_pre_hooks
    return "sweep" in owner.__dict__ and not altered


def energy(net: Energy, x: Tensor, sigma: Tensor | None = None) -> Tensor:
    """E(x, σ) of shape (B,). A network that takes no σ is not given one; no σ means σ = 0."""
    if takes_sigma(net):
        value = net(x, x.new_zeros(len(x)) if sigma is None else sigma)
    else:
        value = net(x)
    if not isinstance(value, Tensor):
        raise EBMError(f"{type(net).__name__} must return a tensor, not {type(value).__name__}.")
    if value.shape != x.shape[:1]:
        raise EBMError(
            f"{type(net).__name__} must return one energy a row, of shape ({len(x)},), "
            f"but returned {tuple(value.shape)}. Try .squeeze(-1)."
        )
    return value


def axes(x: Tensor) -> Tensor:
    """The coordinate directions, along which curvature sums to the Laplacian: (d, 1, *shape)."""
    d = math.prod(x.shape[1:])
    return torch.eye(d, dtype=x.dtype, device=x.device).view(d, 1, *x.shape[1:])


def derivatives(
    net: Energy,
    x: Tensor,
    sigma: Tensor | None = None,
    directions: Tensor | None = None,
    level: bool = False,
) -> Derivatives:
    """Differentiate E at `x` (B, *shape); `directions` is (k, B or 1, *shape).

    The results carry parameter gradients when gradients are enabled, and are also right under
    `no_grad` and inference mode.
    """
    if has_sweeps(net):
        return net.sweep(x, sigma, directions, level)  # type: ignore[attr-defined]
    return by_autograd(net, x, sigma, directions, level)


def by_autograd(
    net: Energy, x: Tensor, sigma: Tensor | None, directions: Tensor | None, level: bool
) -> Derivatives:
    training = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        # Clones, since tensors made in inference mode cannot enter a graph.
        x = x.clone().requires_grad_()
        sigma = None if sigma is None else sigma.clone().requires_grad_(level)
        value = energy(net, x, sigma)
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
