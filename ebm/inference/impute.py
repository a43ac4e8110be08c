"""The conditional mean and an interval for each empty cell."""

from typing import NamedTuple

import torch
from torch import Tensor

from ebm.inference.gaps import weighted_completions
from ebm.inference.latent import Latent
from ebm.transforms.schema import Schema

DRAWS = 128
CHUNK_ROWS, CHUNK_VALUES = 4096, 2**23


class Imputed(NamedTuple):
    values: Tensor
    lower: Tensor
    upper: Tensor


def impute(latent: Latent, schema: Schema, values: Tensor, coverage: float) -> Imputed:
    """Means, or likeliest categories, and central intervals. Observed cells come back untouched."""
    size = max(1, min(CHUNK_ROWS, CHUNK_VALUES // (DRAWS * values.shape[1])))
    parts = [_chunk(latent, schema, rows, coverage) for rows in values.split(size)]
    return Imputed(*(torch.cat(each) for each in zip(*parts, strict=True)))


def _chunk(latent: Latent, schema: Schema, values: Tensor, coverage: float) -> Imputed:
    x = schema.encode(values)
    estimates = schema.with_derived(values).repeat(3, 1, 1)
    found = list(weighted_completions(latent, latent.transform.columnwise(x)[0], DRAWS))
    if found:
        rows, filled, log_weights = (torch.cat(each) for each in zip(*found, strict=True))
        draws = latent.transform.columnwise_inverse(filled.flatten(0, 1))
        draws = schema.decode(draws).unflatten(0, (len(rows), DRAWS))
        weights = log_weights.softmax(1)
        draws = _honouring_formulas(schema, draws, weights, values[rows])
        estimates[:, rows] = summarise(schema, draws, weights, coverage)
    return Imputed(*torch.where(values.isnan(), estimates, values))


def _honouring_formulas(schema: Schema, draws: Tensor, weights: Tensor, values: Tensor) -> Tensor:
    """Condition the draws on each observed total, by regressing its error out of them."""
    weights, numeric = weights[..., None], torch.tensor([not c.categories for c in schema.columns])
    for j, column in enumerate(schema.columns):
        if column.formula:
            centred = draws - (weights * draws).sum(1, keepdim=True)
            moments = (weights * centred * centred[..., j, None]).sum(1, keepdim=True)
            slopes = moments / moments[..., j, None]
            uncertain = moments[..., j, None] > column.tolerance**2
            shift = slopes * (draws[..., j] - values[:, None, j])[..., None]
            draws = torch.where(uncertain & numeric, draws - shift.nan_to_num(), draws)
    return draws


def summarise(schema: Schema, draws: Tensor, weights: Tensor, coverage: float) -> Tensor:
    tails = draws.new_tensor([(1 - coverage) / 2, (1 + coverage) / 2]).repeat(len(draws), 1)
    summaries = []
    for column, cells in zip(schema.columns, draws.unbind(2), strict=True):
        if column.categories:
            votes = weights.new_zeros(len(cells), len(column.categories))
            centre = votes.scatter_add_(1, cells.long(), weights).argmax(1).double()
        else:
            centre = (cells * weights).sum(1)
            centre = centre if column.kind == "derived" else column.snap(centre)
        ordered, order = cells.sort(1)
        ends = torch.searchsorted(weights.gather(1, order).cumsum(1), tails).clamp(max=DRAWS - 1)
        lower, upper = ordered.gather(1, ends).T
        summaries.append(torch.stack([centre, lower.minimum(centre), upper.maximum(centre)]))
    summary = torch.stack(summaries, 2)
    summary[0] = schema.with_derived(summary[0])
    return summary
