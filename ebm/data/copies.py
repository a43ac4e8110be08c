"""Tell copied rows, which must stay in one split, from rows that repeat by chance."""

import torch
from torch import Tensor

from ebm.tensors import generator_for

# Rows repeat by chance if a simple model of the columns repeats at least this share as often.
CHANCE_SHARE = 0.25
COMMON_ROW = 20  # so does a row that occurs this often: new data will hold it as well
ROWS_A_PARENT_VALUE, MOST_PARENTS = 6, 8


def row_labels(codes: Tensor) -> Tensor:
    labels: Tensor = codes.unique(dim=0, return_inverse=True)[1]
    return labels


def copy_groups(codes: Tensor) -> Tensor:
    """A label for each row of integer codes, shared by its copies."""
    labels, n = row_labels(codes), len(codes)
    repeats = n - 1 - int(labels.max())
    if not repeats or n - 1 - int(row_labels(_redrawn(codes)).max()) >= CHANCE_SHARE * repeats:
        return torch.arange(n)
    counts = labels.bincount()
    return row_labels(torch.where(counts[labels] >= COMMON_ROW, n + torch.arange(n), labels))


def _redrawn(codes: Tensor) -> Tensor:
    """Rows of a tree model, in which a column may follow the one that best predicts it.

    Independent shuffles would miss that an item fixes its price and its aisle. Only a column whose
    values recur can be a parent, since any finer one would just replay the copies.
    """
    generator, n = generator_for(0), len(codes)
    columns = sorted(map(row_labels, codes.T), key=lambda cells: -int(cells.max()))
    parents: list[tuple[Tensor, Tensor]] = []  # as recorded, and as redrawn
    redrawn = []
    for cells in columns:
        size = int(cells.max()) + 1
        recorded, drawn = min(
            parents or [(torch.zeros_like(cells),) * 2],
            key=lambda pair: len((pair[0] * size + cells).unique()) / (int(pair[0].max()) + 1),
        )
        order = torch.randperm(n, generator=generator)
        # A redrawn parent is a permutation of the recorded one, so their sorted orders pair up.
        shuffled = torch.empty_like(cells)
        shuffled[drawn.argsort(stable=True)] = cells[order[recorded[order].argsort(stable=True)]]
        redrawn.append(shuffled)
        if size * ROWS_A_PARENT_VALUE <= n and len(parents) < MOST_PARENTS:
            parents.append((cells, shuffled))
    return torch.stack(redrawn, 1)
