"""How strange a row is, and which of its cells make it so.

A row can be strange in three ways, and no one of them serves every table:

- its energy is high behind the warp, where every column is Gaussian: an unusual combination;
- its density is low in the data's own units: a thin tail or a gap;
- it lies far, in standard deviations, from the nearest of the model's own samples.

The score adds the three, each measured against its spread among ordinary rows. The first two are
close kin, so the third counts double.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ebm.inference.conformal import UNSEEN_PENALTY, Conformal, without_outliers
from ebm.inference.gaps import fill_centrally
from ebm.inference.latent import Latent
from ebm.nets.network_energy import CHUNK_ROWS, FARTHEST
from ebm.samplers.strategies import Ladder
from ebm.tensors import generator_for, in_chunks
from ebm.transforms.robust import tame_std
from ebm.transforms.schema import Schema

VIEW_WEIGHTS = (1.0, 1.0, 2.0)
LANDMARKS, NEIGHBOURS = 2048, 10
REFERENCE_ROWS = 2000


@dataclass(frozen=True)
class OutlierRule(Conformal):
    column_scales: Tensor  # of each coordinate; infinite where distance has no meaning
    landmarks: Tensor  # samples of the model, over those scales
    centres: Tensor  # of each view, as are the spreads
    spreads: Tensor

    @classmethod
    def fit(
        cls, latent: Latent, schema: Schema, ordinary: Tensor, calibration: Tensor
    ) -> "OutlierRule":
        cells = ordinary[:, schema.modelled]
        scales = torch.stack([tame_std(each) for each in cells.T])
        ordered = torch.tensor([len(column.categories) <= 2 for column in schema.axes])
        scales = torch.where(ordered & (scales > 0), scales, math.inf)
        y = Ladder(levels=12, moves=1, jumps=4).draw(latent.target, LANDMARKS, generator_for(0))
        landmarks = schema.decode(latent.transform.inverse(y))[:, schema.modelled] / scales
        rule = cls(torch.empty(0), scales, landmarks, torch.empty(0), torch.empty(0))
        views = rule._views(latent, schema, ordinary[:REFERENCE_ROWS])
        low, middle, high = views.quantile(views.new_tensor([0.1, 0.5, 0.9]), dim=0)
        tamed = torch.stack([without_outliers(each) for each in views.T], 1)
        spreads = torch.maximum(high - low, (tamed - middle).abs().mean(0)).clamp(min=1e-2)
        rule = replace(rule, centres=middle, spreads=spreads / views.new_tensor(VIEW_WEIGHTS))
        return replace(rule, calibration=without_outliers(rule.scores(latent, schema, calibration)))

    def _views(self, latent: Latent, schema: Schema, values: Tensor) -> Tensor:
        x = fill_centrally(latent, schema.encode(values))
        y, log_det = latent.transform.forward(x)
        log_det = log_det.clamp(min=-FARTHEST)  # −∞ outside a support
        energy, centre = latent.precise.energy(y), self.landmarks.mean(0)
        rows = schema.decode(x, valid=False)[:, schema.modelled] / self.column_scales
        rows, landmarks = (rows - centre).clamp(-FARTHEST, FARTHEST), self.landmarks - centre

        def distance(part: Tensor) -> Tensor:
            nearest = torch.cdist(part, landmarks).topk(NEIGHBOURS, largest=False).indices
            # Measured again directly, since the expanded square is inexact near zero.
            return (part[:, None] - landmarks[nearest]).norm(dim=2).mean(1)

        # A support's coordinates stretch its edge to infinity, and a row there is not strange.
        unusual = energy - log_det if latent.transform.support else energy
        return torch.stack([unusual, energy - log_det, in_chunks(distance, rows, CHUNK_ROWS)], 1)

    def scores(self, latent: Latent, schema: Schema, values: Tensor) -> Tensor:
        views = in_chunks(
            lambda rows: self._views(latent, schema, rows),
            values,
            min(16 * CHUNK_ROWS, 2**20 // values.shape[1]),
        )
        unseen = schema.unseen(values).sum(1)
        return ((views - self.centres) / self.spreads).sum(1) + UNSEEN_PENALTY * unseen
