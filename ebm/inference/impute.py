"""The conditional mean and an interval for each empty cell."""

from typing import NamedTuple

import torch
from torch import Tensor

from ebm.inference.completion import Joint
from ebm.parallel import side_by_side
from ebm.transforms.schema import Schema

CHUNK_ROWS = 384


class Imputed(NamedTuple):
    values: Tensor
    lower: Tensor
    upper: Tensor


def impute(joint: Joint, values: Tensor, coverage: float) -> Imputed:
    """Means, or likeliest categories, and central intervals. Observed cells come back untouched."""
    schema = joint.schema
    estimates = schema.with_derived(values).repeat(3, 1, 1)
    gappy = values[:, schema.modelled + schema.discrete].isnan().any(1).nonzero()[:, 0]

    def fill(numbers: Tensor) -> None:
        for rows, draws, log_weights in joint.completions(values[numbers]):
            given = values[numbers[rows]]
            draws, log_weights = joint.honouring_totals(draws, log_weights, given)
            found = _summaries(schema, draws, log_weights.softmax(1), given, coverage)
            estimates[:, numbers[rows]] = found

    # Rows with equally many gaps are completed together.
    side_by_side(fill, gappy[values[gappy].isnan().sum(1).argsort()].split(CHUNK_ROWS))
    return Imputed(*torch.where(values.isnan(), estimates, values)[..., : len(schema.columns)])


def _summaries(
    schema: Schema, draws: Tensor, weights: Tensor, values: Tensor, coverage: float
) -> Tensor:
    summary = values.repeat(3, 1, 1)
    for j, column in enumerate(schema.columns):
        if not len(rows := values[:, j].isnan().nonzero()[:, 0]):
            continue
        cells, shares = draws[rows, :, j], weights[rows]
        if column.categories:
            votes = shares.new_zeros(len(cells), len(column.categories))
            centre = votes.scatter_add_(1, cells.long(), shares).argmax(1).double()
        else:
            centre = (cells * shares).sum(1)
        tails = draws.new_tensor([(1 - coverage) / 2, (1 + coverage) / 2]).repeat(len(rows), 1)
        ordered, order = cells.sort(1)
        ends = torch.searchsorted(shares.gather(1, order).cumsum(1), tails)
        lower, upper = ordered.gather(1, ends.clamp(max=cells.shape[1] - 1)).T
        if column.step and not column.is_split:
            lower, upper = column.settled(lower), column.settled(upper)
        summary[:, rows, j] = torch.stack([centre, lower, upper])
    summary[0] = schema.snapped(summary[0])
    return torch.stack([summary[0], summary[1].minimum(summary[0]), summary[2].maximum(summary[0])])
