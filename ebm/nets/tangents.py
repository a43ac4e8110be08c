"""The MLP's tangent sweep and its adjoint, a few directions at a time so that they stay in cache.

Tangents are (members, directions, rows, units), and everything else (members, rows, units).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ebm.products import add_outer_sum, linear

CHUNK_VALUES = 2**18
# Beyond this, the adjoint repeats each chunk's sweep, a fifth slower, so that memory stays flat.
MOST_KEPT_VALUES = 2**25


class Ends(NamedTuple):
    """Where the tangents start and finish. Their row axis is 1 if all rows share them.

    The sweep sums ‖offset + head ȧ‖² over directions or, if `gram`, ȧ · (head ȧ + 2 offset).
    """

    start: Tensor  # ż₁
    head: Tensor
    offset: Tensor
    gram: bool


def _add_products(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    if total is None:
        return a * b
    total[:, : a.shape[1]].addcmul_(a, b)
    return total


def _over_directions(x: Tensor | None) -> Tensor:
    assert x is not None
    return x[:, 0] if x.shape[1] == 1 else x.sum(1)


class Tangents:
    def __init__(self, ends: Ends, hidden: list[Tensor], slopes: list[Tensor]) -> None:
        self.ends, self.hidden, self.slopes = ends, hidden, [slope[:, None] for slope in slopes]
        count, values = ends.start.shape[1], slopes[0].numel()
        cached = slopes[0].is_cpu and not torch.compiler.is_compiling()
        size = max(1, (CHUNK_VALUES if cached else MOST_KEPT_VALUES) // values)
        self.chunks = [slice(start, start + size) for start in range(0, count, size)]
        self.keeps = len(self.chunks) == 1 or 2 * len(slopes) * count * values <= MOST_KEPT_VALUES
        self.kept: list[tuple[list[Tensor], list[Tensor], Tensor]] = []

    def _through(self, chunk: slice) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """Each layer's żₗ and ȧₗ, and offset + head ȧ."""
        inner = [self.ends.start[:, chunk]]
        outer = [self.slopes[0] * inner[0]]
        for weight, slope in zip(self.hidden, self.slopes[1:], strict=True):
            inner.append(linear(outer[-1], weight))
            outer.append(torch.addcmul(outer[-1], slope, inner[-1]))
        return inner, outer, linear(outer[-1], self.ends.head) + self.ends.offset[:, chunk]

    def sweep(self) -> tuple[list[Tensor], Tensor]:
        """Σ żₗ² over directions for each layer, and the head's sum for each row."""
        squares: list[Tensor | None] = [None] * len(self.slopes)
        total = None
        for chunk in self.chunks:
            inner, outer, end = found = self._through(chunk)
            self.kept += [found] * self.keeps
            squares = [_add_products(s, t, t) for s, t in zip(squares, inner, strict=True)]
            pair = (outer[-1], end + self.ends.offset[:, chunk]) if self.ends.gram else (end, end)
            total = _add_products(total, *pair)
        return [_over_directions(square) for square in squares], _over_directions(total).sum(2)

    def adjoint(
        self, twice: Tensor, stiffness: list[Tensor], on_hidden: list[Tensor]
    ) -> tuple[list[Tensor], Ends]:
        """Cotangents of the slopes and the ends, from `twice` that of the curvature.

        `stiffness` is what multiplies each layer's squares. `on_hidden` is added to in place.
        """
        ends, twice = self.ends, twice[:, None]
        weighted = [twice * each[:, None] for each in stiffness]
        transposed = [weight.mT for weight in self.hidden]
        if len(self.chunks) > 1:
            transposed = [weight.contiguous() for weight in transposed]
        on_slopes: list[Tensor | None] = [None] * len(self.slopes)
        on_starts, on_offsets, on_head = [], [], torch.zeros_like(ends.head)
        for number, chunk in enumerate(self.chunks):
            inner, outer, end = self.kept[number] if self.keeps else self._through(chunk)
            on_outer = twice * end
            if ends.gram:
                scaled = twice * outer[-1]
                add_outer_sum(on_head, scaled, outer[-1])
                on_offsets.append(scaled.sum(2, keepdim=True))
            else:
                add_outer_sum(on_head, on_outer, outer[-1])
                on_outer = linear(on_outer, ends.head.mT)
            for layer in reversed(range(len(inner))):
                on_slopes[layer] = _add_products(on_slopes[layer], on_outer, inner[layer])
                on_inner = (on_outer * self.slopes[layer]).addcmul_(weighted[layer], inner[layer])
                if layer:
                    add_outer_sum(on_hidden[layer - 1], on_inner, outer[layer - 1])
                    on_outer += linear(on_inner, transposed[layer - 1])
            on_starts.append(on_inner.sum_to_size(inner[0].shape))
        on_start = on_starts[0] if len(on_starts) == 1 else torch.cat(on_starts, 1)
        on_ends = (on_head / 2, torch.cat(on_offsets, 1)) if ends.gram else (on_head, ends.offset)
        return [_over_directions(each) for each in on_slopes], Ends(on_start, *on_ends, ends.gram)


def along_every_axis(first: Tensor, last: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Ends for the Laplacian where d exceeds the width, with a tangent a unit, not an axis.

    The first layer sees the axes only through WWᵀ = LLᵀ, so L's columns serve as its tangents. In
    every other direction, only the head's quadratic curves.
    """
    first64 = first.double()
    gram = first64 @ first64.mT
    ridge = 1e-13 * gram.diagonal(dim1=1, dim2=2).mean(1) + 1e-100
    root = torch.linalg.cholesky_ex(
        gram + torch.diag_embed(ridge[:, None].expand(gram.shape[:2]))
    ).L
    offset = torch.linalg.solve_triangular(root, first64 @ last.double(), upper=False)
    return root.mT.to(first).contiguous()[:, :, None], last.mT @ last, offset.to(first)[:, :, None]
