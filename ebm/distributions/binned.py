"""Variables of a table, cut into bins and modelled by a discrete network."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ebm.distributions.discrete import Cells, DiscreteNetwork, picked
from ebm.tensors import in_chunks
from ebm.transforms.bins import Bins
from ebm.transforms.columns import Column
from ebm.transforms.schema import Schema

CHUNK_ROWS = 2048


@dataclass(frozen=True)
class Binning:
    """A variable's classes are its bins, and then one for each column that it may repeat."""

    order: list[int]  # of the schema's variables
    bins: list[Bins]

    def cells(self, schema: Schema, values: Tensor) -> Cells:
        unseen = schema.unseen(values)
        parts = [
            self.cell(schema, place, values[:, j].masked_fill(unseen[:, j], math.nan), values)
            for place, j in enumerate(self.order)
        ]
        nothing = Cells(*[unseen[:, :0].long()] * 2)
        return Cells(*(torch.cat(each, 1) for each in zip(nothing, *parts, strict=True)))

    def cell(self, schema: Schema, place: int, cells: Tensor, values: Tensor) -> Cells:
        column, bins = schema.variables[self.order[place]], self.bins[place]
        classes = located = bins.locate(column.encode(cells, 0.0))
        for number, source in reversed(list(enumerate(column.ties))):
            tied = (cells == values[:, source]) & ~bins.single[located]
            classes = classes.masked_fill(tied, len(bins) + number)
        return Cells(located[:, None], classes[:, None])


@dataclass(frozen=True)
class BinnedModel:
    """p(variables from `network.first` on | those before): a class, then a point within its bin.

    After them the network has a flag for each of the `gappy` columns: whether its cell is empty.
    """

    binning: Binning
    network: DiscreteNetwork
    gappy: list[int]

    @cached_property
    def targets(self) -> list[int]:
        return self.binning.order[self.network.first :]

    def _log_within(self, column: Column, place: int, cells: Tensor, chosen: Cells) -> Tensor:
        """From a class's probability to the value's density, in the column's own units."""
        bins, located = self.binning.bins[place], chosen.bins[:, 0]
        inside = bins.within(column.encode(cells, 0.0), located)[1] + column.log_stretch(cells)
        tied = chosen.classes[:, 0] >= len(bins)
        return inside.masked_fill(tied, -math.log(column.step or 1.0)).masked_fill(located < 0, 0)

    def completed(
        self, schema: Schema, values: Tensor, uniform: Tensor, noise: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Draw each empty cell given those before it; also log p of the others, given theirs.

        `uniform` is (rows, 2 · targets). A cell whose variable has a positive `noise` is drawn
        too, from its posterior, and adds the likelihood of what was seen.
        """
        values = values.masked_fill(schema.unseen(values), math.nan)

        def chunk(rows: Tensor) -> Tensor:
            filled, log_weights = values[rows], values.new_zeros(len(rows))
            self._walk(schema, filled, log_weights, uniform[rows], noise)
            return torch.cat([filled, log_weights[:, None]], 1)

        found = in_chunks(chunk, torch.arange(len(values)), CHUNK_ROWS)
        return found[:, :-1], found[:, -1]

    def _walk(
        self,
        schema: Schema,
        values: Tensor,
        log_weights: Tensor,
        uniform: Tensor,
        noise: Tensor | None,
    ) -> None:
        binning, first = self.binning, self.network.first

        def choose(place: int, log_probs: Tensor) -> Cells:
            j, bins = binning.order[place], binning.bins[place]
            column, cells = schema.variables[j], values[:, j].clone()
            picks, points = uniform[:, 2 * (place - first) :][:, :2].T
            noisy = noise is not None and bool(noise[j] > 0)
            if noise is not None and noisy:
                likelihoods, near = _noisy_bins(column, bins, cells, float(noise[j]), points)
                log_probs = log_probs[:, : len(bins)] + likelihoods
                log_weights.add_(log_probs.logsumexp(1))
                clean = near.gather(1, picked(log_probs, picks)[:, None])[:, 0]
                values[:, j] = clean
            if len(empty := values[:, j].isnan().nonzero()[:, 0]):
                classes = picked(log_probs[empty], picks[empty])
                drawn = column.decode(bins.point(classes.clamp(max=len(bins) - 1), points[empty]))
                for number, source in enumerate(column.ties):
                    copied = values[empty, source].clamp(column.low, column.high)
                    drawn = torch.where(classes == len(bins) + number, copied, drawn)
                values[empty, j] = drawn
            chosen = binning.cell(schema, place, values[:, j], values)
            if not noisy:
                seen = log_probs.gather(1, chosen.classes)[:, 0]
                seen = seen + self._log_within(column, place, values[:, j], chosen)
                log_weights.add_(seen.masked_fill(cells.isnan(), 0))
            return chosen

        given = Binning(binning.order[:first], binning.bins[:first])
        self.network.walk(given.cells(schema, values), choose, len(binning.order))

    def central(self, schema: Schema, values: Tensor) -> tuple[Tensor, Tensor]:
        """`completed` with medians, in float64 so that rounding cannot tie a row to its batch."""
        middle = values.new_full((1, 2 * len(self.targets)), 0.5).expand(len(values), -1)
        return replace(self, network=self.network.precise).completed(schema, values, middle)

    def log_prob(self, schema: Schema, values: Tensor) -> Tensor:
        """Exact for a row in which no observed cell comes after an empty one."""
        return self.central(schema, values)[1]

    def listed_values(self, schema: Schema, j: int) -> Tensor:
        """The values of a numeric variable, if nearly all rows hold one with a bin of its own."""
        bins = self.binning.bins[self.binning.order.index(j)]
        singles = bins.single.nonzero()[:, 0]
        singles = singles if bins.masses[singles].sum() > 0.95 else singles[:0]
        return schema.variables[j].decode(bins.point(singles, torch.tensor(0.5)))

    def drawn(self, schema: Schema, values: Tensor, generator: torch.Generator) -> Tensor:
        uniform = torch.rand(len(values), 2 * len(self.targets), generator=generator).double()
        return self.completed(schema, values, uniform.clamp(1e-7, 1 - 1e-7))[0]

    def gaps(self, schema: Schema, values: Tensor, generator: torch.Generator) -> Tensor:
        """Which cells of complete rows would be empty in the data."""
        count = len(self.binning.order)

        def chunk(rows: Tensor) -> Tensor:
            cells, empty = (
                self.binning.cells(schema, rows),
                torch.zeros_like(rows, dtype=torch.bool),
            )

            def choose(place: int, log_probs: Tensor) -> Cells:
                if place < count:
                    return Cells(*(each[:, place, None] for each in cells))
                flags = picked(log_probs, torch.rand(len(rows), generator=generator))
                empty[:, self.gappy[place - count]] = flags.bool()
                return Cells(flags[:, None], flags[:, None])

            self.network.walk(cells, choose, count + len(self.gappy))
            return empty

        return in_chunks(chunk, values, CHUNK_ROWS)


def _noisy_bins(
    column: Column, bins: Bins, seen: Tensor, sigma: float, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    """Each bin's log likelihood of noisy cells, as if it were Gaussian, and a value in it."""
    ends = torch.cat([seen.new_tensor([-math.inf]), bins.edges, seen.new_tensor([math.inf])])
    low = column.decode(bins.point(torch.arange(len(bins)), seen.new_tensor(0.01)))
    high = column.decode(bins.point(torch.arange(len(bins)), seen.new_tensor(0.99)))
    low, high = low.minimum(high), low.maximum(high)
    variance = sigma**2 + (high - low) ** 2 / 12
    likelihoods = -((seen[:, None] - (low + high) / 2) ** 2 / variance + variance.log()) / 2
    guess = (seen + sigma * torch.special.ndtri(uniform))[:, None]
    low, high = (
        low.masked_fill(ends[:-1].isinf(), column.low),
        high.masked_fill(ends[1:].isinf(), column.high),
    )
    return likelihoods.nan_to_num(0.0), column.snap(guess).clamp(low, high)
