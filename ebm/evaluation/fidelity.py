"""Samples against real rows, as a reader gets them: values of the table's own columns."""

import itertools
import math
from collections import Counter

import torch
from torch import Tensor

from ebm.tensors import in_chunks
from ebm.transforms.schema import Schema

MOST_PAIRED_COLUMNS, MOST_NAMED = 20, 5


def written(schema: Schema, values: Tensor) -> Tensor:
    return values[:, : len(schema.columns)]


def categorical(schema: Schema, train: Tensor) -> list[int]:
    """The columns of categories, and those of numbers with a few values, such as codes."""
    return [
        j
        for j, column in enumerate(schema.columns)
        if column.kind == "categorical"
        or (j in schema.discrete and len(train[:, j].nan_to_num().unique()) <= 25)
    ][:MOST_PAIRED_COLUMNS]


def label(schema: Schema, j: int, value: float) -> str:
    categories = schema.columns[j].categories
    return str(categories[int(value)]) if categories else f"{value:g}"


def unseen_pairs(
    schema: Schema, train: Tensor, rows: Tensor
) -> tuple[float, list[tuple[str, int]]]:
    """The share of rows with two categories that never meet in training, and the commonest such.

    A pair counts only if chance alone would have brought the two together five times.
    """
    flagged, named = torch.zeros(len(rows), dtype=torch.bool), Counter[str]()
    codes = {j: _codes(train[:, j], rows[:, j]) for j in categorical(schema, train)}
    for (i, (first, ours_i)), (j, (second, ours_j)) in itertools.combinations(codes.items(), 2):
        table = torch.zeros(int(first.max()) + 1, int(second.max()) + 1)
        table.index_put_((first, second), torch.ones(len(first)), accumulate=True)
        expected = table.sum(1, keepdim=True) * table.sum(0) / len(first)
        barred = (table == 0) & (expected >= 5)
        barred[0] = barred[:, 0] = False
        flagged |= (hit := barred[ours_i, ours_j])
        for a, b in rows[hit][:, [i, j]].tolist():
            parts = (f"{schema.names[k]} = {label(schema, k, v)}" for k, v in ((i, a), (j, b)))
            named[" with ".join(parts)] += 1
    return float(flagged.double().mean()), named.most_common(MOST_NAMED)


def _codes(train: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """From 1 for the values of `train`; 0 for any other, and for a gap."""
    known = train[train.isfinite()].unique()

    def coded(cells: Tensor) -> Tensor:
        return (torch.searchsorted(known, cells.contiguous()) + 1) * torch.isin(cells, known)

    return coded(train), coded(rows)


def closeness(schema: Schema, train: Tensor, test: Tensor, samples: Tensor) -> float:
    """The share of samples nearer to a training row than to a test row, with as many of each.

    Numbers count by their ranks, and a differing category as 1. Copying lifts it above a half.
    """
    n = min(len(train), len(test))
    rows = written(schema, torch.cat([train[:n], test[:n], samples])).nan_to_num(-math.inf)
    ranks = torch.searchsorted(rows.T.sort().values.contiguous(), rows.T.contiguous()).T / len(rows)
    named = torch.tensor([bool(column.categories) for column in schema.columns])

    def nearest(part: Tensor) -> Tensor:
        gaps = torch.cdist(part[:, ~named], ranks[: 2 * n, ~named], p=1)
        gaps = gaps + torch.cdist(part[:, named], ranks[: 2 * n, named], p=0)
        return gaps.view(len(part), 2, n).amin(2)

    to_train, to_test = in_chunks(nearest, ranks[2 * n :], 256).T
    return float((0.5 + (to_test - to_train).sign() / 2).mean())
