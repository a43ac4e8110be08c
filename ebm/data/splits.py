"""Training, validation and test rows, prepared alike for every model."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ebm.distributions.binned import BinnedModel
from ebm.distributions.binned_training import Examples
from ebm.distributions.mixture import Mixture
from ebm.errors import EBMError
from ebm.transforms.schema import Schema

if TYPE_CHECKING:
    from ebm.data.streaming import Pools

MOST_HELD_OUT = 20_000
MOST_LISTED_ALIKE = 30


@dataclass(frozen=True)
class Rows:
    values: Tensor  # of the schema's variables, gaps and all
    x: Tensor  # coordinates: dequantised, with gaps filled
    weights: Tensor

    @classmethod
    def exact(cls, x: Tensor) -> "Rows":
        """Continuous rows, which are their own coordinates."""
        return cls(x, x, x.new_ones(len(x)))

    def __len__(self) -> int:
        return len(self.x)

    def mean(self, per_row: Tensor) -> float:
        return float(per_row.double() @ self.weights / self.weights.sum())

    def take(self, index: Tensor | slice) -> "Rows":
        return Rows(self.values[index], self.x[index], self.weights[index])


@dataclass(frozen=True)
class Splits:
    schema: Schema
    train: Rows
    val: Rows
    test: Rows
    truth: Mixture | None = None
    left_out: dict[str, str] = field(default_factory=dict)  # column → why
    notes: list[str] = field(default_factory=list)
    held_out: Any = None  # the source's labels for the validation and test rows
    pools: "Pools | None" = None  # set if these rows are a subsample of a large file

    @property
    def kind(self) -> str:
        return "binary" if self.schema.is_binary else "real"

    @cached_property
    def examples(self) -> Examples:
        return Examples.of(self.schema, self.train.values, self.train.weights, self.val.values)

    def fingerprint(self) -> str:
        """Changes if the data do."""
        digest = hashlib.sha256(self.pools.digest if self.pools else b"")
        for rows in (self.train, self.val, self.test):
            digest.update(rows.values.nan_to_num(nan=torch.inf).numpy().tobytes())
        return digest.hexdigest()

    def summary(self) -> str:
        schema, gaps = self.schema, self.train.values.isnan().double().mean(0).tolist()
        described = {
            name: schema.describe(j) + (f", {gaps[j]:.1%} empty" if gaps[j] else "")
            for j, name in enumerate(schema.names)
        }
        described |= {name: f"left out: {why}" for name, why in self.left_out.items()}
        width = max(map(len, described))
        counts = (
            f"{len(self.train)} training, {len(self.val)} validation, {len(self.test)} test rows"
        )
        lines = [f"  {name:<{width}}  {text}" for name, text in described.items()]
        if len(set(described.values())) <= 2 and len(lines) > MOST_LISTED_ALIKE:
            lines = [f"  {n} columns: {text}" for text, n in Counter(described.values()).items()]
        return "\n".join([counts, *lines, *self.notes])


def filled_values(schema: Schema, rows: Rows) -> Tensor:
    """With the draws of `rows.x` in the gaps on axes."""
    return torch.where(rows.values.isnan(), schema.decode(rows.x), rows.values)


def log_rest(schema: Schema, discrete: BinnedModel | None, rows: Rows) -> Tensor:
    """What turns a log-density over coordinates into that of whole rows, in the data's units."""
    values = filled_values(schema, rows)
    rest = discrete.log_prob(schema, values) if discrete and schema.discrete else 0.0
    return schema.log_stretch(values if discrete else rows.values) + rest


def merge_groups(first: Tensor, second: Tensor) -> Tensor:
    """Labels under which rows that share either label stay together."""
    labels = first
    while True:
        previous = labels
        for groups in (second, first):
            least = torch.full_like(labels, len(labels)).scatter_reduce(0, groups, labels, "amin")
            labels = least[groups]
        if torch.equal(labels, previous):
            return labels


def deal(groups: Tensor, sizes: list[int], generator: torch.Generator) -> list[Tensor]:
    """Row indices for training and then for each held-out size, in whole groups, shuffled."""
    _, groups, counts = groups.unique(return_inverse=True, return_counts=True)
    order = torch.randperm(len(counts), generator=generator)
    # A group too large for any held-out split goes last, and so to training.
    order = order[(counts[order] > max(sizes)).byte().argsort(stable=True)]
    part, cursor = torch.zeros_like(counts), 0
    for number, size in enumerate(sizes, start=1):
        if size:
            taken = max(1, int((counts[order[cursor:]].cumsum(0) <= size).sum()))
            part[order[cursor : cursor + taken]] = number
            cursor += taken
    if cursor >= len(counts):
        raise EBMError(
            f"The rows fall into only {len(counts)} groups or distinct rows: too few to split."
        )
    rows = torch.randperm(len(groups), generator=generator)
    return [rows[part[groups[rows]] == number] for number in range(len(sizes) + 1)]


def held_out_rows(rows: int, share: float) -> int:
    """A small table gives up a larger share, since a handful of rows can judge nothing."""
    return int(min(MOST_HELD_OUT, max(share * rows, min(0.2 * rows, 40), 1)))


def calibration_rows(rows: int, share: float) -> int:
    """One short of a multiple of 20, so that a conformal flag at 5% is exact."""
    size = held_out_rows(rows, share)
    return (size + 10) // 20 * 20 - 1 if rows >= 50 else size
