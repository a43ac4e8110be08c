"""A trained model of a table, as users call it."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ebm.distributions.binned import BinnedModel
from ebm.distributions.binned_training import Examples
from ebm.energy import Energy
from ebm.errors import EBMError, NormalizerError
from ebm.frames import as_frame
from ebm.inference import modes
from ebm.inference.completion import Joint
from ebm.inference.conformal import calibrated
from ebm.inference.denoise import denoise, noise_scales
from ebm.inference.impute import Imputed, impute
from ebm.inference.latent import BitLatent, Latent
from ebm.inference.outliers import OutlierRule, fit_outlier_rule
from ebm.inference.priors import TablePrior
from ebm.inference.sampling import sample_each, sample_many
from ebm.normalizer import LogZ
from ebm.samplers.rejection import Rejection
from ebm.samplers.strategies import Sampler
from ebm.tensors import generator_for, in_chunks, sample_count
from ebm.transforms.conversion import given_values
from ebm.transforms.schema import Schema, find_columns

log = logging.getLogger(__name__)

CHUNK_ROWS, CHUNK_VALUES = 8192, 2**19
MOST_LISTED_VALUES = 12


@dataclass
class Density:
    """p(row) = exp(−E(x)) / Z · p(c | x), for the numbers x on the energy's axes and discrete c.

    Methods take a DataFrame, matched by name, or an array with `columns` in order. Empty cells are
    summed out. p is a density in the data's own units, times a probability for each category.
    """

    schema: Schema
    latent: Latent | BitLatent
    training_rows: int
    normalizer: LogZ | None = None
    outliers: OutlierRule | None = None
    discrete: BinnedModel | None = None

    def __repr__(self) -> str:
        return f"<ebm.Density of {len(self.columns)} columns, from {self.training_rows} rows>"

    @property
    def kind(self) -> str:
        return self.latent.kind

    @property
    def columns(self) -> list[str]:
        return self.schema.names

    @property
    def joint(self) -> Joint:
        return Joint(self.schema, self.latent, self.discrete)

    def _variables(self, x: Any) -> Tensor:
        return self.schema.expanded(self.schema.values(x))

    def _real(self, purpose: str) -> Latent:
        if not isinstance(self.latent, Latent):
            raise EBMError(f"A binary table has no {purpose}.")
        return self.latent

    @property
    def log_z(self) -> LogZ:
        """Estimated at first use for a checkpoint saved in mid-run."""
        return self.normalizer or self.normalize()

    def normalize(self, seed: int = 0) -> LogZ:
        self.normalizer = self.latent.estimate_log_z(seed)
        return self.normalizer

    def novelty(self, values: Tensor) -> Tensor:
        """What training never met gets the chance of one more row, by the rule of succession."""
        return self.schema.unseen(values).sum(1) * math.log(self.training_rows + 2)

    def _energies(self, values: Tensor) -> Tensor:
        joint = self.joint

        def chunk(rows: Tensor) -> Tensor:
            return self.novelty(rows) - joint.log_axes(rows) - joint.log_discrete(rows)

        return in_chunks(chunk, values, min(CHUNK_ROWS, CHUNK_VALUES // values.shape[1]))

    def energy(self, x: Any) -> np.ndarray:
        """−log p(x) up to a constant. It needs no normaliser."""
        return self._energies(self._variables(x)).numpy()

    def log_prob(self, x: Any) -> np.ndarray:
        """log p of each row, in nats."""
        if not self.log_z.converged:
            raise NormalizerError(
                f"log Z has not converged: {self.log_z.failure}. "
                "The unnormalised energy and samples are still available."
            )
        return -self.energy(x) - self.log_z.value

    def probabilities(self, x: Any, column: str) -> Any:
        """p(each value of `column` | the row's other cells): a DataFrame, one column a value."""
        import pandas as pd

        schema, (j,) = self.schema, find_columns([column], self.columns)
        labels = schema.columns[j].categories
        codes = torch.arange(len(labels)).double()
        if not labels and self.discrete and j in schema.discrete:
            codes = self.discrete.listed_values(schema, j)
            labels = [int(v) if v.is_integer() else v for v in codes.tolist()]
        if not labels:
            raise EBMError(
                f"{column!r} is {schema.columns[j].describe()}, so it has no categories."
            )
        values = given_values(schema, x, optional=[j])

        def log_joint(code: float) -> Tensor:
            rows = schema.expanded(values.index_fill(1, torch.tensor(j), code))
            return self.joint.log_discrete(rows) if j in schema.discrete else -self._energies(rows)

        chances = torch.stack([log_joint(code) for code in codes.tolist()], 1).softmax(1)
        return pd.DataFrame(chances.numpy(), getattr(as_frame(x), "axes", [None])[0], labels)

    def as_energy(self) -> Energy:
        """−log p as a differentiable `Energy` over the numbers on the energy's axes.

        Its `columns` names them; all others are summed out. It is normalised if log Z converged.
        """
        latent, axes, log_z = self._real("differentiable energy"), self.schema.axes, self.log_z
        if named := [column.name for column in axes if column.categories]:
            raise EBMError(
                f"The energy's axis {named[0]!r} holds categories, which have no gradient."
            )
        fixed = torch.full((len(axes),), math.nan, dtype=torch.float64)
        prior = TablePrior(self.schema, latent, log_z.value if log_z.converged else 0.0, fixed)
        return Energy(prior, latent.network.shape or [len(axes)], [column.name for column in axes])

    def sample(
        self,
        n: int | None = None,
        seed: int | None = None,
        given: Any = None,
        sampler: Sampler | None = None,
        gaps: bool = False,
    ) -> Any:
        """An array (n, columns), or a DataFrame if a column holds more than numbers.

        Args:
            n: The number of rows; one by default.
            given: Columns to hold fixed. A mapping serves all n rows; a DataFrame gets one sample
                for each of its own, and its empty cells are drawn.
            gaps: Whether to leave cells empty as the data do.
        """
        values = self.sample_values(n, seed, given, sampler, gaps)
        if not hasattr(as_frame(given), "columns"):
            return self.schema.array(values)
        return self.schema.frame(values).set_axis(as_frame(given).index)

    def sample_values(
        self,
        n: int | None,
        seed: int | None = None,
        given: Any = None,
        sampler: Sampler | None = None,
        gaps: bool = False,
    ) -> Tensor:
        generator, fixed = generator_for(seed), self._fixed({} if given is None else given)
        if given is None or isinstance(given, Mapping):
            count = sample_count(1 if n is None else n)
            known = self.normalizer and self.normalizer.converged and self.kind == "real"
            if self.normalizer and known and sampler is None and fixed.isnan().all():
                sampler = Rejection(self.normalizer.value)
            values = sample_many(self.joint, fixed, count, sampler, generator)
        elif n not in (None, len(fixed)) or sampler is not None:
            raise EBMError("A DataFrame of conditions gets one sample a row; give no n or sampler.")
        else:
            values = sample_each(self.joint, fixed, generator)
        if gaps and self.discrete and self.discrete.gappy:
            empty = self.discrete.gaps(self.schema, values, generator)
            values = values.masked_fill(empty & fixed.isnan(), math.nan)
        return values[:, : len(self.columns)]

    def _fixed(self, given: Any) -> Tensor:
        if not isinstance(given, Mapping) and not hasattr(as_frame(given), "columns"):
            raise EBMError("given must map columns to values, as in given.COLUMN=VALUE.")
        values = self.schema.expanded(given_values(self.schema, given))
        unseen, typed = self.schema.unseen(values), isinstance(given, Mapping)
        for j, column in enumerate(self.schema.columns):
            cells, wrong = values[:, j], unseen[:, j]
            if column.formula and not column.is_split and cells.isfinite().any():
                if wrong.any() or (typed and self.schema.with_derived(values)[:, j].isnan().any()):
                    raise EBMError(f"{column.name!r} is {column.describe()}; give those instead.")
            elif typed:  # a frame holds observations, which may well pass a bound of the data's
                wrong = wrong | ~(column.allows(cells) | cells.isnan())
            if wrong.any():
                row = int(wrong.nonzero()[0])
                shown = given if typed else as_frame(given).iloc[row]
                value = [*dict(shown).values()][find_columns([column.name], [*shown.keys()])[0]]
                known = ", ".join(map(str, column.categories[:MOST_LISTED_VALUES]))
                known += ", …" if len(column.categories) > MOST_LISTED_VALUES else ""
                where = "" if typed else f" Empty that cell of row {shown.name} to have it drawn."
                raise EBMError(
                    f"{np.asarray(value).item()!r} is not a value of {column.name!r} "
                    f"({known or column.describe()}).{where}"
                )
        if typed and isinstance(self.latent, Latent):
            for j in self.latent.far_cells(self.schema.encode(values))[0].nonzero()[:, 0]:
                name = self.schema.axes[j].name
                log.warning(
                    "The given %s is far beyond the training rows; samples are a guess.", name
                )
        return values

    @property
    def outlier_rule(self) -> OutlierRule:
        return calibrated(self.outliers)

    def calibrate(
        self, ordinary: Tensor, untouched: Tensor, examples: Examples | None = None
    ) -> None:
        """Set up outlier scores from `ordinary` values, and p-values from `untouched` ones.

        `examples` are the ordinary rows as training split them.
        """
        ordinary, untouched = map(self.schema.expanded, (ordinary, untouched))
        self.outliers = fit_outlier_rule(self.joint, ordinary, untouched, examples)

    def outlier_score(self, x: Any) -> np.ndarray:
        """Higher is stranger."""
        return self.outlier_rule.scores(self.joint, self._variables(x)).numpy()

    def p_value(self, x: Any) -> np.ndarray:
        """For a row like the training data, P(p ≤ α) ≤ α."""
        return self.outlier_rule.p_values(torch.from_numpy(self.outlier_score(x))).numpy()

    def blame(self, x: Any) -> np.ndarray:
        """How much each cell is to blame for its row's outlier score: (rows, columns)."""
        return self.outlier_rule.blame(self.joint, self._variables(x)).numpy()

    def impute_values(self, values: Tensor, coverage: float) -> Imputed:
        if not isinstance(coverage, float) or not 0 < coverage < 1:
            raise EBMError(f"coverage must lie between 0 and 1, not {coverage!r}.")
        return impute(self.joint, self.schema.expanded(values), coverage)

    def impute(self, x: Any, coverage: float = 0.9) -> tuple[Any, Any, Any]:
        """`x` with its gaps filled, and the lower and upper ends of each cell's interval."""
        values = self.schema.values(x)
        found = self.impute_values(values, coverage)
        filled, lower, upper = (self.schema.written_into(x, each, values.isnan()) for each in found)
        return filled, lower, upper

    def denoise_values(self, values: Tensor, sigma: Any) -> tuple[Tensor, Tensor]:
        """The clean values, and which of them differ."""
        self._real("Gaussian noise to remove")
        clean = denoise(self.joint, values, noise_scales(self.schema, sigma))
        return clean, (clean != values) & ~values.isnan()

    def denoise(self, x: Any, sigma: Any) -> Any:
        """The posterior mean of the clean rows, under Gaussian noise in the data's own units."""
        return self.schema.written_into(x, *self.denoise_values(self.schema.values(x), sigma))

    def cluster(self, x: Any, depth: float = 1.0) -> tuple[np.ndarray, Any]:
        """Each row's cluster and each cluster's mode. Valleys under `depth` nats part nothing.

        Clusters lie along the energy's axes. A mode's other cells are imputed from those.
        """
        labels, peaks = modes.cluster(self._real("modes to climb to"), self._filled(x), depth)
        rows = impute(self.joint, self.schema.decode(peaks), 0.5).values
        return labels.numpy(), self.schema.array(rows)

    @torch.no_grad()
    def features(self, x: Any) -> np.ndarray:
        """The last hidden layer of the energy's network for each row."""
        latent = self._real("features")
        hidden = getattr(latent.network.net, "features", None)
        if hidden is None:
            raise EBMError(f"{type(latent.network.net).__name__} has no features(x, sigma) method.")
        y = latent.transform.forward(self._filled(x))[0]
        return in_chunks(lambda rows: hidden(*latent.network.inputs(rows)), y, CHUNK_ROWS).numpy()

    def _filled(self, x: Any) -> Tensor:
        return self._real("axes").filled_centrally(self.schema.encode(self._variables(x)))


BinaryDensity = Density  # a binary table is the case in which the axes are bits
