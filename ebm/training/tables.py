"""Tables as problems: real columns behind a transform, and binary ones as they are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from ebm.data.splits import Rows, Splits, filled_values, log_rest
from ebm.distributions.bernoulli import BitMixture
from ebm.distributions.binned import BinnedModel
from ebm.distributions.binned_training import Examples, fit_discrete_term
from ebm.distributions.fitting import fit_bit_mixture, fit_transformed_mixture
from ebm.distributions.mixture import Mixture
from ebm.distributions.proposal import HeavyTailed
from ebm.errors import EBMError
from ebm.inference.completion import Preprocessing
from ebm.inference.gaps import fill_once
from ebm.inference.latent import BitLatent, Latent, over_columns
from ebm.losses import NoiseLadder, NonNegativeScoreMatching
from ebm.losses.objective import Objective
from ebm.models.density import Density
from ebm.nets.network_energy import NetworkEnergy, Wall
from ebm.parallel import second_thread
from ebm.samplers import MALA, WithPairs
from ebm.tensors import generator_for, in_chunks, uniform_like
from ebm.training.blending import blended
from ebm.training.feeds import Feed, Pooled, Resident
from ebm.training.problem import Validation
from ebm.training.processes import ProcessGroup
from ebm.training.recipe import Recipe, noise_floor, table_ladder
from ebm.training.validation import DRAWS, FINAL_DRAWS, LikelihoodValidator
from ebm.transforms.robust import pooled_quantile
from ebm.transforms.structure import rank_maps
from ebm.transforms.support import Support
from ebm.transforms.transform import Transform

HEAVY_TAIL = 10  # the 99th percentile over the median; an exponential has 6.6
CANDIDATES = ("whiten", "warp", "fine")
CHUNK_ROWS, MOST_GUIDE_ROWS = 2**16, 20_000
MOST_REDRAWS, MOST_REDRAWN_VALUES = 8, 2**23


class _Table:
    splits: Splits
    preprocessing: Preprocessing
    measure = "log_likelihood"

    def network_rows(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _coordinates(self, values: Tensor, generator: torch.Generator) -> Tensor:
        """Dequantised, with a draw from the mixture in each gap."""
        raise NotImplementedError

    @cached_property
    def rows(self) -> Tensor:
        return self.network_rows(self.splits.train.x)

    @property
    def probe(self) -> Tensor:
        return self._shaped(self.rows[:8])

    def _shaped(self, rows: Tensor) -> Tensor:
        return rows.view(-1, *self.splits.schema.shape or rows.shape[1:])

    def _redrawn(self, seed: int) -> list[Tensor]:
        """The rows again, with other draws in their cells and gaps, so that none is memorised."""
        schema, values = self.splits.schema, self.splits.train.values
        spread = not schema.is_binary and any(c.step or c.atoms for c in schema.axes)
        if schema.is_format_1 or not (spread or values[:, schema.modelled].isnan().any()):
            return []
        generator = generator_for(seed, "redrawing")
        count = min(MOST_REDRAWS, MOST_REDRAWN_VALUES // self.rows.numel()) - 1
        return [self.network_rows(self._coordinates(values, generator)) for _ in range(count)]

    def log_rest(self, rows: Rows) -> Tensor:
        return log_rest(self.splits.schema, self.preprocessing.discrete, rows)

    def feed(self, like: Tensor, seed: int, processes: ProcessGroup) -> Feed:
        pools = self.splits.pools
        if pools is None:
            rows = torch.cat([self.rows, *self._redrawn(seed)])
            weights = self.splits.train.weights.repeat(len(rows) // len(self.rows))
            return Resident(self._shaped(rows).to(like), weights)

        def load(number: int) -> Tensor:
            generator = generator_for(seed, f"pool {number} of rank {processes.rank}")
            return in_chunks(
                lambda values: self.network_rows(self._coordinates(values, generator)),
                self.splits.schema.expanded(
                    pools.values(number, seed, processes.rank, processes.size)
                ),
                CHUNK_ROWS,
            ).to(like)

        return Pooled(load, pools.size)

    def ladder(self, noise: NoiseLadder) -> NoiseLadder:
        return noise

    def calibrate(self, model: Any) -> None:
        splits = self.splits
        if len(splits.test):
            ordinary = torch.cat([splits.val.values, splits.train.values])
            model.calibrate(ordinary, splits.test.values, splits.examples)


@dataclass
class RealProblem(_Table):
    splits: Splits
    preprocessing: Preprocessing
    context: Tensor | None = None  # the one row that a conditional network is read at
    blends: bool = False  # whether the trained network will be blended with mixtures

    @staticmethod
    def preprocess(splits: Splits, loss: Objective, kind: str, seed: int) -> Preprocessing:
        """Kind "auto" is the transform behind which a mixture fits validation rows best."""
        rows, weights = (splits.train.x, splits.val.x), (splits.train.weights, splits.val.weights)
        if not isinstance(loss, NonNegativeScoreMatching):
            # Any other transform treats columns differently, and would break a network's symmetry.
            usual = ("isotropic",) if splits.schema.shape else CANDIDATES
            ranks = rank_maps(splits.schema, splits.train.values, splits.train.weights)
            kinds = usual if kind == "auto" else (kind,)
            survey = partial(fit_transformed_mixture, *rows, kinds, seed, *weights, ranks)
            if not splits.schema.discrete:  # there is little or nothing for a second core
                return Preprocessing(*survey(), _discrete_term(splits, seed))
            with second_thread() as aside:
                discrete = aside(partial(_discrete_term, splits, seed))
                return Preprocessing(*survey(), discrete())
        if kind not in ("auto", "none"):
            raise EBMError(f"transform={kind} would move the edge that loss=nonnegative relies on.")
        support = _support(splits, loss, scaled=kind == "auto")
        train, val = (support.forward(x)[0] for x in rows)
        transform, mixture = fit_transformed_mixture(train, val, ("whiten",), seed, *weights)
        return Preprocessing(
            replace(transform, support=support), mixture, _discrete_term(splits, seed)
        )

    @property
    def transform(self) -> Transform:
        return self.preprocessing.transform

    @property
    def mixture(self) -> Mixture:
        return cast(Mixture, self.preprocessing.mixture)

    @property
    def shape(self) -> Sequence[int]:
        return self.splits.schema.shape

    @cached_property
    def wall(self) -> Wall:
        return Wall.around(self.rows, isotropic=bool(self.shape))

    @property
    def recipe(self) -> Recipe:
        schema = self.splits.schema
        # A run of format 1 must resume with the optimiser whose state it holds.
        blends = self.blends and not schema.is_format_1
        recipe = Recipe.for_table(len(self.rows), self.rows.shape[1], blends)
        # The ranks alone already make a lone axis the Gaussian that a new network is.
        settled = self.transform.dim == len(self.transform.ranks) == 1 and schema.discrete
        return replace(recipe, steps=min(recipe.steps, 300)) if settled else recipe

    def network_rows(self, x: Tensor) -> Tensor:
        support = self.transform.support
        return (support.compressed(x) if support else self.transform.forward(x)[0]).float()

    def _coordinates(self, values: Tensor, generator: torch.Generator) -> Tensor:
        schema, transform = self.splits.schema, self.transform
        x = schema.encode(values, uniform_like(values[:, schema.modelled], generator) - 0.5)
        if (gappy := x.isnan().any(1)).any():
            mixture = over_columns(self.mixture, transform)
            w = fill_once(mixture, transform.columnwise(x[gappy])[0], generator)
            x[gappy] = transform.columnwise_inverse(w)
        return x

    def fitted_loss(self, loss: Objective, batch_size: int) -> Objective:
        if support := self.transform.support:
            loss.low, loss.high = (
                (support.low / support.scale).float(),
                (support.high / support.scale).float(),
            )
        loss.prepare(self.mixture, batch_size)
        return loss

    def ladder(self, noise: NoiseLadder) -> NoiseLadder:
        return noise.filled(**table_ladder(noise_floor(self.mixture)))

    def level(self, net: nn.Module, sigma: float) -> NetworkEnergy:
        rescale, chart = self.transform.kind != "none", self.transform.chart
        return NetworkEnergy(net, sigma, rescale, self.wall, chart, self.shape, self.context)

    def validator(self, sigmas: list[float], seed: int, draws: int = DRAWS) -> LikelihoodValidator:
        proposal = HeavyTailed(self.mixture)
        return LikelihoodValidator(
            self.splits.val,
            self.log_rest,
            self.transform,
            self.level,
            proposal,
            MALA(),
            sigmas,
            draws,
            seed,
        )

    def model(self, net: nn.Module, sigma: float, ladder: NoiseLadder | None) -> Density:
        top = ladder.sigma_max if ladder else None
        latent = Latent(self.transform, self.level(net, sigma), self.mixture, top)
        return Density(
            self.splits.schema, latent, len(self.rows), discrete=self.preprocessing.discrete
        )

    def final_model(
        self,
        nets: Sequence[tuple[nn.Module, Validation]],
        sigmas: list[float],
        ladder: NoiseLadder | None,
        seed: int,
    ) -> Density:
        """The first of `nets` at its best σ or, if it `blends`, any of them blended."""
        net, kept = nets[0]
        if len(sigmas) == 1:
            return self.model(net, kept.sigma, ladder)
        if not self.blends:
            closely = self.validator(sigmas, seed, FINAL_DRAWS)
            return self.model(net, closely(net, kept.sigma).sigma, ladder)
        model, validator = self.model(net, kept.sigma, ladder), self.validator(sigmas, seed)
        levels = [self.level(each, validation.sigma) for each, validation in nets]
        merit = kept.merit - validator.rows.mean(validator.log_det)
        splits = replace(self.splits, val=validator.rows)
        model.latent = blended(cast(Latent, model.latent), levels, sigmas, splits, merit, seed)
        return model


def _discrete_term(splits: Splits, seed: int) -> BinnedModel | None:
    train, val = (filled_values(splits.schema, rows) for rows in (splits.train, splits.val))
    filled = Examples.of(splits.schema, train, splits.train.weights, val)
    return fit_discrete_term(splits.examples, filled, seed)


def _support(splits: Splits, loss: NonNegativeScoreMatching, scaled: bool) -> Support:
    """The loss's edges, moved out to the far side of a rounded or heaped value's cell."""
    schema, x = splits.schema, splits.train.x
    if not {loss.low.numel(), loss.high.numel()} <= {1, x.shape[1]}:
        raise EBMError(f"loss.low and loss.high need one number, or {x.shape[1]}: one a column.")
    low, high = (edge.flatten().double().expand(x.shape[1]) for edge in (loss.low, loss.high))
    cells = torch.cat([rows.values for rows in (splits.train, splits.val, splits.test)])
    edges = []
    for column, seen, a, b in zip(schema.axes, cells[:, schema.modelled].T, low, high, strict=True):
        if column.categories:  # its values are codes
            a, b = a * 0, b * 0 + (len(column.categories) - 1) if b.isfinite() else b
        elif len(outside := seen[(seen < a) | (seen > b)]):
            raise EBMError(
                f"loss=nonnegative does not suit column {column.name!r}, which holds "
                f"{outside[0]:g}, outside loss.low={a:g} to loss.high={b:g}; use loss=ssm."
            )
        edges.append(torch.stack([column.encode(a, -0.5), column.encode(b, 0.5)]))
    low, high = torch.stack(edges, 1)
    as_given = Support(low, high, torch.ones_like(low), torch.full_like(low, math.inf))
    if not scaled:
        return as_given
    ordered = (x[:MOST_GUIDE_ROWS] - low).sort(0).values
    middle, far = pooled_quantile(ordered, 0.5), pooled_quantile(ordered, 0.99)
    heavy = (far > HEAVY_TAIL * middle) & high.isinf()
    bent = replace(as_given, knee=torch.where(heavy, middle / 2, math.inf))
    return replace(bent, scale=(bent.compressed(x) - low).square().mean(0).sqrt())


@dataclass
class BinaryProblem(_Table):
    splits: Splits
    preprocessing: Preprocessing

    @staticmethod
    def preprocess(splits: Splits, loss: Objective, kind: str, seed: int) -> Preprocessing:
        mixture = fit_bit_mixture(splits.train.x, splits.val.x, seed)
        same = Transform.fit(splits.train.x, "none")
        return Preprocessing(same, mixture, _discrete_term(splits, seed))

    @property
    def mixture(self) -> BitMixture:
        return cast(BitMixture, self.preprocessing.mixture)

    @property
    def recipe(self) -> Recipe:
        return Recipe.for_bits(*self.rows.shape)

    def network_rows(self, x: Tensor) -> Tensor:
        return x.float()

    def _coordinates(self, values: Tensor, generator: torch.Generator) -> Tensor:
        return self.mixture.filled(self.splits.schema.encode(values), generator)

    def fitted_loss(self, loss: Objective, batch_size: int) -> Objective:
        loss.prepare(self.mixture, batch_size)
        return loss

    def level(self, net: nn.Module, sigma: float) -> NetworkEnergy:
        d = self.mixture.dim
        wall = Wall(torch.zeros(d), torch.ones(d), math.sqrt(d) + 1)
        return NetworkEnergy(net, 0.0, False, wall, shape=self.splits.schema.shape)

    def validator(self, sigmas: list[float], seed: int) -> LikelihoodValidator:
        return LikelihoodValidator(
            self.splits.val,
            self.log_rest,
            self.preprocessing.transform,
            self.level,
            self.mixture,
            WithPairs(),
            sigmas,
            FINAL_DRAWS,
            seed,
            moves=3,  # a move changes only a bit or two
        )

    def model(self, net: nn.Module, sigma: float, ladder: NoiseLadder | None) -> Density:
        latent, discrete = BitLatent(self.level(net, 0), self.mixture), self.preprocessing.discrete
        return Density(self.splits.schema, latent, len(self.rows), discrete=discrete)
