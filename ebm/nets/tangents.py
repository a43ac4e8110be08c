"""The MLP's tangent sweep and its adjoint, a few directions at a time so that they stay in cache.

Tangents are (members, units, directions, rows), and everything else (members, units, rows).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ebm.products import product

CHUNK_VALUES = 2**19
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
    total[:, :, : a.shape[2]].addcmul_(a, b)
    return total


def _over_directions(x: Tensor | None) -> Tensor:
    assert x is not None
    return x.squeeze(2) if x.shape[2] == 1 else x.sum(2)


def mapped(matrix: Tensor, tangents: Tensor, plus: Tensor | None = None) -> Tensor:
    found = product(matrix, tangents.flatten(2)).unflatten(2, tangents.shape[2:])
    return found if plus is None else found.add_(plus)


def outer_sum(left: Tensor, right: Tensor, plus: Tensor | None = None) -> Tensor:
    """Σ left ⊗ right over directions and rows: a share of a weight's gradient."""
    return product(left.flatten(2), right.flatten(2).mT, plus)


class Tangents:
    def __init__(self, ends: Ends, hidden: list[Tensor], slopes: list[Tensor]) -> None:
        self.ends, self.hidden, self.slopes = ends, hidden, [s.unsqueeze(2) for s in slopes]
        count, values = ends.start.shape[2], slopes[0].numel()
        cached = slopes[0].is_cpu and not torch.compiler.is_compiling()
        most = max(1, (CHUNK_VALUES if cached else MOST_KEPT_VALUES) // values)
        self.chunks = [(ends.start, ends.offset)]
        if count > most:
            parts = math.ceil(count / most)
            self.chunks = [*zip(*(end.chunk(parts, 2) for end in self.chunks[0]), strict=True)]
        self.keeps = len(self.chunks) == 1 or 2 * len(slopes) * count * values <= MOST_KEPT_VALUES
        self.kept: list[tuple[list[Tensor], list[Tensor], Tensor]] = []

    def _through(self, start: Tensor, offset: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """Each layer's żₗ and ȧₗ, and offset + head ȧ."""
        inner, outer = [start], [self.slopes[0] * start]
        for weight, slope in zip(self.hidden, self.slopes[1:], strict=True):
            inner.append(mapped(weight, outer[-1]))
            outer.append(torch.addcmul(outer[-1], slope, inner[-1]))
        return inner, outer, mapped(self.ends.head, outer[-1], offset)

    def sweep(self) -> tuple[list[Tensor], Tensor]:
        """Σ żₗ² over directions for each layer, and the head's sum for each row."""
        squares: list[Tensor | None] = [None] * len(self.slopes)
        total = None
        for start, offset in self.chunks:
            inner, outer, end = found = self._through(start, offset)
            self.kept += [found] * self.keeps
            squares = [_add_products(s, t, t) for s, t in zip(squares, inner, strict=True)]
            pair = (outer[-1], end + offset) if self.ends.gram else (end, end)
            total = _add_products(total, *pair)
        assert total is not None
        return [_over_directions(square) for square in squares], total.sum((1, 2))

    def adjoint(
        self,
        twice: Tensor,
        stiffness: list[Tensor],
        transposed: list[Tensor],
        on_hidden: list[Tensor],
    ) -> tuple[list[Tensor], list[Tensor], Ends]:
        """Cotangents of the slopes, hidden weights and ends, from `twice` that of the curvature.

        `stiffness` is what multiplies each layer's squares. `on_hidden` is what is known so far.
        """
        ends, weighted = self.ends, [(twice * each).unsqueeze(2) for each in stiffness]
        twice = twice.unsqueeze(2)
        on_slopes: list[Tensor | None] = [None] * len(self.slopes)
        on_starts, on_offsets, on_head = [], [], None
        for number, chunk in enumerate(self.chunks):
            inner, outer, end = self.kept[number] if self.keeps else self._through(*chunk)
            on_outer = twice * end
            if ends.gram:
                scaled = twice * outer[-1]
                on_head = outer_sum(scaled, outer[-1], on_head)
                on_offsets.append(scaled.sum(3, keepdim=True))
            else:
                on_head = outer_sum(on_outer, outer[-1], on_head)
                on_outer = mapped(ends.head.mT, on_outer)
            for layer in reversed(range(len(inner))):
                on_slopes[layer] = _add_products(on_slopes[layer], on_outer, inner[layer])
                slope = self.slopes[layer]
                on_inner = on_outer * slope if layer else on_outer.mul_(slope)
                on_inner.addcmul_(weighted[layer], inner[layer])
                if layer:
                    on_hidden[layer - 1] = outer_sum(
                        on_inner, outer[layer - 1], on_hidden[layer - 1]
                    )
                    on_outer = mapped(transposed[layer - 1], on_inner, on_outer)
            on_starts.append(on_inner.sum_to_size(inner[0].shape))
        assert on_head is not None
        on_start = on_starts[0] if len(on_starts) == 1 else torch.cat(on_starts, 2)
        on_ends = (on_head / 2, torch.cat(on_offsets, 2)) if ends.gram else (on_head, ends.offset)
        on_each = [_over_directions(each) for each in on_slopes]
        return on_each, on_hidden, Ends(on_start, *on_ends, ends.gram)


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
    return root.to(first).contiguous()[..., None], last.mT @ last, offset.mT.to(first)[..., None]
