"""Weighted draws of a row's empty cells, of any kind: what imputing and conditioning share."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ebm.distributions.bernoulli import BitMixture
from ebm.distributions.binned import BinnedModel
from ebm.distributions.mixture import Mixture
from ebm.inference.gaps import Noise, sobol
from ebm.inference.latent import BitLatent, Latent
from ebm.transforms.schema import Schema
from ebm.transforms.transform import Transform

# Draws, and the fewest that they may be worth before a row gets more. Discrete cells only weigh
# the draws, so they can leave very few.
Rounds = Sequence[tuple[int, float]]
ROUNDS: Rounds = ((64, 8.0), (256, 0.0))
DISCRETE_ROUNDS: Rounds = ((128, 8.0), (1024, 4.0), (8192, 0.0))
CHUNK_VALUES, CELL_POINTS = 2**22, 8
NEARNESS = 0.2  # how close a draw must come to an observed total, in its standard deviations
OFF_GRID_PENALTY = 8.0  # nats


class Preprocessing(NamedTuple):
    """What is fitted to a table before its energy."""

    transform: Transform
    mixture: Mixture | BitMixture
    discrete: BinnedModel | None = None


@dataclass(frozen=True)
class Joint:
    """p(axes) from the energy, times p(discrete variables | axes). Values are of all variables."""

    schema: Schema
    latent: Latent | BitLatent
    discrete: BinnedModel | None

    def finished(self, values: Tensor, x: Tensor, generator: torch.Generator) -> Tensor:
        """Complete rows from drawn coordinates, keeping whatever `values` holds."""
        values = torch.where(values.isnan(), self.schema.decode(x), values)
        if self.discrete and self.schema.discrete:
            values = self.discrete.drawn(self.schema, values, generator)
        return self.schema.with_derived(values)

    def draws(self, values: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        """(rows, draws, variables), with log weights that sum to p(discrete cells | axis cells)."""
        schema, count = self.schema, noise.uniform.shape[1]
        values = values.masked_fill(schema.unseen(values), math.nan)
        x, log_weights = self.latent.completions(schema.encode(values), noise)
        filled = values.repeat_interleave(count, 0)
        filled = torch.where(filled.isnan(), schema.decode(x.flatten(0, 1)), filled)
        log_weights = log_weights.log_softmax(1)
        if self.discrete and schema.discrete:
            uniform = noise.discrete.expand(len(values), -1, -1).flatten(0, 1)
            filled, more = self.discrete.completed(schema, filled, uniform)
            log_weights = log_weights + more.view(-1, count)
        return schema.with_derived(filled).unflatten(0, (-1, count)), log_weights

    def noise(self, rows: int, draws: int, generator: torch.Generator | None) -> Noise:
        sizes = draws, len(self.schema.modelled), 2 * len(self.schema.discrete)
        return Noise.shared(*sizes) if generator is None else Noise.fresh(rows, *sizes, generator)

    def completions(
        self, values: Tensor, generator: torch.Generator | None = None
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Row numbers with their `draws`. With no generator, each depends on its row alone."""
        rounds = DISCRETE_ROUNDS if self.schema.discrete else ROUNDS
        if generator:  # random draws are worth less than evenly spread ones
            rounds = [(count, 3 * fewest) for count, fewest in rounds]
        return self.in_rounds(self.draws, values, rounds, generator)

    def in_rounds(
        self,
        draw: Callable[[Tensor, Noise], tuple[Tensor, Tensor]],
        values: Tensor,
        rounds: Rounds,
        generator: torch.Generator | None = None,
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Row numbers, draws and log weights, from the first round whose draws are worth enough."""
        pending = torch.arange(len(values))
        for count, fewest in rounds:
            short = [pending[:0]]
            for rows in pending.split(max(1, CHUNK_VALUES // (count * values.shape[1]))):
                if len(rows):
                    draws, log_weights = draw(values[rows], self.noise(len(rows), count, generator))
                    again = 1 / log_weights.softmax(1).square().sum(1) < fewest
                    short.append(rows[again])
                    if not again.all():
                        yield rows[~again], draws[~again], log_weights[~again]
            pending = torch.cat(short)

    def log_axes(self, values: Tensor) -> Tensor:
        """log p + log Z of the observed cells that lie on axes."""
        schema, latent, cells = self.schema, self.latent.precise, values[:, self.schema.modelled]
        if isinstance(latent, BitLatent):
            return latent.marginal_log_density(schema.encode(values))
        # Categories and atoms are cells of the axis: their probability is an average over the cell.
        pairs = zip(schema.axes, cells.T, strict=True)
        in_cell = torch.stack([c.at_atom(v) | bool(c.categories) for c, v in pairs], 1)
        wide, result = in_cell.any(1), values.new_empty(len(values))
        result[~wide] = latent.marginal_log_density(schema.encode(values[~wide]))
        if wide.any():
            points = sobol(CELL_POINTS, cells.shape[1]) - 0.5
            reach = in_cell[wide] / cells.new_tensor([c.atom_fill for c in schema.axes])
            x = torch.cat([schema.encode(values[wide], point * reach) for point in points])
            at_points = latent.marginal_log_density(x).view(CELL_POINTS, -1)
            result[wide] = at_points.logsumexp(0) - math.log(CELL_POINTS)
            result[wide] += reach.clamp(min=1).log().sum(1)
        return result + schema.log_stretch(values)

    def log_discrete(self, values: Tensor) -> Tensor:
        """log p(observed discrete cells | observed axes)."""
        schema, result = self.schema, values.new_zeros(len(values))
        if not (self.discrete and schema.discrete):
            return result
        empty = (values.isnan() | schema.unseen(values))[:, schema.modelled + schema.discrete]
        # A gap matters only if a discrete cell after it was observed.
        before = empty.cummax(1).values[:, len(schema.modelled) :]
        drawn = (before & ~empty[:, len(schema.modelled) :]).any(1)
        exact = ~drawn & ~before[:, 0]
        if exact.any():
            result[exact] = self.discrete.log_prob(schema, values[exact])
        numbers = drawn.nonzero()[:, 0]
        for rows, _, log_weights in self.completions(values[drawn]):
            result[numbers[rows]] = log_weights.logsumexp(1)
        return result

    def honouring_totals(
        self, draws: Tensor, log_weights: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Condition on each observed computed cell, by regressing its error out of the draws."""
        numeric = torch.tensor([not column.categories for column in self.schema.variables])
        weights = log_weights.softmax(1)[..., None]
        for j, column in enumerate(self.schema.columns):
            if not column.formula or values[:, j].isnan().all():
                continue
            centred = draws - (weights * draws).sum(1, keepdim=True)
            moments = (weights * centred * centred[..., j, None]).sum(1, keepdim=True)
            variance, error = moments[..., j], (draws[..., j] - values[:, None, j]).nan_to_num()
            uncertain = variance > column.tolerance**2
            shift = (moments / variance[..., None] * error[..., None]).nan_to_num()
            if column.is_split:  # its parts are discrete, and a long shift would smear them
                nearness = (error.square() / (NEARNESS**2 * variance)).log1p()
                spreads = (weights * centred.square()).sum(1)
                shift, off_grid = self._one_part_shifted(j, draws, shift, spreads)
                penalty = 2 * nearness + OFF_GRID_PENALTY * off_grid
                log_weights = log_weights - torch.where(uncertain, penalty, 0.0)
            draws = torch.where(uncertain[..., None] & numeric, draws - shift, draws)
        return draws, log_weights

    def _one_part_shifted(
        self, total: int, draws: Tensor, shift: Tensor, spreads: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A shift in which the least certain term takes all of a total's error, and no discrete
        variable else moves; and whether that leaves the term between its valid values."""
        variables = self.schema.variables
        formula = variables[total].formula
        slopes = draws.new_tensor([formula.get(column.name, 0.0) for column in variables])
        still = (slopes != 0).index_fill(
            0, torch.tensor(self.schema.discrete, dtype=torch.long), True
        )
        takers = (spreads * slopes**2).argmax(1)
        error, shift = shift[..., total], shift.masked_fill(still, 0)
        off_grid = torch.zeros_like(error, dtype=torch.bool)
        for j in takers.unique().tolist():
            if slopes[j]:
                rows = takers == j
                shift[rows, :, j] = error[rows] / slopes[j]
                moved = draws[rows, :, j] - shift[rows, :, j]
                off_grid[rows] = (variables[j].snap(moved) - moved).abs() > variables[
                    j
                ].step / 100 + 1e-9
        return shift, off_grid
