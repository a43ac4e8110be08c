"""The default energy for images."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ebm.derivatives import Derivatives, by_autograd
from ebm.errors import EBMError
from ebm.nets.context import ContextEmbedding
from ebm.nets.layers import Chain, Filter, Layer, Trace, Unit
from ebm.tensors import is_count

EPSILON = 1e-3
FREQUENCIES, FEATURES = 8, 64
LOWEST_SIGMA = 0.01  # the head divides by σ, so it takes no smaller one
SMALLEST_GRID, LARGEST_GRID = 4, 32
WIDTHS, BLOCKS = (32, 64, 64, 96), (0, 1, 1, 0)  # a small image starts at the second level


class Conv(nn.Module):
    """E(y, σ) = ½‖u + r(u, σ) / σ‖² + ½ε‖u‖², with u = y / √(1 + σ²) and r a U-Net.

    The U-Net reads the image in strides of `patch` pixels and halves its grid down to 4 × 4, where
    a dense layer of `dense` units sees all of it. Level i has `widths[i]` channels and `blocks[i]`
    residual blocks; the last entries serve any further levels. r grows at most linearly, so exp(−E)
    is integrable whatever the weights.

    A `context` of that many numbers, or a label of that many classes, joins σ in every layer.
    """

    frequencies: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        widths: Sequence[int] | None = None,
        blocks: Sequence[int] | None = None,
        dense: int = 256,
        patch: int | None = None,
        context: int = 0,
    ) -> None:
        super().__init__()
        if len(shape) != 3:
            raise EBMError("model=conv needs images; a table takes model=mlp.")
        channels, height, width = shape
        if patch is None:
            patch = 2 ** max(0, math.ceil(math.log2(max(height, width) / LARGEST_GRID)))
        small = max(height, width) <= LARGEST_GRID // 2
        widths, blocks = widths or WIDTHS[small:], blocks or BLOCKS[small:]
        lists = all(isinstance(sizes, list | tuple) and sizes for sizes in (widths, blocks))
        sizes = [dense, patch, *widths] if lists else [0]
        if not all(is_count(size) for size in sizes):
            raise EBMError(
                "Conv needs positive whole sizes, with lists such as [32,64] for widths and "
                f"blocks, not widths={widths}, blocks={blocks}, dense={dense} and patch={patch}."
            )
        self.arguments = {"shape": list(shape), "widths": list(widths), "blocks": list(blocks)}
        self.arguments |= {"dense": dense, "patch": patch}  # type: ignore[dict-item]
        self.register_buffer("frequencies", torch.linspace(0.15, 2.5, FREQUENCIES), False)
        self.embedding = nn.Sequential(nn.Linear(2 * FREQUENCIES, FEATURES), nn.SiLU())
        self.takes_context = bool(context)
        if context:
            self.arguments["context"] = context  # type: ignore[assignment]
            self.context = ContextEmbedding(context, FEATURES)

        def link(channels: tuple[int, int], *shape: object, up: bool = False) -> list[Layer]:
            gain = 0.5 if up or channels[0] == channels[1] else 1.0
            return [Unit(channels[up], FEATURES), Filter(channels, *shape, up=up, gain=gain)]  # type: ignore[arg-type, misc]

        def level(i: int, grid: tuple[int, int]) -> list[Layer]:
            here, below = (widths[min(j, len(widths) - 1)] for j in (i, i + 1))
            if max(grid) > SMALLEST_GRID:
                down: tuple = ((here, below), grid, 3, 2)
                inner = level(i + 1, (math.ceil(grid[0] / 2), math.ceil(grid[1] / 2)))
            else:
                down = ((here, dense), grid, None)
                inner = [Chain(*link((dense, dense), (1, 1), None), skip=True)]
            count = blocks[min(i, len(blocks) - 1)]
            layers: list[Layer] = [
                Chain(*link((here, here), grid), skip=True) for _ in range(count)
            ]
            layers.insert(count // 2, Chain(*link(*down), *inner, *link(*down, up=True), skip=True))
            return layers

        stem = ((channels, widths[0]), (height, width), max(3, 2 * patch), patch)
        grid = (
            (height, width) if patch == 1 else ((height - 2) // patch + 1, (width - 2) // patch + 1)
        )
        self.body = Chain(
            Filter(*stem), *level(0, grid), Unit(widths[0], FEATURES), Filter(*stem, True, 0.01)
        )
        self.tangent_values = 8 * math.prod(grid) * widths[0] * (2 + blocks[0])

    def kernels(self) -> list[Tensor]:
        """The convolutions between hidden layers, which train faster under Muon."""
        filters = [layer for layer in self.body.modules() if isinstance(layer, Filter)]
        return [layer.weight for layer in filters[1:-1] if not layer.dense]

    def _residual(
        self, y: Tensor, sigma: Tensor | None, context: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Trace]:
        """u, u + r/σ, σ shaped like an image, and the trace."""
        sigma = (torch.zeros_like(y[:, 0, 0, 0]) if sigma is None else sigma).clamp(LOWEST_SIGMA)
        angles = sigma.log()[:, None] * self.frequencies
        code = self.embedding[0](torch.cat([angles.sin(), angles.cos()], 1))
        if self.takes_context:
            code = code + self.context(context, len(y))
        trace = Trace(self.embedding[1](code).to(y.dtype))
        sigma = sigma.view(-1, 1, 1, 1)
        u = y * (1 + sigma**2).rsqrt()
        return u, u + self.body(_for_layers(u), trace) / sigma, sigma, trace

    def forward(
        self, y: Tensor, sigma: Tensor | None = None, context: Tensor | None = None
    ) -> Tensor:
        """(B, channels, height, width) to (B,)."""
        u, residual, _, _ = self._residual(y, sigma, context)
        return _half_square(residual, u)

    def features(self, y: Tensor, sigma: Tensor) -> Tensor:
        """The mean activation of every channel of every layer: (B, channels)."""
        saved = self._residual(y, sigma, None)[3].saved
        inputs = [kept[0] for layer, kept in saved.items() if isinstance(layer, Unit)]
        return torch.cat([nn.functional.silu(z).mean((2, 3)) for z in inputs], 1)

    def sweep(
        self,
        y: Tensor,
        sigma: Tensor | None,
        directions: Tensor | None,
        level: bool,
        context: Tensor | None = None,
    ) -> Derivatives:
        """What `ebm.derivatives.by_autograd` gives, with no double backward."""
        if level:
            return by_autograd(self, y, sigma, directions, level, context)
        u, residual, sigma, trace = self._residual(y, sigma, context)
        shrink, curvature = (1 + sigma**2).rsqrt(), None
        gradient = residual + self.body.pull(_for_layers(residual / sigma), trace) + EPSILON * u
        if directions is not None:
            v = directions * shrink
            moved = self.body.push(_for_layers(v.flatten(0, 1)), trace).view_as(v)
            curvature = trace.curvature + 2 * _half_square(v + moved / sigma, v).sum(0)
        return Derivatives(_half_square(residual, u), gradient * shrink, curvature, None)


def _half_square(residual: Tensor, u: Tensor) -> Tensor:
    return (residual.square() + EPSILON * u.square()).sum((-3, -2, -1)) / 2


def _for_layers(x: Tensor) -> Tensor:
    """Under autocast the whole body is in low precision, not just its products."""
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    return x.to(dtype, memory_format=torch.channels_last)
