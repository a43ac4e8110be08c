"""Summaries of a column that a few rows can neither sway nor be read from."""

import math

import torch
from torch import Tensor

FEWEST_POOLED = 5  # no stored mean, knot, bound or heap rests on fewer rows
FEWEST_ROWS, TAIL_ROWS = 15, 20
SMALLEST_LEAP, SURPRISE = 4.0, 8.0  # a ratio of distances; nats


def pooled_quantile(ordered: Tensor, share: float) -> Tensor:
    """The mean of the rows around a quantile of sorted columns."""
    start = min(round(share * len(ordered)) - FEWEST_POOLED // 2, len(ordered) - FEWEST_POOLED)
    return ordered[max(0, start) :][:FEWEST_POOLED].mean(0)


def significant(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def fences(cells: Tensor, most: int) -> tuple[float, float]:
    """The range of a column without its wild cells, of which each side has at most `most`.

    Cells are wild if they lie several times as far from the median as the next one, and the tail
    before them does not foretell such a leap. In a tail of index ξ, the log ratio of the k-th
    distance to the next is exponential with mean ξ / k (Hill 1975).
    """
    ordered = cells[cells.isfinite()].sort().values
    if len(ordered) < FEWEST_ROWS:
        return -math.inf, math.inf
    most = min(most, len(ordered) // 4)
    offsets = ordered - ordered[len(ordered) // 2]
    spread = float(offsets[-1 - most] - offsets[most]) / 4
    below, above = (_wild_count(side, spread, most) for side in (-offsets, offsets.flip(0)))
    low = float(ordered[below]) if below else -math.inf
    return low, float(ordered[-1 - above]) if above else math.inf


def _wild_count(distances: Tensor, spread: float, most: int) -> int:
    if not spread > 0:  # a column that is nearly constant has no scale to be wild on
        return 0
    logs = distances.clamp(min=spread).log()
    leaps = logs[:most] - logs[1 : most + 1]
    for count in reversed(((leaps > math.log(SMALLEST_LEAP)).nonzero()[:, 0] + 1).tolist()):
        tail = distances[count:][: min(TAIL_ROWS, len(logs) // 5)].clamp(min=spread / 8).log()
        if count * leaps[count - 1] > SURPRISE * (tail - tail[-1]).mean():
            return int(count)
    return 0


def tame_std(cells: Tensor) -> Tensor:
    """The standard deviation without any far-off minority, such as a code for "not measured"."""
    low, high = fences(cells, len(cells) // 5)
    kept = cells[(cells >= low) & (cells <= high)]
    return kept.std(correction=0) if len(kept) else torch.zeros(()).to(cells)
