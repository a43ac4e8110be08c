"""A trained model of a table: energy, transform and log Z, in the data's own units."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ebm.energy import Energy
from ebm.errors import EBMError
from ebm.inference import gaps, modes
from ebm.inference.conditional import sample_given
from ebm.inference.conformal import calibrated
from ebm.inference.denoise import denoise, noise_scales
from ebm.inference.impute import Imputed, impute
from ebm.inference.latent import Latent
from ebm.inference.outliers import OutlierRule
from ebm.inference.priors import TablePrior
from ebm.models.tabular import CHUNK_ROWS, TableModel
from ebm.nets.anchored import Anchored
from ebm.normalizer import LogZ, explored_log_z
from ebm.samplers.strategies import Ladder
from ebm.tensors import in_chunks
from ebm.transforms.schema import Schema

CELL_POINTS, GAP_DRAWS = 8, 64


@dataclass
class Density(TableModel):
    """p(x) = exp(−E(y(x))) · |det ∂y/∂x| / Z.

    Empty cells are integrated out. For a category or a heaped value, p is a probability.
    """

    schema: Schema
    latent: Latent
    training_rows: int
    normalizer: LogZ | None = None
    outliers: OutlierRule | None = None
    kind = "real"

    @property
    def setting(self) -> str:
        level, transform = self.latent.energy, self.latent.transform
        if transform.support:
            return "scaled columns"
        start = ", started from a GMM" * isinstance(level.net, Anchored)
        return f"sigma {level.sigma:.2g}, transform {transform.kind}{start}"

    def _estimate_log_z(self, seed: int) -> LogZ:
        return explored_log_z(self.latent.target, seed)

    def _log_density(self, values: Tensor) -> Tensor:
        schema, cells = self.schema, values[:, self.schema.modelled]
        latent = self.latent.precise
        # Categories and atoms are cells of the axis: their probability is an average over the cell.
        pairs = zip(schema.axes, cells.T, strict=True)
        in_cell = torch.stack([c.at_atom(v) | bool(c.categories) for c, v in pairs], 1)
        wide, result = in_cell.any(1), values.new_empty(len(values))
        result[~wide] = gaps.marginal_log_density(latent, schema.encode(values[~wide]), GAP_DRAWS)
        if wide.any():
            points = gaps.sobol(CELL_POINTS, cells.shape[1]) - 0.5
            reach = in_cell[wide] / cells.new_tensor([c.atom_fill for c in schema.axes])
            x = torch.cat([schema.encode(values[wide], point * reach) for point in points])
            at_points = gaps.marginal_log_density(latent, x, GAP_DRAWS).view(CELL_POINTS, -1)
            result[wide] = at_points.logsumexp(0) - math.log(CELL_POINTS)
            result[wide] += reach.clamp(min=1).log().sum(1)
        return result + schema.log_stretch(values)

    def _draw(self, x: Tensor, n: int, sampler: Any, generator: torch.Generator) -> Tensor:
        sampler, latent = sampler or Ladder(), self.latent
        if not hasattr(sampler, "draw"):
            raise EBMError(
                "This table is sampled by sampler=ladder, mala, hmc or langevin; from Python, by "
                "an object such as ebm.samplers.Markov(HMC())."
            )
        if x.isnan().all():
            return latent.transform.inverse(sampler.draw(latent.target, n, generator))
        return sample_given(latent, x, n, sampler, generator)

    def as_energy(self) -> Energy:
        """−log p as a differentiable `Energy` over the numeric columns, in their own units.

        It is normalised if log Z has converged. Other columns are summed out.
        """
        axes, log_z = self.schema.axes, self.log_z
        fixed = torch.full((len(axes),), math.nan, dtype=torch.float64)
        prior = TablePrior(self.schema, self.latent, log_z.value if log_z.converged else 0.0, fixed)
        return Energy(prior, self.latent.energy.shape or [len(axes)], [c.name for c in axes])

    def calibrate(self, ordinary: Tensor, untouched: Tensor) -> None:
        self.outliers = OutlierRule.fit(self.latent, self.schema, ordinary, untouched)

    def scores(self, values: Tensor) -> Tensor:
        return calibrated(self.outliers).scores(self.latent, self.schema, values)

    def _imputed(self, values: Tensor, coverage: float) -> Imputed:
        return impute(self.latent, self.schema, values, coverage)

    def denoise_values(self, values: Tensor, sigma: Any) -> tuple[Tensor, Tensor]:
        """The clean values, and which of them differ."""
        clean = denoise(self.latent, self.schema, values, noise_scales(self.schema, sigma))
        return clean, (clean != values) & ~values.isnan()

    def denoise(self, x: Any, sigma: Any) -> Any:
        """The posterior mean of the clean rows, under Gaussian noise in the data's own units."""
        return self.schema.written_into(x, *self.denoise_values(self.schema.values(x), sigma))

    def cluster(self, x: Any, depth: float = 1.0) -> tuple[np.ndarray, Any]:
        """Each row's cluster and each cluster's mode. Valleys under `depth` nats part nothing."""
        labels, peaks = modes.cluster(self.latent, self._filled(x), depth)
        return labels.numpy(), self.schema.array(self.schema.decode(peaks))

    @torch.no_grad()
    def features(self, x: Any) -> np.ndarray:
        """The network's last hidden layer for each row."""
        level = self.latent.energy
        hidden = getattr(level.net, "features", None)
        if hidden is None:
            raise EBMError(f"{type(level.net).__name__} has no features(x, sigma) method.")
        y = self.latent.transform.forward(self._filled(x))[0]
        return in_chunks(lambda rows: hidden(*level.inputs(rows)), y, CHUNK_ROWS).numpy()

    def _filled(self, x: Any) -> Tensor:
        return gaps.fill_centrally(self.latent, self.schema.encode(self.schema.values(x)))
