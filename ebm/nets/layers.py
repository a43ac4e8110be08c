"""Convolutional layers that can also be swept backwards and along tangents.

As in `sweeps`, the curvature of a network of linear maps and SiLUs is a sum over its units. Each
sweep here is an ordinary forward computation, so training needs no double backward, whose
convolutions are slow.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass
class Trace:
    """What one pass leaves for the sweeps after it, by layer."""

    code: Tensor  # the embedding of σ: (B, features)
    saved: dict[nn.Module, Any] = field(default_factory=dict)
    pulls: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)  # ∂E/∂a, ∂E/∂z
    curvature: Tensor | float = 0.0


class Layer(nn.Module):
    def forward(self, h: Tensor, trace: Trace) -> Tensor:
        raise NotImplementedError

    def pull(self, g: Tensor, trace: Trace) -> Tensor:
        """Jᵀg, after `forward`."""
        raise NotImplementedError

    def push(self, t: Tensor, trace: Trace) -> Tensor:
        """Jt for tangents (k·B, ...), after `pull`. It adds its curvature to the trace."""
        raise NotImplementedError


class Chain(Layer):
    """Layers in turn; with `skip`, added to their input."""

    def __init__(self, *layers: Layer, skip: bool = False) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(layers)
        self.skip = skip

    def _through(self, steps: list[Any], start: Tensor, trace: Trace) -> Tensor:
        h = start
        for step in steps:
            h = step(h, trace)
        return start + h if self.skip else h

    def forward(self, h: Tensor, trace: Trace) -> Tensor:
        return self._through(self.layers, h, trace)

    def pull(self, g: Tensor, trace: Trace) -> Tensor:
        return self._through([layer.pull for layer in self.layers][::-1], g, trace)

    def push(self, t: Tensor, trace: Trace) -> Tensor:
        return self._through([layer.push for layer in self.layers], t, trace)


class Filter(Layer):
    """A convolution from a `fine` grid to a coarser or equal one or, if `up`, its transpose.

    A kernel as large as the grid is a dense layer. Biases live in the `Unit` that follows.
    """

    def __init__(
        self,
        channels: tuple[int, int],
        fine: tuple[int, int],
        kernel: int | None = 3,
        stride: int = 1,
        up: bool = False,
        gain: float = 1.0,
    ) -> None:
        super().__init__()
        self.fine, self.stride, self.up, self.dense = fine, stride, up, kernel is None
        size = fine if kernel is None else (kernel, kernel)
        self.padding = 0 if kernel is None else (kernel - 1) // 2
        weight = torch.randn(channels[1], *size, channels[0])  # channels last, as oneDNN wants
        fan_in = weight[0].numel()
        if up:
            fan_in = channels[1] * (1 if self.dense else math.prod(size) // stride**2)
        self.weight = nn.Parameter(weight * (gain / math.sqrt(fan_in)))

    def _map(self, h: Tensor, trace: Trace, up: bool) -> Tensor:
        weight = trace.saved[self]
        if self.dense:
            rows = h.permute(0, 2, 3, 1).flatten(1)
            if up:
                return (rows @ weight.flatten(1)).view(-1, *weight.shape[1:]).permute(0, 3, 1, 2)
            return functional.linear(rows, weight.flatten(1))[:, :, None, None]
        weight = weight.permute(0, 3, 1, 2)
        if not up:
            return functional.conv2d(h, weight, None, self.stride, self.padding)
        if self.stride == 1:
            return functional.conv2d(h, weight.transpose(0, 1).flip(2, 3), None, 1, self.padding)
        rest = [(side + 2 * self.padding - weight.shape[2]) % self.stride for side in self.fine]
        return functional.conv_transpose2d(h, weight, None, self.stride, self.padding, rest)

    def forward(self, h: Tensor, trace: Trace) -> Tensor:
        trace.saved[self] = self.weight.to(h.dtype)
        return self._map(h, trace, self.up)

    def pull(self, g: Tensor, trace: Trace) -> Tensor:
        return self._map(g, trace, not self.up)

    def push(self, t: Tensor, trace: Trace) -> Tensor:
        return self._map(t, trace, self.up)


def _bent(g: Tensor, sloped: Tensor, z: Tensor) -> Tensor:
    """g · SiLU″(z), given g · SiLU′(z)."""
    return torch.addcmul(sloped, z.sigmoid(), g.sub(sloped, alpha=2))


class _Sloped(torch.autograd.Function):
    """g · SiLU′(z), by torch's fused kernel, which has no derivative of its own."""

    @staticmethod
    def forward(ctx: Any, g: Tensor, z: Tensor) -> Any:
        ctx.save_for_backward(g, z)
        return torch.ops.aten.silu_backward(g, z)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        g, z = ctx.saved_tensors
        on_g = _Sloped.apply(cotangent, z)
        return on_g, _bent(cotangent, on_g, z).mul_(g).sum_to_size(z.shape)


class Unit(Layer):
    """SiLU(a(σ) · h + b(σ)), with a scale and a shift for each channel."""

    def __init__(self, channels: int, features: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(features, 2 * channels)
        nn.init.zeros_(self.modulation.weight)
        nn.init.normal_(self.modulation.bias, std=0.1)

    def forward(self, h: Tensor, trace: Trace) -> Tensor:
        scale, shift = self.modulation(trace.code)[:, :, None, None].chunk(2, 1)
        scale = (1 + scale).to(h.dtype)
        z = torch.addcmul(shift.to(h.dtype), h, scale)
        trace.saved[self] = z, scale
        return functional.silu(z)

    def pull(self, g: Tensor, trace: Trace) -> Tensor:
        z, scale = trace.saved[self]
        trace.pulls[self] = g, (sloped := _Sloped.apply(g, z))
        return sloped * scale

    def push(self, t: Tensor, trace: Trace) -> Tensor:
        z, scale = trace.saved[self]
        t = t.unflatten(0, (-1, len(z))) * scale
        bending = t.square().sum(0) * _bent(*trace.pulls[self], z)
        trace.curvature += bending.sum((1, 2, 3), dtype=trace.code.dtype)
        return _Sloped.apply(t, z).flatten(0, 1)
