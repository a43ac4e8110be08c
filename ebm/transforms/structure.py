"""Decide how each column is modelled: on an axis of the energy, as discrete, or in parts."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ebm.transforms import recognition
from ebm.transforms.bins import Bins
from ebm.transforms.columns import Column, Part
from ebm.transforms.robust import FEWEST_POOLED
from ebm.transforms.schema import Schema

DAY, WEEK = 86_400.0, 604_800.0
MOST_DISCRETE_VALUES = 25
MOSTLY = 0.5  # a column with this share of its rows on heaps and ties is discrete
TIE_SHARE, MOST_TIES, MOST_COMPARED_ROWS, MOST_COMPARED_COLUMNS = 0.01, 3, 4000, 200
COMMON_REMAINDERS, REMAINDER_SHARE = 8, 0.9


def arranged(schema: Schema, train: Tensor, everything: Tensor) -> Schema:
    """From the values of the training rows; `everything` only widens the range of dates."""
    schema = _with_remainders(_with_calendars(schema, train, everything), train)
    variables, values = schema.variables, schema.expanded(train)
    free = [j for j, column in enumerate(variables) if column.kind != "derived"]
    if all(len(variables[j].categories) == 2 for j in free):
        return schema
    sizes = {j: len(values[:, j][values[:, j].isfinite()].unique()) for j in free}
    numbers = [j for j in free if not variables[j].categories]
    equal = _equal_cells(schema, values, numbers)
    discrete = [j for j in free if _is_discrete(variables[j], values[:, j], sizes[j])]
    # Fine before coarse, since a city fixes its state. Of two that often agree, the first stays.
    for j in sorted(set(numbers) - set(discrete), key=lambda j: -sizes[j]):
        sources = [k for k in numbers if k not in discrete and sizes[k] >= sizes[j] and k != j]
        shared = variables[j].at_atom(values[:MOST_COMPARED_ROWS, j])
        for k in sources:
            shared = shared | equal.get((j, k), False)
        if shared.sum() >= MOSTLY * values[:MOST_COMPARED_ROWS, j].isfinite().sum():
            discrete.append(j)
    discrete.sort(key=lambda j: (-sizes[j], j))
    if len(discrete) == len(free):  # an energy needs an axis; with one, its order cannot matter
        first = discrete.pop(0)
        variables[first] = replace(variables[first], is_sharp=True)
    for place, j in enumerate(discrete):
        earlier = [k for k in numbers if (j, k) in equal and k not in discrete[place:]]
        ties = sorted(earlier, key=lambda k: -int(equal[j, k].sum()))[:MOST_TIES]
        variables[j] = replace(variables[j], ties=ties)
    count = len(schema.columns)
    return replace(schema, columns=variables[:count], parts=variables[count:], discrete=discrete)


def rank_maps(schema: Schema, values: Tensor, weights: Tensor) -> dict[int, Bins]:
    """For each axis with heaps or hard ends, the histogram that makes it a unit Gaussian."""
    return {
        axis: Bins.fit(column, values[:, j], weights)
        for axis, (j, column) in enumerate(zip(schema.modelled, schema.axes, strict=True))
        if column.is_sharp
    }


def _is_discrete(column: Column, cells: Tensor, distinct: int) -> bool:
    few = distinct <= MOST_DISCRETE_VALUES and cells.isfinite().sum() >= FEWEST_POOLED * distinct
    cyclic = column.part is not None and bool(column.part.modulus)
    return bool(column.categories) or bool(few) or cyclic


def _equal_cells(
    schema: Schema, values: Tensor, numbers: list[int]
) -> dict[tuple[int, int], Tensor]:
    """For columns j that repeat a column k far more often than by chance, the rows that do."""
    if len(numbers) > MOST_COMPARED_COLUMNS:
        return {}
    rows = values[:MOST_COMPARED_ROWS, numbers]
    found: dict[tuple[int, int], Tensor] = {}
    for a, j in enumerate(numbers):
        cells = rows[:, a].masked_fill(schema.variables[j].at_atom(rows[:, a]), math.nan)[:, None]
        equal, by_chance = rows == cells, (rows.roll(1, 0) == cells).sum(0)
        often = equal.sum(0) > max(TIE_SHARE * len(rows), FEWEST_POOLED) + 20 * by_chance
        found |= {(j, numbers[b]): equal[:, b] for b in often.nonzero()[:, 0].tolist() if b != a}
    return found


def _split(schema: Schema, j: int, parts: dict[str, tuple[Part, float]], train: Tensor) -> Schema:
    """Make column j the sum of its `parts`, each times its slope, and of what they took away."""
    column, added = schema.columns[j], []
    formula = {name: slope for name, (_, slope) in parts.items()}
    for name, (part, _) in parts.items():
        cells = part.of(train, schema)
        cells = cells[cells.isfinite()]
        kind = "rounded" if part.decimals is not None else None
        added.append(replace(recognition.numeric(name, cells, kind, as_menu=False), part=part))
        formula |= {other: -slope for other, slope in part.terms.items() if other != column.name}
    tolerance = max(column.step / 2, 1e-3 * 10.0 ** -(column.decimals or 0))
    derived = replace(column, kind="derived", step=0.0, origin=0.0, atoms=[], formula=formula)
    columns = [*schema.columns]
    columns[j] = replace(derived, tolerance=tolerance, is_split=True)
    return replace(schema, columns=columns, parts=[*schema.parts, *added])


def _with_calendars(schema: Schema, train: Tensor, everything: Tensor) -> Schema:
    """A moment is a week, a weekday and a time of day, or else a span after an earlier moment."""
    timed = [
        j
        for j, column in enumerate(schema.columns)
        if schema.temporal(j) in ("date", "datetime", "time")
        and column.kind != "derived"
        and not _is_discrete(column, train[:, j], len(train[:, j].nan_to_num().unique()))
    ]
    timed.sort(key=lambda j: float(train[:, j].nanmean()))
    for place, j in enumerate(timed):
        name, decimals = schema.names[j], schema.columns[j].decimals
        alike = [k for k in timed[:place] if schema.temporal(k) == schema.temporal(j)]
        if (start := _start_of(train, j, alike)) is not None:
            terms = {name: 1.0, schema.names[start]: -1.0}
            parts = {f"{name} since {schema.names[start]}": (Part(terms, decimals), 1.0)}
        elif schema.temporal(j) != "time" and not _is_monthly(train[:, j]):
            parts = {
                f"{name}: week": (Part({name: 1.0}, 0, WEEK), WEEK),
                f"{name}: weekday": (Part({name: 1.0}, 0, DAY, 7), DAY),
                f"{name}: time of day": (Part({name: 1.0}, decimals, 0, DAY), 1.0),
            }
        else:
            continue
        schema = _split(_with_days_covered(schema, j, everything[:, j]), j, parts, train)
    return schema


def _start_of(values: Tensor, j: int, candidates: list[int]) -> int | None:
    """The closest column that column j nearly always follows, or keeps near."""
    spreads = {}
    for k in candidates:
        spans = (values[:, j] - values[:, k])[values[:, [j, k]].isfinite().all(1)]
        if len(spans) >= 4 * FEWEST_POOLED:
            near = spans.std() < values[:, j][values[:, j].isfinite()].std() / 4
            if near or (spans >= 0).double().mean() > 0.98:
                spreads[k] = float(spans.std())
    return min(spreads, key=lambda k: spreads[k], default=None)


def _is_monthly(cells: Tensor) -> bool:
    distinct = cells[cells.isfinite()].unique()
    return bool(distinct.diff().min() >= 28 * DAY)


def _with_days_covered(schema: Schema, j: int, cells: Tensor) -> Schema:
    """Bound a date by the first and last day, or whole week if too few rows share that day."""
    if schema.temporal(j) == "time":
        return schema
    cells, bounds = cells[cells.isfinite()], []
    for end, rounded in ((float(cells.min()), 0), (float(cells.max()), 1)):
        unit = DAY if (cells // DAY == end // DAY).sum() >= FEWEST_POOLED else WEEK
        bounds.append((end // unit + rounded) * unit - rounded * 1e-3)
    columns = [*schema.columns]
    columns[j] = replace(columns[j], low=bounds[0], high=bounds[1])
    return replace(schema, columns=columns)


def _with_remainders(schema: Schema, train: Tensor) -> Schema:
    """A total that is other columns plus one of a few fees is modelled by that remainder."""
    numbers = [
        j
        for j, column in enumerate(schema.columns)
        if column.kind != "derived" and column.step and not column.categories
    ]
    rows = train[:MOST_COMPARED_ROWS, numbers]
    rows = rows[rows.isfinite().all(1)]
    if not 2 <= len(numbers) <= min(MOST_COMPARED_COLUMNS, len(rows) / 20):
        return schema
    spreads = rows.std(0).clamp(min=1e-300)
    precision = torch.linalg.pinv(rows.T.corrcoef().nan_to_num(), hermitian=True)
    slopes = (-precision / precision.diagonal()[:, None] * spreads[:, None] / spreads).round()
    used = {name for column in schema.variables for name in column.formula}
    for a in spreads.argsort(descending=True).tolist():
        column, others = schema.columns[numbers[a]], slopes[a].nan_to_num()
        others[a] = 0
        terms = {schema.names[numbers[b]]: -1.0 for b in others.nonzero()[:, 0].tolist()}
        plain = all(schema.columns[schema.names.index(name)].kind != "derived" for name in terms)
        if (
            not terms
            or not plain
            or column.name in used
            or not ((others == 0) | (others == 1)).all()
        ):
            continue
        places = [schema.columns[schema.names.index(name)].decimals for name in terms]
        if column.decimals is None or any(
            each is None or each > column.decimals for each in places
        ):
            continue
        remainder = (rows[:, a] - rows @ others).round(decimals=column.decimals)
        if _common_share(remainder) >= REMAINDER_SHARE > 2 * _common_share(rows[:, a]):
            part = Part({column.name: 1.0} | terms, column.decimals)
            schema = _split(schema, numbers[a], {f"{column.name}: remainder": (part, 1.0)}, train)
            used |= terms.keys()
    return schema


def _common_share(cells: Tensor) -> float:
    counts = cells.unique(return_counts=True)[1].sort(descending=True).values
    return float(counts[:COMMON_REMAINDERS].sum() / len(cells))
