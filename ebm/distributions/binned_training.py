"""Fit the discrete networks of a table."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ebm.distributions.binned import BinnedModel, Binning
from ebm.distributions.discrete import Cells, Classes, DiscreteNetwork
from ebm.distributions.discrete_training import fit_network
from ebm.tensors import generator_for, in_chunks
from ebm.transforms.bins import Bins
from ebm.transforms.robust import FEWEST_POOLED
from ebm.transforms.schema import Schema

MOST_ROWS, FILLS, FILLING_ROUNDS = 100_000, 4, 4
FEW_GAPPY_ROWS, EFFORT_FOR_FEW = 0.03, 0.15  # below that share, rough draws in the gaps will do
MOST_PARENTS, FEWEST_CONFIRMATIONS = 30, 30
SMALLEST_UNMET_SHARE = 0.02  # of the rows, were the two variables independent


@dataclass(frozen=True)
class Examples:
    """Values of all the schema's variables."""

    schema: Schema
    train: Tensor
    weights: Tensor
    held_out: Tensor
    _fitted: dict[float, BinnedModel] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def of(cls, schema: Schema, train: Tensor, weights: Tensor, held_out: Tensor) -> "Examples":
        return cls(schema, train[:MOST_ROWS], weights[:MOST_ROWS], held_out[:MOST_ROWS])

    @cached_property
    def binning(self) -> Binning:
        order, variables = self.schema.modelled + self.schema.discrete, self.schema.variables
        return Binning(
            order, [Bins.fit(variables[j], self.train[:, j], self.weights) for j in order]
        )

    @cached_property
    def cells(self) -> tuple[Cells, Cells]:
        train, held_out = (self.binning.cells(self.schema, x) for x in (self.train, self.held_out))
        return train, held_out

    @cached_property
    def variables(self) -> list[Classes]:
        return _classes(self.schema, self.binning, *self.cells)

    def leave_one_out(self, effort: float = 1.0) -> BinnedModel:
        """p(each variable | all the others), which needs no cell to be filled.

        It is kept, since the discrete term, its baseline and the outlier score may all want it.
        """
        if effort not in self._fitted:
            (train, held_out), generator = self.cells, generator_for(0, "leave one out")
            network = fit_network(
                self.variables, 0, True, train, self.weights, held_out, generator, effort
            )
            self._fitted[effort] = BinnedModel(self.binning, network, [])
        return self._fitted[effort]


def fit_discrete_term(examples: Examples, filled: Examples, seed: int) -> BinnedModel | None:
    """p(discrete variables, gaps | axes); None for a table that has neither.

    `filled` has draws in the gaps on axes. They know nothing of any discrete variable, so they
    serve only if there is none.
    """
    schema = examples.schema
    counts = examples.train[:, : len(schema.columns)].isnan().sum(0)
    gappy = (counts >= FEWEST_POOLED).nonzero()[:, 0].tolist()
    if not schema.discrete and not gappy:
        return None
    flags = [rows[:, gappy].isnan().long() for rows in (examples.train, examples.held_out)]
    examples = examples if schema.discrete else filled
    network = _fit_in_order(examples, len(schema.modelled), flags, seed)
    return BinnedModel(examples.binning, network, gappy)


def fit_without_energy(examples: Examples, seed: int) -> BinnedModel:
    """The baseline: every variable binned, and given those before it."""
    flags = [rows[:, :0].long() for rows in (examples.train, examples.held_out)]
    return BinnedModel(examples.binning, _fit_in_order(examples, 0, flags, seed), [])


def _fit_in_order(
    examples: Examples, first: int, flags: list[Tensor], seed: int
) -> DiscreteNetwork:
    binning, generator = examples.binning, generator_for(seed, "discrete")
    parts, variables, weights = [*examples.cells], [*examples.variables], examples.weights
    if (empty := parts[0].bins < 0).sum() >= FEWEST_POOLED:
        are_few = empty.any(1).double().mean() < FEW_GAPPY_ROWS
        filler = examples.leave_one_out(EFFORT_FOR_FEW if are_few else 1.0).network
        repeats = max(1, min(FILLS, MOST_ROWS // len(weights)))
        parts[0] = parts[0].take(rows := torch.arange(len(weights)).repeat(repeats))
        flags[0], weights = flags[0][rows], weights[rows]
        parts = [_filled(filler, binning, cells, generator) for cells in parts]
    for column in flags[0].T:
        masses = column.bincount(minlength=2).add(0.5).log().log_softmax(0)
        variables.append(Classes(masses, torch.full((2,), math.nan), torch.ones(2).bool()))
    train, held_out = (
        Cells(*(torch.cat([each, more], 1) for each in cells))
        for cells, more in zip(parts, flags, strict=True)
    )
    return fit_network(variables, first, False, train, weights, held_out, generator)


def _filled(
    filler: DiscreteNetwork, binning: Binning, cells: Cells, generator: torch.Generator
) -> Cells:
    """Draw the gaps a few at a time, so that each follows those drawn before it."""
    sizes = torch.tensor([len(bins) for bins in binning.bins])

    def chunk(rows: Tensor) -> Tensor:
        part = cells.take(rows)
        # Each gap of a row gets its own turn, as far as the rounds go.
        turns = (part.bins < 0).cumsum(1) + torch.randint(
            FILLING_ROUNDS, (len(rows), 1), generator=generator
        )
        for turn in range(FILLING_ROUNDS):
            due = (part.bins < 0) & (turns % FILLING_ROUNDS == turn)
            drawn = filler.draws(part, sizes, generator)
            part = Cells(*(torch.where(due, drawn, each) for each in part))
        return torch.stack(part, 1)

    gappy, filled = (cells.bins < 0).any(1), torch.stack(cells, 1)
    if gappy.any():
        filled[gappy] = in_chunks(chunk, gappy.nonzero()[:, 0], max(32, 2**13 // len(sizes)))
    return Cells(*filled.unbind(1))


def _classes(schema: Schema, binning: Binning, train: Cells, held_out: Cells) -> list[Classes]:
    known, found = torch.cat([train.bins, held_out.bins]), []
    for place, (j, bins) in enumerate(zip(binning.order, binning.bins, strict=True)):
        column = schema.variables[j]
        # Half by mass and half by position, so that a large heap leaves the rest some room.
        ranks = (bins.masses.cumsum(0) - bins.masses / 2 + torch.linspace(0, 1, len(bins))) / 2
        seen = train.classes[:, place][train.classes[:, place] >= 0]
        ties = (seen.bincount(minlength=len(bins) + len(column.ties))[len(bins) :] + 0.5) / len(
            seen
        )
        ranks = torch.cat([ranks * math.nan if column.categories else ranks, ties * math.nan])
        own = torch.cat([bins.single, ties > 0])
        classes = Classes(torch.cat([bins.masses, ties]).log(), ranks.float(), own)
        if j in schema.discrete and not column.ties:
            rule = _lookup(known, place, binning) or _unmet(train.bins, place, binning)
            classes = replace(classes, **rule)
        found.append(classes)
    return found


def _with_parents(cells: Tensor, place: int, binning: Binning) -> Iterator[tuple[int, Tensor]]:
    """Each earlier variable that has values of its own, and the rows' pairs of it and this one."""
    parents = [k for k in range(place) if binning.bins[k].single.sum() >= 2]
    for parent in parents[-MOST_PARENTS:]:
        pairs = cells[:, [parent, place]]
        yield parent, pairs[(pairs >= 0).all(1)]


def _lookup(cells: Tensor, place: int, binning: Binning) -> dict[str, Any]:
    """An earlier variable that fixes this one on every row, far beyond chance, and how."""
    size = len(binning.bins[place])
    for parent, pairs in _with_parents(cells, place, binning):
        distinct = (pairs[:, 0] * size + pairs[:, 1]).unique()
        keys, agreeing = distinct // size, float(binning.bins[place].masses.square().sum())
        confirmations = (len(pairs) - len(distinct)) * (1 - agreeing)
        if len(keys.unique()) == len(keys) and confirmations >= FEWEST_CONFIRMATIONS:
            lookup = torch.full((len(binning.bins[parent]),), -1).index_put(
                (keys,), distinct % size
            )
            return {
                "parent": parent,
                "lookup": lookup.masked_fill(~binning.bins[parent].single, -1),
            }
    return {}


def _unmet(cells: Tensor, place: int, binning: Binning) -> dict[str, Any]:
    """The earlier variable with most pairs that never occur, though chance would make them often.

    On a small table the network starts to overfit the numbers before it has learnt these.
    """
    own, found, most = binning.bins[place], {}, SMALLEST_UNMET_SHARE
    for parent, pairs in _with_parents(cells, place, binning):
        other = binning.bins[parent]
        counts = (pairs[:, 0] * len(own) + pairs[:, 1]).bincount(minlength=len(other) * len(own))
        counts = counts.view(len(other), len(own)).float()
        expected = counts.sum(1, keepdim=True) * counts.sum(0) / len(pairs)
        unmet = (counts == 0) & (expected >= FEWEST_POOLED) & other.single[:, None] & own.single
        if (share := float(expected[unmet].sum() / len(pairs))) > most:
            found, most = {"parent": parent, "penalties": (4 * expected * unmet).log1p()}, share
    return found
