"""A small network that gives each discrete variable a distribution, given the others.

Each variable is one of a few classes. The embeddings of what is known are summed, and two shared
layers turn that sum into one variable's logits, as in NADE (Larochelle and Murray 2011).
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ebm.products import dense

RAMPS, MOST_SUMMED_BY_PRODUCT = 24, 100
FORBIDDEN = 16.0  # nats against a class that a lookup rules out


@dataclass(frozen=True)
class Classes:
    """What the network knows of one variable before training."""

    log_masses: Tensor
    ranks: Tensor  # from 0 to 1 for classes that are ordered, so that neighbours share; else NaN
    own: Tensor  # whether a class also has weights of its own
    # If another variable fixes this one: which, and the class for each of its own (−1: unknown).
    parent: int = -1
    lookup: Tensor | None = None
    # Or, if that one only rules some classes out: the nats against each, for each of its own.
    penalties: Tensor | None = None


class Cells(NamedTuple):
    """Rows as integers (rows, variables), with −1 for an empty cell."""

    bins: Tensor
    classes: Tensor  # the same, but for a cell that repeats another column's

    def take(self, index: Tensor | slice) -> "Cells":
        return Cells(self.bins[index], self.classes[index])


class Dropout(NamedTuple):
    """Masks for one step of training."""

    units: Tensor  # (rows, width)
    inputs: Tensor  # (variables, rows, 1), so that a leave-one-out network copes with gaps


def picked(logits: Tensor, uniform: Tensor) -> Tensor:
    """The class at each quantile."""
    cumulative = logits.softmax(-1).cumsum(-1)
    points = uniform[..., None].to(cumulative) * cumulative[..., -1:] * (1 - 1e-6)
    return torch.searchsorted(cumulative, points)[..., 0].clamp(max=logits.shape[-1] - 1)


class _Tables(NamedTuple):
    inputs: Tensor  # a row for every class of every variable, and last one of zeros
    outputs: Tensor
    biases: Tensor


@dataclass(frozen=True)
class DiscreteNetwork:
    """p(cⱼ | c₀ … cⱼ₋₁) for each j from `first` on or, with `leave_one_out`, p(cⱼ | all others)."""

    variables: list[Classes]
    first: int
    leave_one_out: bool
    weights: dict[str, Tensor]

    @classmethod
    def untrained(
        cls,
        variables: list[Classes],
        first: int,
        leave_one_out: bool,
        width: int,
        generator: torch.Generator,
    ) -> "DiscreteNetwork":
        """It starts as independent variables, each with its own masses."""
        ordered = sum(bool(each.ranks.isfinite().any()) for each in variables)
        rows = ordered * RAMPS + sum(int(each.own.sum()) for each in variables)
        weights = {
            "inputs": torch.randn(rows, width, generator=generator) * 0.7 / len(variables) ** 0.5,
            "outputs": torch.zeros(rows, width),
            "biases": torch.zeros(sum(len(each.own) for each in variables)),
            "shifts": torch.randn(2, len(variables) - first, 1, width, generator=generator) / 2,
            "hidden": torch.randn(width, width, generator=generator) / width**0.5,
        }
        return cls(variables, first, leave_one_out, weights)

    @cached_property
    def _starts(self) -> Tensor:
        return torch.tensor([0, *(len(each.own) for each in self.variables)]).cumsum(0)

    @cached_property
    def _basis(self) -> tuple[int, Tensor, Tensor]:
        """The rows of ramps; and for each class, which two and which own row it mixes, and how."""
        ranks, own = (torch.cat([getattr(v, n) for v in self.variables]) for n in ("ranks", "own"))
        ordered = torch.tensor([bool(each.ranks.isfinite().any()) for each in self.variables])
        ramps = int(ordered.sum()) * RAMPS
        base = ((ordered.cumsum(0) - 1) * RAMPS).repeat_interleave(self._starts.diff())
        place = (ranks * (RAMPS - 1.001)).nan_to_num()
        lower, known = base + place.long(), ranks.isfinite()
        rows = torch.stack([lower, lower + 1, ramps + own.cumsum(0) - 1], 1)
        mix = torch.stack([(1 - place.frac()) * known, place.frac() * known, own], 1).float()
        return (
            ramps,
            functional.pad(rows * (mix > 0), (0, 0, 0, 1)),
            functional.pad(mix, (0, 0, 0, 1)),
        )

    @cached_property
    def _prior(self) -> Tensor:
        return torch.cat([each.log_masses for each in self.variables]).float()

    def tables(self) -> _Tables:
        ramps, rows, mix = self._basis

        def spread(weight: Tensor) -> Tensor:
            rises = weight[:ramps].view(-1, RAMPS, weight.shape[1]).cumsum(1) / math.sqrt(RAMPS / 2)
            weight = torch.cat(
                [(rises - rises.mean(1, keepdim=True)).flatten(0, 1), weight[ramps:]]
            )
            return functional.embedding_bag(
                rows, weight, mode="sum", per_sample_weights=mix.to(weight)
            )

        biases = functional.pad(self.weights["biases"] + self._prior, (0, 1), value=-1e4)
        return _Tables(spread(self.weights["inputs"]), spread(self.weights["outputs"]) / 4, biases)

    @cached_property
    def precise(self) -> "DiscreteNetwork":
        return replace(self, weights={name: each.double() for name, each in self.weights.items()})

    @cached_property
    def _trained(self) -> _Tables:
        return self.tables()

    @cached_property
    def _groups(self) -> list[tuple[Tensor, Tensor]]:
        """Variables of about one size, which share a product, and their padded rows of classes."""
        sizes = self._starts.diff()[self.first :]
        levels, groups = (1.5 * sizes.log2()).ceil(), []
        for level in levels.unique():
            members = (levels == level).nonzero()[:, 0]
            classes = torch.arange(int(sizes[members].max()))
            rows = self._starts[self.first + members, None] + classes
            groups.append((members, rows.masked_fill(classes >= sizes[members, None], -1)))
        return groups

    def _embedded(self, tables: _Tables, cells: Cells, starts: Tensor) -> Tensor:
        """(variables, rows, width)."""
        nothing = len(tables.inputs) - 1
        bins = (cells.bins + starts).masked_fill(cells.bins < 0, nothing).T
        embedded = functional.embedding(bins, tables.inputs)
        if len(tied := (cells.classes != cells.bins).nonzero()):
            rows, columns = tied.T
            extra = functional.embedding(
                cells.classes[rows, columns] + starts[columns], tables.inputs
            )
            embedded.index_put_((columns, rows), extra, accumulate=True)
        return embedded

    def _hidden(self, known: Tensor, shifts: Tensor, kept: Tensor | None = None) -> Tensor:
        hidden = functional.silu(known + shifts[0])
        hidden = hidden if kept is None else hidden * kept
        return hidden + functional.silu(dense(hidden, self.weights["hidden"]) + shifts[1])

    def _ruled_out(self, j: int, bins: Tensor, size: int) -> Tensor | None:
        variable = self.variables[j]
        if variable.penalties is not None:
            parents = bins[:, variable.parent]
            penalties = variable.penalties[parents] * (parents >= 0)[:, None]
            return functional.pad(penalties, (0, size - penalties.shape[1]))
        if variable.lookup is None:
            return None
        fixed = functional.pad(variable.lookup, (0, 1), value=-1)[bins[:, variable.parent], None]
        return FORBIDDEN * ((fixed >= 0) & (fixed != torch.arange(size)))

    def _logits(
        self, cells: Cells, tables: _Tables, dropout: Dropout | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each group's variables, and their logits (variables, rows, classes)."""
        embedded, count = self._embedded(tables, cells, self._starts[:-1]), len(self.variables)
        if dropout and self.leave_one_out:
            embedded = embedded * dropout.inputs
        if self.leave_one_out:
            known = embedded.sum(0) - embedded[self._order]
        elif count <= MOST_SUMMED_BY_PRODUCT:
            sees = torch.ones(count, count).tril(-1)[self.first + self._order]
            known = sees.to(embedded) @ embedded.flatten(1)
        else:
            known = (embedded.cumsum(0) - embedded)[self.first + self._order]
        shifts, kept = self.weights["shifts"][:, self._order], dropout and dropout.units
        hidden = self._hidden(known.view(-1, *embedded.shape[1:]), shifts, kept)
        parts = hidden.split([len(members) for members, _ in self._groups])
        for (members, rows), part in zip(self._groups, parts, strict=True):
            outputs = functional.embedding(rows % len(tables.outputs), tables.outputs)
            logits = torch.baddbmm(tables.biases[rows][:, None], part, outputs.mT)
            penalties = [
                self._ruled_out(j, cells.bins, rows.shape[1])
                for j in (self.first + members).tolist()
            ]
            if any(each is not None for each in penalties):
                none = torch.zeros(logits.shape[1:])
                logits = logits - torch.stack([none if p is None else p for p in penalties])
            yield self.first + members, logits

    @cached_property
    def _order(self) -> Tensor:
        return torch.cat([members for members, _ in self._groups])

    def log_probs(self, cells: Cells, dropout: Dropout | None = None) -> Tensor:
        """Of each modelled cell, (rows, variables − first); zero for an empty one."""
        costs = [
            functional.cross_entropy(
                logits.flatten(0, 1),
                cells.classes[:, members].T.flatten(),
                ignore_index=-1,
                reduction="none",
            ).view(len(members), -1)
            for members, logits in self._logits(
                cells, self.tables() if dropout else self._trained, dropout
            )
        ]
        return -torch.cat(costs)[self._order.argsort()].T

    def draws(self, cells: Cells, sizes: Tensor, generator: torch.Generator) -> Tensor:
        """For every cell, one of its variable's first `sizes` classes, given the cells it sees."""
        drawn = cells.bins.clone()
        for members, logits in self._logits(cells, self._trained):
            beyond = torch.arange(logits.shape[2]) >= sizes[members, None, None]
            uniform = torch.rand(logits.shape[:2], generator=generator)
            drawn[:, members] = picked(logits.masked_fill(beyond, -math.inf), uniform).T
        return drawn

    def walk(self, cells: Cells, choose: Callable[[int, Tensor], Cells], last: int) -> None:
        """Go through the variables before `last`, starting from the `first` cells of each row.

        `choose(j, log probabilities)` says which cell, drawn or observed, each row takes.
        """
        tables, starts = self._trained, self._starts
        bins = functional.pad(cells.bins[:, : self.first], (0, last - self.first))
        given = Cells(*(each[:, : self.first] for each in cells))
        known = self._embedded(tables, given, starts[: self.first]).sum(0)
        for j in range(self.first, last):
            hidden = self._hidden(known, self.weights["shifts"][:, j - self.first])
            rows = slice(starts[j], starts[j + 1])
            logits = torch.addmm(tables.biases[rows], hidden, tables.outputs[rows].T)
            if (penalty := self._ruled_out(j, bins, logits.shape[1])) is not None:
                logits -= penalty
            chosen = choose(j, logits.log_softmax(1))
            bins[:, j] = chosen.bins[:, 0]
            known += self._embedded(tables, chosen, starts[j : j + 1])[0]
