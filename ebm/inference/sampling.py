"""Rows drawn from a table's model, with some cells held fixed."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ebm.errors import EBMError
from ebm.inference.completion import Joint
from ebm.samplers.chains import effective_size
from ebm.samplers.strategies import Sampler

MOST_REDRAWS = 8
POOL_VALUES, MOST_POOL_ROWS, POOL_A_SAMPLE = 2**19, 2**21, 8


def sample_many(
    joint: Joint, row: Tensor, n: int, sampler: Sampler | None, generator: torch.Generator
) -> Tensor:
    """n completions of one row (1, variables), whose NaNs are free."""
    schema = joint.schema
    totals = [j for j, column in enumerate(schema.columns) if column.formula]
    weighed = bool(row[0, schema.discrete + totals].isfinite().any())

    def draw(size: int) -> Tensor:
        if weighed:
            return _from_pool(joint, row, size, sampler, generator)
        x = joint.latent.tame(_axes(joint, row, size, sampler, generator), schema.encode(row))
        return joint.finished(row, x, generator) if len(x) else row[:0]

    return _within_range(joint, draw, n, row)


def _axes(
    joint: Joint, row: Tensor, n: int, sampler: Sampler | None, generator: torch.Generator
) -> Tensor:
    x = joint.latent.draw(joint.schema.encode(row), n, sampler, generator)
    if not x.isfinite().all():
        raise EBMError("The sampler reached values that are not finite; the model is broken.")
    return x


def _within_range(joint: Joint, draw: Callable[[int], Tensor], n: int, row: Tensor) -> Tensor:
    """Draw until n rows pass. Clamping a computed column instead would break its formula."""
    kept, size = row[:0], n
    for _ in range(MOST_REDRAWS):
        values = draw(size)
        kept = torch.cat([kept, values[~_out_of_range(joint, values, row)]])
        if len(kept) >= n:
            return kept[:n]
        size = min(4 * n, math.ceil(1.5 * (n - len(kept)) * n / (len(kept) + 1))) + 16
    raise EBMError("Hardly any sample keeps every column within its range.")


def _out_of_range(joint: Joint, values: Tensor, given: Tensor) -> Tensor:
    variables = joint.schema.variables
    low, high = values.new_tensor([(column.low, column.high) for column in variables]).T
    computed = torch.tensor([bool(column.formula) for column in variables]) & given.isnan()
    # A date that was given may well lie beyond the data, and so may one that follows it.
    dated = [j for j in range(len(joint.schema.columns)) if joint.schema.temporal(j)]
    if given[..., dated].isfinite().any():
        computed[..., dated] = False
    return (((values < low) | (values > high)) & computed).any(-1)


def _from_pool(
    joint: Joint, row: Tensor, n: int, sampler: Sampler | None, generator: torch.Generator
) -> Tensor:
    """Weigh draws until they are worth several for each sample, and pick without replacement."""
    size = max(1024, min(POOL_VALUES // row.shape[1], 4 * POOL_A_SAMPLE * n))
    best, keys, seen = row[:0], row.new_empty(0, 2), []
    while True:
        if sampler is None:
            draws, log_weights = joint.draws(row, joint.noise(1, size, generator))
        else:
            axes = joint.schema.decode(_axes(joint, row, size, sampler, generator))
            found = joint.draws(
                torch.where(row.isnan(), axes, row), joint.noise(size, 1, generator)
            )
            draws, log_weights = (each.transpose(0, 1) for each in found)
        draws, log_weights = (each[0] for each in joint.honouring_totals(draws, log_weights, row))
        seen.append(log_weights := log_weights.nan_to_num(-math.inf))
        race = log_weights - torch.empty_like(log_weights).exponential_(generator=generator).log()
        keys = torch.cat([keys, torch.stack([race, log_weights], 1)])
        leaders = keys[:, 0].topk(min(2 * n, len(keys))).indices
        best, keys = torch.cat([best, draws])[leaders], keys[leaders]
        effective = effective_size(torch.cat(seen))
        if effective >= POOL_A_SAMPLE * n or len(seen) * size >= MOST_POOL_ROWS:
            break
    if not math.isfinite(effective):
        raise EBMError("The sampler reached values that are not finite; the model is broken.")
    picks = torch.randperm(n, generator=generator) if len(best) >= n else None
    if picks is None or effective < 2 * n:  # too few to go round, so the likelier ones repeat
        shares = (keys[:, 1] - keys[-1, 0]).clamp(min=0).softmax(0)
        picks = torch.multinomial(shares, n, True, generator=generator)
    return _settled(joint, best[picks], row)


def sample_each(joint: Joint, values: Tensor, generator: torch.Generator) -> Tensor:
    """One completion of each row, picked from its own weighted draws."""
    result = values.clone()
    for rows, draws, log_weights in joint.completions(values, generator):
        draws, log_weights = joint.honouring_totals(draws, log_weights, values[rows])
        log_weights = log_weights - 50 * _out_of_range(joint, draws, values[rows, None])
        picks = torch.multinomial(log_weights.softmax(1), 1, generator=generator)[:, 0]
        result[rows] = _settled(joint, draws[torch.arange(len(rows)), picks], values[rows])
    return result


def _settled(joint: Joint, draws: Tensor, given: Tensor) -> Tensor:
    return torch.where(given.isnan(), joint.schema.snapped(draws), given)
