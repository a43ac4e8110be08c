"""Targets given other columns as problems: numbers, or one category."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ebm.data.targets import Pairs, TargetSplits
from ebm.losses.conditional import contrastive_terms
from ebm.losses.noise import NoiseLadder
from ebm.losses.objective import Objective, dot
from ebm.models.conditional import ConditionalCategory, ConditionalDensity
from ebm.models.features import Features
from ebm.models.targets import OneHot, Targets
from ebm.nets.conditional import Logits, MixtureEnergy
from ebm.nets.network_energy import Wall
from ebm.nets.row_energies import RowEnergies, wall_around_standardised
from ebm.normalizer.rowwise import by_importance, by_quadrature
from ebm.tensors import generator_for, in_chunks
from ebm.training.feeds import Feed, Paired, Pooled, Resident
from ebm.training.problem import Validation, Validator
from ebm.training.processes import ProcessGroup
from ebm.training.recipe import Recipe
from ebm.training.run import RunModule
from ebm.training.validation import climb

# With no knee, a row's loss is of one size however narrow its density. The contrastive term does
# the level term's work.
LADDER = {"sigma_min": 0.005, "sigma_max": 1.0, "knee": 0.0, "level_weight": 0.0, "focus": 0.0}
MOST_VALIDATION_ROWS, CHUNK_ROWS = 2000, 256
GUIDED_DRAWS, UNGUIDED_POINTS = 16, 256  # a row, for the log Z of a validation
FEW_ROWS, MANY_ROWS = 3000, 20_000
MOST_CALIBRATION_ROWS, CALIBRATION_DRAWS, CALIBRATED_LEVELS = 1000, 256, (0.85, 0.9, 0.95)
WIDENINGS = tuple(1.08**power for power in range(19))


def _recipe(rows: int) -> Recipe:
    """Few rows are best served by many small members, and many rows by a few wide ones."""
    if rows < FEW_ROWS:
        return Recipe({"width": 64, "depth": 3, "members": 8}, 48, min(4000, 300 + 5 * rows), 0.1)
    if rows < MANY_ROWS:
        return Recipe({"width": 96, "depth": 4, "members": 4}, 96, 4000, 0.1)
    return Recipe({"width": 160, "depth": 4, "members": 2}, 256, 5000, 0.1)


def _components(rows: int, dim: int) -> int:
    """With the broad one, a multiple of four."""
    usual = 4 if rows < FEW_ROWS else 8 if rows < MANY_ROWS else 16
    return min(usual * dim, 16) - 1


@dataclass
class _TargetProblem:
    splits: TargetSplits
    preprocessing: tuple[Features, Any]  # and `Targets` or `OneHot`
    measure = "log_likelihood"

    def _rows(self, targets: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """As the network sees them, and what that adds to a log-density."""
        described: Targets | OneHot = self.preprocessing[1]
        return described.encode(targets, generator)

    @property
    def probe(self) -> Tensor:
        return self._rows(self.splits.train.targets[:8], generator_for(0))[0].float()

    @property
    def probe_context(self) -> Tensor:
        return self.preprocessing[0](self.splits.train.given[:8])

    @property
    def context_size(self) -> int:
        return self.preprocessing[0].size

    @property
    def recipe(self) -> Recipe:
        return _recipe(len(self.splits.train.weights))

    def sizes(self, model: Any) -> dict[str, int]:
        if model is MixtureEnergy:
            components = _components(*self.splits.train.targets.shape)
            return self.recipe.mlp | {"components": components}
        return self.recipe.mlp if model is Logits else {}

    def fitted_loss(self, loss: Objective, batch_size: int) -> Objective:
        return loss

    def ladder(self, noise: NoiseLadder) -> NoiseLadder:
        return noise.filled(**LADDER)

    def feed(self, like: Tensor, seed: int, processes: ProcessGroup) -> Feed:
        def joined(pairs: Pairs, purpose: str) -> Tensor:
            rows = self._rows(pairs.targets, generator_for(seed, purpose))[0]
            return torch.cat([rows.float(), self.preprocessing[0](pairs.given)], 1).to(like)

        train, pools, dim = self.splits.train, self.splits.table.pools, self.probe.shape[1]
        if pools is None:
            return Paired(Resident(joined(train, "training"), train.weights), dim)

        def load(number: int) -> Tensor:
            values = pools.values(number, seed, processes.rank, processes.size)
            pairs = self.splits.pairs(values, values.new_ones(len(values)))
            return joined(pairs, f"pool {number} of rank {processes.rank}")

        return Paired(Pooled(load, pools.size), dim)

    def _log_probs(self, energies: RowEnergies, y: Tensor, seed: int) -> Tensor:
        raise NotImplementedError

    def validator(self, sigmas: list[float], seed: int) -> Validator:
        """Likelihood at the best σ, found by climbing from the one that served last time."""
        val = self.splits.val.first(MOST_VALIDATION_ROWS)
        y, log_det = self._rows(val.targets, generator_for(seed, "validation"))
        joined, dim = torch.cat([y.float(), self.preprocessing[0](val.given)], 1), y.shape[1]

        @torch.no_grad()
        def likelihood(net: nn.Module, sigma: float) -> Validation:
            def chunk(rows: Tensor) -> Tensor:
                energies = RowEnergies(net, rows[:, dim:], dim, sigma)
                return self._log_probs(energies, rows[:, :dim], seed)

            rows = joined.to(next(net.parameters()))
            found = in_chunks(chunk, rows, CHUNK_ROWS).cpu()
            mean = mean if math.isfinite(mean := val.mean(found + log_det)) else -math.inf
            return Validation(mean, mean, sigma)

        return lambda net, near: climb(functools.partial(likelihood, net), sigmas, near)

    def calibrate(self, model: Any) -> None:
        """There are no outlier scores to set up."""


class RegressionProblem(_TargetProblem):
    @staticmethod
    def preprocess(
        splits: TargetSplits, loss: Objective, kind: str, seed: int
    ) -> tuple[Features, Targets]:
        train = splits.train
        targets = Targets.fit(splits.targets, train.targets, kind)
        return Features.fit(splits.given, train.given), targets

    @property
    def wall(self) -> Wall:
        return wall_around_standardised(self.probe.shape[1])

    def _log_probs(self, energies: RowEnergies, y: Tensor, seed: int) -> Tensor:
        generator = generator_for(seed, "validation", y.device)
        if isinstance(energies.net, MixtureEnergy):  # whose weights are nearly equal
            found = by_importance(energies, GUIDED_DRAWS, generator)
        elif energies.dim == 1:
            found = by_quadrature(energies, UNGUIDED_POINTS)
        else:
            found = by_importance(energies, UNGUIDED_POINTS, generator)
        return -energies(y[None])[0] - found.log_z

    @torch.no_grad()
    def calibrate(self, model: ConditionalDensity) -> None:
        """Widen the components until intervals cover their share of the validation rows.

        Likelihood rewards a few sharp hits, and so leaves a small table's intervals too narrow.
        Widening stops once it would cost more than a standard error of that likelihood.
        """
        if not isinstance(net := model.net, MixtureEnergy):
            return
        val = self.splits.val.first(MOST_CALIBRATION_ROWS)
        y = self._rows(val.targets, generator_for(0, "calibration"))[0].float()
        context, floor = model.features(val.given), None
        for widening in WIDENINGS:
            earlier = float(net.widening)
            net.widening.fill_(widening)
            energies = RowEnergies(net, context, y.shape[1], model.sigma)
            found = by_importance(energies, CALIBRATION_DRAWS, generator_for(0))
            log_probs = -energies(y[None])[0] - found.log_z
            if floor is None:
                floor = log_probs.mean() - log_probs.std(correction=0) / math.sqrt(len(y))
            if log_probs.mean() < floor:
                net.widening.fill_(earlier)
                return
            levels = torch.tensor(CALIBRATED_LEVELS)
            covered = (found.cdf(y)[..., None] - 0.5).abs() <= levels / 2
            share = float(levels.mean())
            # Half a standard error more, since these rows also chose the step and σ.
            if covered.float().mean() >= share + math.sqrt(share * (1 - share) / len(y)) / 2:
                return

    def model(self, net: nn.Module, sigma: float, ladder: NoiseLadder | None) -> ConditionalDensity:
        return ConditionalDensity(net, *self.preprocessing, sigma)


class ClassificationProblem(_TargetProblem):
    @staticmethod
    def preprocess(
        splits: TargetSplits, loss: Objective, kind: str, seed: int
    ) -> tuple[Features, OneHot]:
        return Features.fit(splits.given, splits.train.given), OneHot(splits.targets)

    def _log_probs(self, energies: RowEnergies, y: Tensor, seed: int) -> Tensor:
        return dot(energies.category_log_probs(), y)

    def model(
        self, net: nn.Module, sigma: float, ladder: NoiseLadder | None
    ) -> ConditionalCategory:
        return ConditionalCategory(net, *self.preprocessing)


class RegressionRun(RunModule):
    """Adds the contrastive terms, at the lowest noise level. The context is encoded only once."""

    def __init__(self, *arguments: Any, contrastive_weight: float) -> None:
        super().__init__(*arguments)
        self.contrastive_weight = contrastive_weight

    def terms(self, rows: Tensor, context: Tensor | None = None) -> dict[str, Tensor]:
        assert context is not None
        lowest = self.ladder.ends[0] if self.ladder else getattr(self.noise, "sigma", 0.0)
        energies = RowEnergies(self.net, context, rows.shape[1], lowest)
        terms = self.noise.terms(self.loss, energies.function, rows, energies.context)
        if self.contrastive_weight:
            for name, term in contrastive_terms(energies, rows).items():
                terms[name] = self.contrastive_weight * term
        return terms
