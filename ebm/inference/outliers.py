"""How strange a row is, and which of its cells make it so.

A row can be strange in three ways, and no one of them serves every table:

- its energy is high behind the warp, where every column is Gaussian: an unusual combination;
- its density is low in the data's own units: a thin tail or a gap;
- the denoiser at σ = 1 moves it far, in standard deviations: it lies far from the data.

The score adds the three, each measured against its spread among ordinary rows.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ebm.inference.gaps import fill_centrally
from ebm.inference.latent import Latent
from ebm.nets.level import CHUNK_ROWS
from ebm.tensors import in_chunks
from ebm.transforms.schema import Schema

DENOISING_SIGMA = 1.0
UNSEEN_PENALTY = 1000.0  # for each cell unlike any in training; ordinary rows score under ten
REFERENCE_ROWS = 2000


@dataclass(frozen=True)
class OutlierRule:
    column_scales: Tensor  # of each coordinate; infinite where distance has no meaning
    centres: Tensor  # of each view, as are the spreads
    spreads: Tensor
    calibration: Tensor  # sorted scores of rows that served neither fitting nor selection

    @classmethod
    def fit(
        cls, latent: Latent, schema: Schema, ordinary: Tensor, calibration: Tensor
    ) -> "OutlierRule":
        ordinary = ordinary[:REFERENCE_ROWS]
        cells = ordinary[:, schema.modelled]
        scales = (cells - cells.nanmean(0)).square().nanmean(0).sqrt()
        ordered = torch.tensor([len(column.levels) <= 2 for column in schema.axes])
        scales = torch.where(ordered & (scales > 0), scales, math.inf)
        views = _views(latent, schema, ordinary, scales)
        low, middle, high = views.quantile(views.new_tensor([0.1, 0.5, 0.9]), dim=0)
        spreads = torch.maximum(high - low, (views - middle).abs().mean(0)).clamp(min=1e-6)
        rule = cls(scales, middle, spreads, views.new_empty(0))
        return replace(rule, calibration=rule.scores(latent, schema, calibration).sort().values)

    def scores(self, latent: Latent, schema: Schema, values: Tensor) -> Tensor:
        if not len(values):
            return values[:, 0]
        views = in_chunks(
            lambda rows: _views(latent, schema, rows, self.column_scales), values, 16 * CHUNK_ROWS
        )
        return ((views - self.centres) / self.spreads).sum(1) + UNSEEN_PENALTY * schema.unseen(
            values
        ).sum(1)

    def p_values(self, scores: Tensor) -> Tensor:
        """Conformal: the share of calibration rows, counting this one, that score at least as high."""
        n = len(self.calibration)
        return (n + 1 - torch.searchsorted(self.calibration, scores.contiguous())).double() / (
            n + 1
        )

    def threshold(self, rate: float) -> float:
        """Scores above this have p ≤ `rate`."""
        allowed = math.floor(rate * (len(self.calibration) + 1) + 1e-9)
        return float(self.calibration[-allowed]) if allowed else math.inf

    def blame(self, latent: Latent, schema: Schema, values: Tensor) -> Tensor:
        """How far the score falls when each cell in turn gives way to its expected value."""
        blanks = torch.eye(values.shape[1], dtype=torch.bool)
        without = [
            self.scores(latent, schema, values.masked_fill(blank, math.nan)) for blank in blanks
        ]
        return self.scores(latent, schema, values)[:, None] - torch.stack(without, 1)


def _views(latent: Latent, schema: Schema, values: Tensor, scales: Tensor) -> Tensor:
    transform, x = latent.transform, fill_centrally(latent, schema.encode(values))
    y, log_det = transform.forward(x)
    energy = latent.level(y)
    views = [energy, energy - log_det]
    if latent.top_sigma is not None:
        # Tweedie's formula, taking the row itself as the noisy observation.
        level = latent.level.at(min(DENOISING_SIGMA, latent.top_sigma))
        slope = in_chunks(lambda rows: level.sweep(rows / level.stretch).gradient, y, CHUNK_ROWS)
        denoised = transform.inverse(y - level.sigma**2 / level.stretch * slope)
        moved = schema.decode(denoised, valid=False) - schema.decode(x, valid=False)
        views.append((moved[:, schema.modelled] / scales).norm(dim=1))
    return torch.stack(views, 1)
