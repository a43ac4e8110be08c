"""Find the columns that are linear functions of others, and so have no joint density with them."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ebm.transforms.columns import Column
from ebm.transforms.robust import significant

MOST_SEARCHED_ROWS, SPARE_ROWS = 5000, 8
MOST_ROUNDED_TERMS = 12
COARSEST = 0.03  # of a column's spread: with more rounding than this, anything would fit
ARITHMETIC = 1e-13  # the relative error that sums of float64 values pick up


def mark_derived(columns: list[Column], values: Tensor) -> list[Column]:
    """`columns`, with a formula for each one that every row able to test it bears out."""
    numbers = torch.stack([c.numbers(cells) for c, cells in zip(columns, values.T, strict=True)], 1)
    usable = [j for j, c in enumerate(columns) if c.kind != "derived" and not c.is_text]
    columns = list(columns)
    for related in relations(columns, numbers, usable):
        sources = {name for column in columns for name in column.formula}
        if any(columns[j].kind == "derived" for j in related):
            related = _expanded(columns, related)
        rows = numbers[:, related]
        rows = rows[rows.isfinite().all(1)]
        if len(rows.unique(dim=0)) < len(related) + 2:
            continue
        terms = [columns[j] for j in related]
        for target in _by_suitability(terms, rows):
            if terms[target].name in sources:
                continue
            if derived := _derived(terms, rows, target):
                columns[related[target]] = derived
                break
    return columns


def _expanded(columns: list[Column], related: list[int]) -> list[int]:
    """With each derived column replaced by its sources, so that no formula waits on another."""
    position = {column.name: j for j, column in enumerate(columns)}
    names = {name for j in related for name in columns[j].formula or [columns[j].name]}
    return sorted(position[name] for name in names)


def relations(columns: list[Column], numbers: Tensor, usable: list[int]) -> Iterator[list[int]]:
    """Sets of columns that are linearly dependent to about their rounding, on complete rows."""
    by_gaps = sorted(usable, key=lambda j: int(numbers[:, j].isnan().sum()))
    complete = numbers[:, by_gaps].isfinite().cummin(1).values.sum(0)
    enough = complete >= torch.arange(len(by_gaps)) + min(SPARE_ROWS, len(numbers) // 2)
    usable = sorted(by_gaps[: int(enough.sum())])
    if len(usable) < 2:
        return
    rows = numbers[:, usable]
    rows = rows[rows.isfinite().all(1)]
    rows = rows[:: math.ceil(len(rows) / MOST_SEARCHED_ROWS)]
    spreads = (rows - rows.mean(0)).norm(dim=0)
    z = (rows - rows.mean(0)) / spreads.clamp(min=1e-300)
    units = z.new_tensor([_rounding(columns[j]) for j in usable]) * math.sqrt(len(z)) / spreads
    units = torch.where(units < COARSEST, units, 0.0)
    basis, inverse = torch.zeros_like(z.T), z.new_zeros(len(usable), len(usable))
    kept: list[int] = []
    for i in spreads.nonzero()[:, 0].tolist():
        size, residual = len(kept), z[:, i]
        for _ in range(2):  # Gram-Schmidt needs a second pass to stay orthogonal
            residual = residual - (basis[:size] @ residual) @ basis[:size]
        slopes, left = inverse[:size, :size] @ (basis[:size] @ z[:, i]), residual.norm()
        if left < 1e-5 + units[i] + slopes.abs() @ units[kept]:
            errors = inverse[:size, :size].norm(dim=1) * left / math.sqrt(len(z))
            involved = (slopes.abs() > 6 * errors + 1e-9).nonzero()[:, 0].tolist()
            if involved and (left < 1e-5 or len(involved) < MOST_ROUNDED_TERMS):
                yield [usable[kept[k]] for k in involved] + [usable[i]]
        if left > 1e-9:
            basis[size] = residual / left
            inverse[:size, size], inverse[size, size] = -slopes / left, 1 / left
            kept.append(i)


def _rounding(column: Column) -> float:
    return 0.0 if column.decimals is None else 10.0**-column.decimals / 2


def _relative_rounding(cells: Tensor) -> float:
    """Of values that were stored as float32, or printed to so many significant digits."""
    if torch.equal(cells, cells.float().double()):
        return 2.0**-22
    some = cells[:200].tolist()
    digits = next((n for n in range(5, 15) if all(significant(v, n) == v for v in some)), None)
    return 0.0 if digits is None else 10.0 ** (1 - digits)


def _fitted(sources: Tensor, target: Tensor) -> Tensor:
    centred = sources - sources.mean(0)
    scales = centred.norm(dim=0).clamp(min=1e-300)
    found = torch.linalg.lstsq(centred / scales, (target - target.mean())[:, None], driver="gelsd")
    slopes: Tensor = found.solution[:, 0] / scales
    return slopes


def _by_suitability(terms: list[Column], rows: Tensor) -> list[int]:
    """Best is a sum of the others with no heap of its own: computing it cannot leave its range."""
    signs = torch.cat([_fitted(rows[:, :-1], rows[:, -1]), rows.new_tensor([-1.0])]).sign()

    def suitability(j: int) -> tuple[bool, bool, float, int]:
        is_sum = int((signs == signs[j]).sum()) == 1
        return is_sum, not terms[j].atoms, -_rounding(terms[j]), j

    candidates = [j for j, column in enumerate(terms) if not column.categories]
    return sorted(candidates, key=suitability, reverse=True)[:MOST_ROUNDED_TERMS]


def _derived(terms: list[Column], rows: Tensor, target: int) -> Column | None:
    others = [j for j in range(len(terms)) if j != target]
    sources, cells, column = rows[:, others], rows[:, target], terms[target]
    # Whole numbers are counts, not rounded measurements, unless they are the result.
    absolute = rows.new_tensor([_rounding(c) if c.decimals else 0.0 for c in terms])
    absolute[target] = _rounding(column)
    relative = rows.new_tensor(
        [
            ARITHMETIC + (_relative_rounding(each) if c.decimals is None else 0.0)
            for c, each in zip(terms, rows.T, strict=True)
        ]
    )
    fitted = _fitted(sources, cells)
    for digits in (*range(1, 9), 17):  # people's formulas have round coefficients
        slopes = fitted.new_tensor([significant(slope, digits) for slope in fitted.tolist()])
        weights = rows.new_ones(len(terms))
        weights[others] = slopes.abs()
        rounding, noise = float(weights @ absolute), rows.abs() @ (weights * relative)
        if rounding > COARSEST * cells.std() or len(terms) > MOST_ROUNDED_TERMS:
            rounding = 0.0
        residuals = cells - sources @ slopes
        middle = float(residuals.median())
        for origin in (0.0, *(significant(middle, n) for n in (2, 4, 8, 17))):
            misfit = (residuals - origin).abs() - noise - noise.mean()
            if (misfit <= rounding).all() and (residuals - origin).mean().abs() <= (
                rounding / 2 + 2 * noise.mean()
            ):
                return replace(
                    column,
                    kind="derived",
                    step=0.0,
                    atoms=[],
                    origin=origin,
                    formula={
                        terms[j].name: s for j, s in zip(others, slopes.tolist(), strict=True)
                    },
                    tolerance=1.001 * rounding + significant(10 * float(noise.max()), 1),
                )
    return None
