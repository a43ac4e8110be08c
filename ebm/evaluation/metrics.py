"""Measures of fit that need only a log-density or samples, so they treat every model alike."""

import math
from collections.abc import Callable

import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_score
from torch import Tensor

from ebm.tensors import UNDERFLOW, in_chunks


def standard_error(values: Tensor) -> float:
    return float(values.std()) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def score_and_laplacian(
    log_prob: Callable[[Tensor], Tensor], x: Tensor, steps: Tensor
) -> tuple[Tensor, Tensor]:
    """∇ log p and Δ log p by central differences, with one step for each column."""
    up, down = (
        log_prob((x[:, None] + sign * steps.diag()).flatten(0, 1)).view_as(x) for sign in (1, -1)
    )
    return (up - down) / (2 * steps), ((up + down - 2 * log_prob(x)[:, None]) / steps**2).sum(1)


def mmd(a: Tensor, b: Tensor) -> float:
    """Unbiased MMD², with Gaussian kernels at 1, ¼ and 1/16 of the median distance within `b`."""
    median = torch.pdist(b[:500]).median().clamp(min=1e-12)

    def mean_kernel(p: Tensor, q: Tensor) -> float:
        squared = (torch.cdist(p, q) / median).float().square()
        kernels = (
            (squared * (-(scale**2) / 2)).clamp_(min=UNDERFLOW).exp_() for scale in (1, 4, 16)
        )
        total = sum(float(each.sum()) for each in kernels) / 3
        return (total - len(p)) / (len(p) * (len(p) - 1)) if p is q else total / squared.numel()

    return mean_kernel(a, a) + mean_kernel(b, b) - 2 * mean_kernel(a, b)


def classifier_accuracy(a: Tensor, b: Tensor, seed: int) -> float:
    """Cross-validated accuracy of boosted trees at telling `a` from `b`; ½ is chance."""
    n = min(len(a), len(b))
    rows, labels = torch.cat([a[:n], b[:n]]).numpy(), [0] * n + [1] * n
    trees = HistGradientBoostingClassifier(max_iter=60, early_stopping=False, random_state=seed)
    return float(cross_val_score(trees, rows, labels, cv=min(3, n)).mean())


def nearest_distance(rows: Tensor, train: Tensor, axes: int | None = None) -> float:
    """The median distance from a row to its nearest training row.

    Columns after the first `axes` are discrete, and each that differs adds 1 to the square.
    """
    axes = rows.shape[1] if axes is None else axes

    def nearest(part: Tensor) -> Tensor:
        differing = torch.cdist(part[:, axes:], train[:, axes:], p=0)
        return (torch.cdist(part[:, :axes], train[:, :axes]).square() + differing).amin(1).sqrt()

    return float(in_chunks(nearest, rows, 2**20 // len(train)).median())
