"""Trained models of p(targets | other columns), as users call them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ebm.errors import EBMError, NormalizerError
from ebm.models.features import Features
from ebm.models.targets import OneHot, Targets
from ebm.nets import MixtureEnergy, built_in
from ebm.nets.row_energies import RowEnergies
from ebm.normalizer.rowwise import CHUNK_POINTS, Weighted, by_importance, by_quadrature
from ebm.tensors import as_rows, generator_for, in_chunks, sample_count
from ebm.transforms.schema import Schema

CELLS, DRAWS, ESCALATION = 256, 1024, (1, 8, 64)
UNGUIDED_EFFORT = 4  # times as many points, for a network with no proposal of its own
EFFECTIVE_DRAWS = 400  # a standard error of at most 0.05 in log Z
EFFECTIVE_DRAWS_A_SAMPLE, MOST_SAMPLES_AT_ONCE = 10, 1000
CHUNK_ROWS = 1024


@dataclass(repr=False)
class _Conditional:
    net: nn.Module
    features: Features
    targets: Any

    @property
    def schema(self) -> Schema:
        """Of the columns that are given."""
        return self.features.schema

    @cached_property
    def _precise_net(self) -> nn.Module:
        """A built-in network in float64, so that rounding cannot tie a row to its batch."""
        known = type(self.net) in built_in().values()
        return copy.deepcopy(self.net).double() if known else self.net

    def _context(self, given: Tensor) -> Tensor:
        return self.features(given).to(next(self._precise_net.parameters()))

    def log_prob_values(self, given: Tensor, values: Tensor) -> Tensor:
        raise NotImplementedError

    def log_prob(self, rows: Any, targets: Any) -> np.ndarray:
        """log p(y | x) in nats, for `targets` (n,) or (n, k): (n,).

        It is NaN where a target is empty, and −∞ for a new category.
        """
        schema, given = self.targets.schema, self.schema.values(rows)
        if hasattr(targets, "to_frame") and len(schema.columns) == 1:
            targets = targets.to_frame(schema.names[0])
        elif not hasattr(targets, "columns") and len(schema.columns) == 1:
            targets = np.reshape(targets, (-1, 1))
        if len(values := schema.values(targets)) != len(given):
            raise EBMError(f"There are {len(given)} rows, but {len(values)} targets.")
        return self.log_prob_values(given, values).numpy()


@dataclass(repr=False)
class ConditionalDensity(_Conditional):
    """p(y | x) = exp(−E(y | x)) / Z(x), for k numeric targets.

    `rows` is a table with the other columns, or an array of them in order. Results are arrays in
    the targets' own units, a date as seconds. One target is normalised by quadrature. Several are
    normalised by importance sampling, and a row that fails its checks raises `NormalizerError`.
    """

    targets: Targets
    sigma: float
    kind = "regression"

    def _each(
        self,
        context: Tensor,
        shape: tuple[int, ...],
        work: Callable[[Weighted, RowEnergies, Tensor], Tensor],
        samples: int = 0,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """`work` on the weighted points of a few rows at a time; more points where needed."""
        dim, pending = self.targets.dim, torch.arange(len(context))
        results = torch.empty(len(context), *shape, dtype=torch.float64)
        wanted = max(EFFECTIVE_DRAWS, EFFECTIVE_DRAWS_A_SAMPLE * samples)
        least = CELLS if dim == 1 else max(DRAWS, 2 * wanted)
        least *= 1 if isinstance(self.net, MixtureEnergy) else UNGUIDED_EFFORT
        for count in (least * factor for factor in ESCALATION):
            failed = [pending[:0]]
            for rows in pending.split(max(1, CHUNK_POINTS // count)) if len(pending) else []:
                with torch.no_grad():
                    energies = RowEnergies(self._precise_net, context[rows], dim, self.sigma)
                    found = self._weighted(energies, count, generator)
                    results[rows] = work(found, energies, rows).double()
                reliable = found.log_z.isfinite() if dim == 1 else found.are_reliable(wanted)
                failed.append(rows[~reliable])
            if not len(pending := torch.cat(failed)):
                return results
        raise NormalizerError(
            f"log Z did not converge for {len(pending)} of {len(context)} rows, even with {count} "
            "points each. Train for longer, use the default network, or model fewer targets."
        )

    @staticmethod
    def _weighted(energies: RowEnergies, count: int, generator: torch.Generator | None) -> Weighted:
        """Without a generator every row gets the same draws, so that its result is its own."""
        if energies.dim == 1:
            return by_quadrature(energies, count)
        return by_importance(energies, count, generator or generator_for(0), shared=not generator)

    def _unscaled(self, found: Weighted) -> Weighted:
        return Weighted(self.targets.unscaled(found.points), found.log_weights.double())

    def summarise(self, rows: Any, levels: Any) -> tuple[np.ndarray, np.ndarray]:
        """`predict` and `quantiles` together, for the cost of one."""
        levels = as_rows(levels).flatten()
        if not ((levels > 0) & (levels < 1)).all():
            raise EBMError(f"Quantile levels must lie between 0 and 1, not {levels.tolist()}.")

        def work(found: Weighted, *_: object) -> Tensor:
            found = self._unscaled(found)
            mean = replace(found, points=self.targets.decode(found.points, valid=False)).mean
            return torch.cat([mean[:, None], self.targets.decode(found.quantiles(levels))], 1)

        context = self._context(self.schema.values(rows))
        both = self._each(context, (1 + len(levels), self.targets.dim), work).numpy()
        return both[:, 0], both[:, 1:]

    def predict(self, rows: Any) -> np.ndarray:
        """The mean of each target: (n, k)."""
        return self.summarise(rows, [])[0]

    def quantiles(self, rows: Any, levels: Any) -> np.ndarray:
        """Of each target on its own, at Q `levels` between 0 and 1: (n, Q, k)."""
        return self.summarise(rows, levels)[1]

    def sample(self, rows: Any, n: int = 1, seed: int | None = None) -> np.ndarray:
        """n draws for each row, rounded as the training targets were: (rows, n, k)."""
        return self.sample_values(self.schema.values(rows), n, seed).numpy()

    def sample_values(self, given: Tensor, n: int, seed: int | None) -> Tensor:
        context, generator = self._context(given), generator_for(seed)

        def block(size: int) -> Tensor:
            def work(found: Weighted, *_: object) -> Tensor:
                return self.targets.decode(self.targets.unscaled(found.sample(size, generator)))

            return self._each(context, (size, self.targets.dim), work, size, generator)

        blocks = torch.empty(sample_count(n)).split(MOST_SAMPLES_AT_ONCE)
        return torch.cat([block(len(each)) for each in blocks], 1)

    def log_prob_values(self, given: Tensor, values: Tensor) -> Tensor:
        context = self._context(given)

        def work(found: Weighted, energies: RowEnergies, picks: Tensor) -> Tensor:
            log_densities = self.targets.log_prob(values[picks], lambda y: -energies(y.to(context)))
            return log_densities - found.log_z

        return self._each(context, (), work)


@dataclass(repr=False)
class ConditionalCategory(_Conditional):
    """p(c | x) = exp(−E(c | x)) / Σ exp(−E), for one target with categories."""

    targets: OneHot
    kind = "classification"

    @property
    def categories(self) -> list[Any]:
        return self.targets.schema.columns[0].categories

    @torch.no_grad()
    def category_log_probs(self, given: Tensor) -> Tensor:
        """From the schema's values: (n, categories)."""
        context, dim = self._context(given), self.targets.dim
        if not len(context):
            return context.new_empty(0, dim)
        return in_chunks(
            lambda part: RowEnergies(self._precise_net, part, dim).category_log_probs(),
            context,
            CHUNK_ROWS,
        )

    def probabilities(self, rows: Any) -> np.ndarray:
        """(n, categories), in the order of `categories`."""
        return self.category_log_probs(self.schema.values(rows)).exp().numpy()

    def predict(self, rows: Any) -> np.ndarray:
        """The likeliest category of each row: (n,)."""
        return np.array(self.categories)[self.probabilities(rows).argmax(1)]

    def sample(self, rows: Any, n: int = 1, seed: int | None = None) -> np.ndarray:
        """n categories for each row: (rows, n)."""
        chances = torch.from_numpy(self.probabilities(rows))
        picks = torch.multinomial(chances, sample_count(n), True, generator=generator_for(seed))
        return np.array(self.categories)[picks.numpy()]

    def log_prob_values(self, given: Tensor, values: Tensor) -> Tensor:
        log_probs, codes = self.category_log_probs(given), values[:, 0]
        found = log_probs[torch.arange(len(codes)), codes.nan_to_num().long()]
        return found.masked_fill(codes < 0, -torch.inf).where(~codes.isnan(), torch.nan)
