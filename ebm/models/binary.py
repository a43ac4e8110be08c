"""A trained model of a table whose every column has two values."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ebm.distributions.bernoulli import BitMixture
from ebm.errors import EBMError
from ebm.inference.conformal import UNSEEN_PENALTY, Conformal, without_outliers
from ebm.inference.gaps import sobol
from ebm.inference.impute import Imputed, summarise
from ebm.models.tabular import TableModel
from ebm.nets.network_energy import NetworkEnergy
from ebm.normalizer import LogZ, binary_log_z
from ebm.operations import affine
from ebm.samplers import Gibbs
from ebm.tensors import in_chunks
from ebm.transforms.schema import Schema

GAP_DRAWS, CHUNK_ROWS = 128, 64


@dataclass
class BinaryDensity(TableModel):
    """p(x) = exp(−E(x)) / Z, a probability for each row. Empty cells are summed out."""

    schema: Schema
    level: NetworkEnergy
    mixture: BitMixture
    training_rows: int
    normalizer: LogZ | None = None
    outliers: Conformal | None = None
    kind = "binary"

    @property
    def setting(self) -> str:
        return ""

    def _estimate_log_z(self, seed: int) -> LogZ:
        return binary_log_z(self.level, self.mixture, seed)

    @cached_property
    def _precise(self) -> NetworkEnergy:
        return self.level.precise()

    def _completions(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Draws of the gaps, with log weights whose mean is exp(−E) summed over them."""
        draws = self.mixture.completed(x, sobol(GAP_DRAWS, x.shape[1] + 1)[None])
        flat = draws.flatten(0, 1)
        log_ratio = (self.mixture(flat) - self._precise(flat)).view(len(x), GAP_DRAWS)
        return draws, log_ratio + self.mixture.log_prob(x)[:, None]

    def _log_density(self, values: Tensor) -> Tensor:
        x = self.schema.encode(values)
        gappy, result = x.isnan().any(1), -self._precise(x.nan_to_num())
        if gappy.any():
            totals = in_chunks(lambda x: self._completions(x)[1].logsumexp(1), x[gappy], CHUNK_ROWS)
            result[gappy] = totals - math.log(GAP_DRAWS)
        return result

    def _draw(self, x: Tensor, n: int, sampler: Any, generator: torch.Generator) -> Tensor:
        sampler, free, mixture = sampler or Gibbs(), x[0].isnan(), self.mixture
        if not isinstance(sampler, Gibbs):
            raise EBMError("A binary table is sampled by sampler=gibbs, or ebm.samplers.Gibbs().")
        draws = x.repeat(n, 1)
        if free.any():
            energy = affine(self.level, x.nan_to_num().float(), torch.eye(len(free))[free])
            conditional = BitMixture(
                mixture.log_joint(x)[0].log_softmax(0), mixture.logits[:, free]
            )
            draws[:, free] = sampler.draw_bits(energy, conditional, n, generator).double()
        return draws

    def calibrate(self, ordinary: Tensor, untouched: Tensor) -> None:
        self.outliers = Conformal(without_outliers(self.scores(untouched)))

    def scores(self, values: Tensor) -> Tensor:
        # Rounded, so that equal rows tie exactly, whatever batch they came in.
        energies = (-self._log_density(values)).round(decimals=6)
        return energies + UNSEEN_PENALTY * self.schema.unseen(values).sum(1)

    def _imputed(self, values: Tensor, coverage: float) -> Imputed:
        def chunk(rows: Tensor) -> Tensor:
            draws, log_weights = self._completions(self.schema.encode(rows))
            draws = self.schema.decode(draws.flatten(0, 1)).unflatten(0, (len(rows), GAP_DRAWS))
            return summarise(self.schema, draws, log_weights.softmax(1), coverage).transpose(0, 1)

        gappy, estimates = values.isnan().any(1), values.repeat(3, 1, 1)
        if gappy.any():
            estimates[:, gappy] = in_chunks(chunk, values[gappy], CHUNK_ROWS).transpose(0, 1)
        return Imputed(*torch.where(values.isnan(), estimates, values))
