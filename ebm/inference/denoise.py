"""The posterior mean of clean rows, under Gaussian noise stated in the data's own units.

The warp makes such noise non-Gaussian in the network's coordinates, so Tweedie's formula does not
apply. Instead each cell's likelihood is approximated by a Gaussian "site" in its warped coordinate
w. The mixture times the sites is a mixture in closed form, and importance weights correct both.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ebm.errors import EBMError
from ebm.inference.completion import Joint
from ebm.inference.gaps import Noise, posterior_draws
from ebm.inference.latent import Latent
from ebm.parallel import side_by_side
from ebm.transforms.schema import Schema, find_columns

ROUNDS = ((128, 10.0), (512, 0.0))
DISCRETE_ROUNDS = ((256, 40.0), (1024, 0.0))  # discrete cells only weigh the draws
CHUNK_ROWS = 192
SITE_CELLS, SITE_REACH = 64, 4.0  # the latter in standard deviations of the noise
LOOSENING = 0.9  # sites are made a little wide, which keeps the weights bounded
FLATTENING = 5.0  # the effective number of draws at which log weights would be halved
PINNED = 1e12  # the precision of a cell that has no noise


def noise_scales(schema: Schema, sigma: Any) -> Tensor:
    """From a number, one number a column, or a mapping from the noisy columns' names."""
    scales = torch.zeros(len(schema.columns), dtype=torch.float64)
    chosen = find_columns(list(sigma.keys()), schema.names) if hasattr(sigma, "keys") else None
    try:
        if chosen is None:
            scales += torch.tensor(np.array(sigma, dtype=np.float64))
        else:
            scales[chosen] = scales.new_tensor([float(value) for _, value in sigma.items()])
    except (RuntimeError, TypeError, ValueError) as error:
        raise EBMError(f"sigma must be a number, or one for each of {schema.names}.") from error
    scales[[bool(c.categories or schema.temporal(j)) for j, c in enumerate(schema.columns)]] = 0
    if not (scales.isfinite().all() and scales.min() >= 0 and scales.max() > 0):
        raise EBMError(f"sigma must be positive for a numeric column, not {sigma!r}.")
    return scales


def denoise(joint: Joint, values: Tensor, sigma: Tensor) -> Tensor:
    """Gaps, and columns whose `sigma` is zero, stay as given."""
    if not len(values):
        return values
    schema, noisy = joint.schema, (sigma > 0) & ~values.isnan()
    # A part that was taken from a noisy column says nothing reliable.
    parts = schema.expanded(values.masked_fill(sigma > 0, math.nan))[:, len(sigma) :]
    variables, sigma = torch.cat([values, parts], 1), torch.cat([sigma, parts[0].nan_to_num() * 0])
    rounds, clean = DISCRETE_ROUNDS if schema.discrete else ROUNDS, values.clone()

    def estimate(numbers: Tensor) -> None:
        draw = partial(_posterior_draws, joint, sigma)
        for rows, draws, log_weights in joint.in_rounds(draw, variables[numbers], rounds):
            log_weights = log_weights if schema.discrete else _flattened(log_weights)
            means = (log_weights.softmax(1)[:, None] @ draws)[:, 0]
            clean[numbers[rows]] = means[:, : values.shape[1]]

    side_by_side(estimate, torch.arange(len(values)).split(CHUNK_ROWS))
    return torch.where(noisy, clean, values)


def _flattened(log_weights: Tensor) -> Tensor:
    """Where weights only correct a close proposal, this removes more noise than it adds bias."""
    return log_weights / (1 + FLATTENING * log_weights.softmax(1).square().sum(1, keepdim=True))


def _posterior_draws(
    joint: Joint, sigma: Tensor, values: Tensor, noise: Noise
) -> tuple[Tensor, Tensor]:
    schema, latent, draws = joint.schema, joint.latent, noise.uniform.shape[1]
    assert isinstance(latent, Latent)
    centres, precisions = _sites(latent, schema, values, sigma)
    w = posterior_draws(latent.column_mixture, centres, precisions, noise)
    flat, seen = w.flatten(0, 1), values.repeat_interleave(draws, 0)
    clean = schema.decode(latent.transform.columnwise_inverse(flat, refined=False), valid=False)
    misfit = ((clean - seen) / sigma)[:, schema.modelled].square().view_as(w)
    site = precisions[:, None] * (w - centres[:, None]) ** 2
    noisy = (sigma > 0)[schema.modelled] & (precisions > 0)
    log_weights = torch.where(noisy[:, None], site - misfit, 0.0).sum(2).flatten() / 2
    log_weights += latent.log_weights(flat)
    if joint.discrete and schema.discrete:
        clean[:, schema.discrete] = seen[:, schema.discrete]
        clean = torch.where((sigma == 0) & seen.isfinite(), seen, clean)
        uniform = noise.discrete.expand(len(values), -1, -1).flatten(0, 1)
        clean, more = joint.discrete.completed(schema, clean, uniform, sigma)
        clean, log_weights = schema.with_derived(clean), log_weights + more
    return clean.view(len(values), draws, -1), log_weights.view(-1, draws)


def _sites(latent: Latent, schema: Schema, values: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's site, matching the mean and variance of its posterior under its own marginal."""
    mean, covariance = latent.column_mixture.moments()
    variance = covariance.diagonal()
    steps = torch.linspace(-SITE_REACH, SITE_REACH, SITE_CELLS + 1).double()[:, None, None]
    grid = schema.encode((values + steps * sigma).flatten(0, 1))
    edges = latent.transform.columnwise(grid)[0].unflatten(0, (SITE_CELLS + 1, -1))
    widths, middles = edges.diff(dim=0), (edges[1:] + edges[:-1]) / 2
    log_prior = widths.clamp(min=1e-300).log() - (middles - mean) ** 2 / (2 * variance)
    mass = (log_prior - ((steps[1:] + steps[:-1]) / 2) ** 2 / 2).softmax(0)
    centre = (mass * middles).sum(0)
    spread = (mass * ((middles - centre) ** 2 + widths**2 / 12)).sum(0)
    precision = (1 / spread - 1 / variance).clamp(min=0.05 / variance).clamp(max=PINNED)
    centre = centre + (centre - mean) / (variance * precision)
    return centre.nan_to_num(), LOOSENING * precision.nan_to_num()  # a gap constrains nothing
