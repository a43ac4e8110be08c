"""Tables as problems: real columns behind a transform, and binary ones as they are."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ebm.data.splits import Splits
from ebm.distributions.bernoulli import BitMixture
from ebm.distributions.fitting import fit_bit_mixture, fit_transformed_mixture
from ebm.distributions.mixture import Mixture
from ebm.distributions.proposal import HeavyTailed
from ebm.errors import EBMError
from ebm.inference.gaps import fill_once
from ebm.inference.latent import Latent
from ebm.losses import NoiseLadder, NonNegativeScoreMatching
from ebm.losses.objective import Objective
from ebm.models.binary import BinaryDensity
from ebm.models.density import Density
from ebm.nets.network_energy import NetworkEnergy, Wall
from ebm.samplers import MALA, WithPairs
from ebm.tensors import generator_for, in_chunks, uniform_like
from ebm.training.feeds import Feed, Pooled, Resident
from ebm.training.processes import ProcessGroup
from ebm.training.recipe import Recipe, noise_floor, table_ladder
from ebm.training.validation import DRAWS, FINAL_DRAWS, LikelihoodValidator
from ebm.transforms.robust import pooled_quantile
from ebm.transforms.support import Support
from ebm.transforms.transform import Transform

HEAVY_TAIL = 10  # the 99th percentile over the median; an exponential has 6.6
CANDIDATES = ("whiten", "warp", "fine")
CHUNK_ROWS, MOST_GUIDE_ROWS = 2**16, 20_000


class _Table:
    splits: Splits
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

    def feed(self, like: Tensor, seed: int, processes: ProcessGroup) -> Feed:
        pools = self.splits.pools
        if pools is None:
            return Resident(self._shaped(self.rows).to(like), self.splits.train.weights)

        def load(number: int) -> Tensor:
            generator = generator_for(seed, f"pool {number} of rank {processes.rank}")
            return in_chunks(
                lambda values: self.network_rows(self._coordinates(values, generator)),
                pools.values(number, seed, processes.rank, processes.size),
                CHUNK_ROWS,
            ).to(like)

        return Pooled(load, pools.size)

    def ladder(self, noise: NoiseLadder) -> NoiseLadder:
        return noise

    def calibrate(self, model: Any) -> None:
        splits = self.splits
        if len(splits.test):
            model.calibrate(torch.cat([splits.val.values, splits.train.values]), splits.test.values)


@dataclass
class RealProblem(_Table):
    splits: Splits
    preprocessing: tuple[Transform, Mixture]  # the mixture roughly fits the transformed rows
    context: Tensor | None = None  # the one row that a conditional network is read at

    @staticmethod
    def preprocess(
        splits: Splits, loss: Objective, kind: str, seed: int
    ) -> tuple[Transform, Mixture]:
        """Kind "auto" is the transform behind which a mixture fits validation rows best."""
        rows, weights = (splits.train.x, splits.val.x), (splits.train.weights, splits.val.weights)
        if not isinstance(loss, NonNegativeScoreMatching):
            # Any other transform treats columns differently, and would break a network's symmetry.
            usual = ("isotropic",) if splits.schema.shape else CANDIDATES
            return fit_transformed_mixture(
                *rows, usual if kind == "auto" else (kind,), seed, *weights
            )
        if kind not in ("auto", "none"):
            raise EBMError(f"transform={kind} would move the edge that loss=nonnegative relies on.")
        support = _support(splits, loss, scaled=kind == "auto")
        train, val = (support.forward(x)[0] for x in rows)
        transform, mixture = fit_transformed_mixture(train, val, ("whiten",), seed, *weights)
        return replace(transform, support=support), mixture

    @property
    def transform(self) -> Transform:
        return self.preprocessing[0]

    @property
    def mixture(self) -> Mixture:
        return self.preprocessing[1]

    @cached_property
    def wall(self) -> Wall:
        return Wall.around(self.rows, isotropic=bool(self.splits.schema.shape))

    @property
    def recipe(self) -> Recipe:
        return Recipe.for_table(*self.rows.shape)

    def network_rows(self, x: Tensor) -> Tensor:
        support = self.transform.support
        return (support.compressed(x) if support else self.transform.forward(x)[0]).float()

    def _coordinates(self, values: Tensor, generator: torch.Generator) -> Tensor:
        schema, transform = self.splits.schema, self.transform
        x = schema.encode(values, uniform_like(values[:, schema.modelled], generator) - 0.5)
        if (gappy := x.isnan().any(1)).any():
            mixture = self.mixture.mapped(transform.inverse_matrix, torch.zeros(()))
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
        rescale, shape = self.transform.kind != "none", self.splits.schema.shape
        return NetworkEnergy(
            net, sigma, rescale, self.wall, self.transform.chart, shape, self.context
        )

    def validator(self, sigmas: list[float], seed: int, draws: int = DRAWS) -> LikelihoodValidator:
        proposal = HeavyTailed(self.mixture)
        return LikelihoodValidator(
            self.splits, self.transform, self.level, proposal, MALA(), sigmas, draws, seed
        )

    def model(self, net: nn.Module, sigma: float, ladder: NoiseLadder | None) -> Density:
        top = ladder.sigma_max if ladder else None
        latent = Latent(self.transform, self.level(net, sigma), self.mixture, top)
        return Density(self.splits.schema, latent, len(self.rows))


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
    preprocessing: BitMixture

    @staticmethod
    def preprocess(splits: Splits, loss: Objective, kind: str, seed: int) -> BitMixture:
        return fit_bit_mixture(splits.train.x, splits.val.x, seed)

    @property
    def recipe(self) -> Recipe:
        return Recipe.for_bits(*self.rows.shape)

    def network_rows(self, x: Tensor) -> Tensor:
        return x.float()

    def _coordinates(self, values: Tensor, generator: torch.Generator) -> Tensor:
        return self.preprocessing.filled(self.splits.schema.encode(values), generator)

    def fitted_loss(self, loss: Objective, batch_size: int) -> Objective:
        loss.prepare(self.preprocessing, batch_size)
        return loss

    def level(self, net: nn.Module, sigma: float) -> NetworkEnergy:
        d = self.preprocessing.dim
        wall = Wall(torch.zeros(d), torch.ones(d), math.sqrt(d) + 1)
        return NetworkEnergy(net, 0.0, False, wall, shape=self.splits.schema.shape)

    def validator(self, sigmas: list[float], seed: int) -> LikelihoodValidator:
        same = Transform.fit(self.splits.train.x, "none")
        parts = self.level, self.preprocessing, WithPairs(), sigmas, FINAL_DRAWS, seed
        return LikelihoodValidator(
            self.splits, same, *parts, moves=3
        )  # a move changes only a bit or two

    def model(self, net: nn.Module, sigma: float, ladder: NoiseLadder | None) -> BinaryDensity:
        return BinaryDensity(
            self.splits.schema, self.level(net, 0), self.preprocessing, len(self.rows)
        )
