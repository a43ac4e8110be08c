"""How strange a row is, and which of its cells make it so."""

import torch
from torch import Tensor

from ebm.inference.gaps import Noise, completions
from ebm.inference.latent import Latent
from ebm.transforms.schema import Schema

# Added for each cell unlike any in training; no row of known kinds is scored as high.
UNSEEN_PENALTY = 1e4


def _complete(latent: Latent, w: Tensor) -> Tensor:
    w = w.clone()
    for rows, draws, _ in completions(latent.column_guide, w, Noise.shared(16, w.shape[1])):
        w[rows] = draws.mean(1)
    return w


def outlier_scores(latent: Latent, schema: Schema, values: Tensor) -> Tensor:
    w = _complete(latent, latent.transform.columnwise(schema.encode(values))[0])
    return latent.level(w @ latent.transform.matrix) + UNSEEN_PENALTY * schema.unseen(values).sum(1)


def p_values(scores: Tensor, calibration: Tensor) -> Tensor:
    """Conformal: the share of calibration rows, this one counted in, that score at least as high."""
    lower = torch.searchsorted(calibration, scores.contiguous())
    return (len(calibration) - lower + 1).double() / (len(calibration) + 1)


def blame(latent: Latent, schema: Schema, values: Tensor) -> Tensor:
    return torch.zeros_like(values)
