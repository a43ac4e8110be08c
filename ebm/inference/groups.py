"""Distance to the nearest training rows, from summaries that give no row away."""

import math

import torch
from torch import Tensor

from ebm.transforms.robust import FEWEST_POOLED


def microaggregate(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The means of disjoint groups of five close rows, and each group's mean square about its own.

    Groups form from the outside in (Domingo-Ferrer and Mateo-Sanz 2002), so that the rows left over
    at the end are close together too.
    """
    centred = rows - rows.mean(0)
    norms, taken = centred.square().sum(1), torch.zeros_like(rows[:, 0])
    groups = []
    for _ in range(len(rows) // FEWEST_POOLED - 1):
        outermost = centred[(norms - taken).argmax()]
        distances = torch.addmv(norms + taken, centred, outermost, alpha=-2)
        groups.append(distances.topk(FEWEST_POOLED, largest=False).indices)
        taken[groups[-1]] = math.inf
    members = [rows[group] for group in (*groups, taken == 0)]
    means = torch.stack([each.mean(0) for each in members])
    return means, torch.stack([each.var(0, correction=0).sum() for each in members])


def distance_to_groups(rows: Tensor, means: Tensor, scatters: Tensor, count: int) -> Tensor:
    """The root mean square distance to a group's rows, averaged over the `count` nearest groups."""
    squares = torch.addmm(means.square().sum(1) + scatters, rows, means.T, alpha=-2)
    nearest = squares.topk(min(count, len(means)), largest=False).indices
    # Measured again directly, since the expanded square is inexact near zero.
    return ((rows[:, None] - means[nearest]).square().sum(2) + scatters[nearest]).sqrt().mean(1)
