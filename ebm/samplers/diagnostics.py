"""Split R̂ and effective sample size, on rank-normalised draws (Vehtari et al. 2021)."""

import torch
from torch import Tensor


def _variances(draws: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    half = len(draws) // 2
    split = torch.cat([draws[:half], draws[-half:]], 1).double().flatten(2)
    flat = split.flatten(0, 1)
    ranks = torch.searchsorted(flat.T.sort().values.contiguous(), flat.T.contiguous()).T
    z = torch.special.ndtri((ranks.double() + 0.625) / (len(flat) + 0.25)).reshape(split.shape)
    within = z.var(0).mean(0)
    return z, within, within * (half - 1) / half + z.mean(0).var(0)


def r_hat(draws: Tensor) -> Tensor:
    """For each coordinate of draws shaped (draws, chains, *shape). Trust chains only below 1.01."""
    # Ranks see chains in different places; ranks of the folded draws see different spreads.
    folded = (draws - draws.flatten(0, 1).median(0).values).abs()
    bulk, tail = (total / within for _, within, total in map(_variances, (draws, folded)))
    return bulk.fmax(tail).sqrt()


def effective_sample_size(draws: Tensor) -> Tensor:
    """For each coordinate, summing autocorrelations over Geyer's initial monotone sequence."""
    z, within, total = _variances(draws)
    n = len(z)
    spectrum = torch.fft.rfft(z - z.mean(0), 2 * n, dim=0).abs().square()
    autocovariance = torch.fft.irfft(spectrum, dim=0)[:n].mean(1) / (n - 1)
    correlation = 1 - (within - autocovariance) / total
    pairs = correlation[: n - n % 2].unflatten(0, (-1, 2)).sum(1)
    time: Tensor = 2 * pairs.clamp(min=0).cummin(0).values.sum(0) - 1
    return n * z.shape[1] / time.clamp(min=0.1)
