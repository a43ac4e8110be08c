"""A table's splits, with the targets set apart from the columns that are given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from ebm.data.describing import describe_columns
from ebm.data.splits import Rows, Splits
from ebm.errors import EBMError
from ebm.transforms.columns import Column
from ebm.transforms.robust import FEWEST_POOLED
from ebm.transforms.schema import Schema

MOST_TARGETS, MOST_CATEGORIES = 32, 256
SMALLEST_HEAP, LARGE_HEAP = 0.02, 0.15  # shares of the rows


class Pairs(NamedTuple):
    """The values of rows whose every target is known."""

    given: Tensor
    targets: Tensor
    weights: Tensor

    def first(self, count: int) -> "Pairs":
        return Pairs(*(part[:count] for part in self))

    def mean(self, per_row: Tensor) -> float:
        return float(per_row.double() @ self.weights / self.weights.sum())


@dataclass(frozen=True)
class TargetSplits:
    table: Splits
    given: Schema
    targets: Schema

    @property
    def kind(self) -> str:
        return "classification" if self.targets.columns[0].categories else "regression"

    def pairs(self, values: Tensor, weights: Tensor) -> Pairs:
        """From values of the whole table. A target of a new category counts as unknown."""
        given, targets = (
            _cells(self.table.schema, values, s.names) for s in (self.given, self.targets)
        )
        if (column := self.targets.columns[0]).categories:
            targets = targets if column.is_text else self.targets.values(targets)
            targets = targets.masked_fill(targets < 0, torch.nan)
        known = ~targets.isnan().any(1)
        return Pairs(given[known], targets[known], weights[known])

    def _of(self, rows: Rows) -> Pairs:
        return self.pairs(rows.values, rows.weights)

    @cached_property
    def train(self) -> Pairs:
        return self._of(self.table.train)

    @cached_property
    def val(self) -> Pairs:
        return self._of(self.table.val)

    @cached_property
    def test(self) -> Pairs:
        return self._of(self.table.test)

    def fingerprint(self) -> str:
        return self.table.fingerprint()

    def summary(self) -> str:
        described = ", ".join(f"{c.name} ({c.describe()})" for c in self.targets.columns)
        lines = [self.table.summary(), f"Predicting {described} from the other columns."]
        rows = sum(map(len, (self.table.train, self.table.val, self.table.test)))
        if unused := rows - sum(len(each.weights) for each in (self.train, self.val, self.test)):
            lines.append(f"{unused} rows are not used: a target is empty, or of a new category.")
        return "\n".join(lines)


def _cells(schema: Schema, values: Tensor, names: Sequence[str]) -> Tensor:
    """Those columns, with a category of numbers as the numbers themselves."""
    places = [schema.names.index(name) for name in names]
    return torch.stack([schema.columns[j].numbers(values[:, j]) for j in places], 1)


def with_targets(table: Splits, names: Sequence[str], kinds: Mapping[str, str]) -> TargetSplits:
    """`kinds` overrides, by name, how a target is modelled."""
    schema = table.schema
    if len(set(names)) < len(names) or not 0 < len(names) <= MOST_TARGETS:
        raise EBMError(f"Name 1 to {MOST_TARGETS} different targets, not {list(names)}.")
    for name in names:
        if name not in schema.names:
            raise EBMError(f"The target {name!r} is left out of the table: {table.left_out[name]}.")
    given = [
        column if column.is_text else Column(column.name, "continuous")
        for column in schema.columns
        if column.name not in names
    ]
    if not given:
        raise EBMError("No column is left to predict from; leave out data.target.")

    def part(columns: list[Column]) -> Schema:
        types = {column.name: schema.types.get(column.name, {}) for column in columns}
        return Schema(columns, schema.named, types=types)

    targets = [_described(table, name, kinds.get(name), len(names) > 1) for name in names]
    splits = TargetSplits(table, part(given), part(targets))
    if len(splits.train.weights) < FEWEST_POOLED or not len(splits.val.weights):
        raise EBMError(
            f"Only {len(splits.train.weights)} training and {len(splits.val.weights)} validation "
            f"sample(s) have every target; at least {FEWEST_POOLED} and 1 are needed."
        )
    return splits


def _described(table: Splits, name: str, kind: str | None, among_others: bool) -> Column:
    """The target on its own, even if the table takes it for a function of other columns."""
    column = table.schema.columns[table.schema.names.index(name)]
    cells = _cells(table.schema, table.train.values, [name])
    if len(cells[~cells.isnan()].unique()) < 2:
        raise EBMError(f"The target {name!r} is constant, so there is nothing to predict.")
    if column.is_text and among_others:
        raise EBMError(f"The target {name!r} is a category, and so must be the only target.")
    if len(column.categories) > MOST_CATEGORIES:
        raise EBMError(
            f"The target {name!r} has {len(column.categories)} categories; the limit is "
            f"{MOST_CATEGORIES}."
        )
    if column.is_text:
        return column
    if among_others or table.schema.temporal(table.schema.names.index(name)):
        kind = kind or "rounded"  # never a menu of values
    frame = pd.DataFrame({name: cells[:, 0].numpy()})
    schema, _ = describe_columns(frame, {name: kind} if kind else {}, table.schema.types)
    return _with_large_heaps(schema.columns[0], cells)


def _with_large_heaps(column: Column, cells: Tensor) -> Column:
    """Each heap opens a wide gap in the axis, which only a large one, or one at an end, repays."""
    shares = {atom: float((cells == atom).double().mean()) for atom in column.atoms}
    atoms = [
        a for a in column.atoms if shares[a] >= SMALLEST_HEAP or a in (column.low, column.high)
    ]
    if max(shares.values(), default=0) >= LARGE_HEAP:  # empty margins catch what blurs out of it
        column = replace(column, atom_width=2 * column.atom_width, atom_fill=0.5)
    return replace(column, atoms=atoms)
