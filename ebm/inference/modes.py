"""Clusters, as the basins of the density's modes."""

import math

import torch
from torch import Tensor

from ebm.derivatives import Energy
from ebm.samplers.state import State

STEPS, SAME_MODE = 300, 0.15
PATH_POINTS = 32


def descend(energy: Energy, y: Tensor) -> Tensor:
    """Gradient descent in strides short enough to stay in a basin, each row with its own rate."""
    state, rate = State.at(energy, y), torch.full_like(y[:, :1], 0.01)
    for _ in range(STEPS):
        stride = (rate * state.gradient).renorm(2, 0, 0.1)
        proposed = State.at(energy, state.x - stride)
        better = proposed.value < state.value
        state = state.moved(proposed, better)
        rate = (rate * torch.where(better[:, None], 1.3, 0.4)).clamp(max=10)
        if stride.abs().max() < 1e-4:
            break
    return state.x


def cluster(energy: Energy, y: Tensor, depth: float) -> tuple[Tensor, Tensor]:
    """Labels, largest cluster first, and each cluster's mode.

    A mode joins a higher one unless the straight path between them dips `depth` nats below it.
    """
    ends = descend(energy, y)
    heights = energy(ends)
    labels, modes = torch.full((len(y),), -1), ends[:0]
    along = torch.linspace(0, 1, PATH_POINTS)[:, None, None]
    peaks, owners = ends[:0], labels[:0]
    while (labels < 0).any():
        best = int(heights.masked_fill(labels >= 0, math.inf).argmin())
        owner = len(modes)
        if len(peaks):
            path = torch.lerp(ends[best].expand_as(peaks), peaks, along).flatten(0, 1)
            barrier, nearest = energy(path).view(PATH_POINTS, -1).amax(0).min(0)
            owner = int(owners[nearest]) if barrier - heights[best] < depth else owner
        if owner == len(modes):
            modes = torch.cat([modes, ends[best, None]])
        peaks, owners = (
            torch.cat([peaks, ends[best, None]]),
            torch.cat([owners, torch.tensor([owner])]),
        )
        labels[(labels < 0) & ((ends - ends[best]).norm(dim=1) < SAME_MODE)] = owner
    order = labels.bincount().argsort(descending=True, stable=True)
    return order.argsort()[labels], modes[order]
