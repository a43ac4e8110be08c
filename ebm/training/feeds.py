"""Where a step's rows come from. The step's seed draws them, so no loader has any state."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from ebm.data.images import ImageSplits

TICKETS = 2**48
USES_OF_A_POOL_ROW = 2
MOST_BYTES_ON_A_DEVICE = 2**32
UNLABELLED_SHARE = 0.15  # of images, so that the same network also learns p(x)


class Feed(Protocol):
    def draw(self, step: int, size: int) -> Tensor | tuple[Tensor, Tensor]:
        """Rows, or rows and their contexts."""


class Resident:
    """Weighted rows that stay on the device."""

    def __init__(self, rows: Tensor, weights: Tensor | None = None) -> None:
        self.rows, self.ends = rows, None
        if weights is not None and weights.min() < weights.max():
            # Integers, since float32 cannot tell many rows apart and some GPUs lack float64.
            self.ends = (weights.cumsum(0) / weights.sum() * TICKETS).long()[:-1].to(rows.device)

    def draw(self, step: int, size: int) -> Tensor:
        count = len(self.rows) if self.ends is None else TICKETS
        picks = torch.randint(count, (size,), device=self.rows.device)
        picks = picks if self.ends is None else torch.searchsorted(self.ends, picks)
        return self.rows.index_select(0, picks)


class Pooled:
    """Rows of a large file, a pool at a time. The step number says which pool."""

    def __init__(self, load: Callable[[int], Tensor], rows: int) -> None:
        self.load, self.rows = load, rows
        self.number, self.pool = -1, Resident(torch.empty(0))

    def draw(self, step: int, size: int) -> Tensor:
        number = step * size // (USES_OF_A_POOL_ROW * self.rows)
        if number != self.number:
            self.number, self.pool = number, Resident(self.load(number))
        return self.pool.draw(step, size)


class Paired:
    """Rows whose first `dim` values are modelled, and whose others are their context."""

    def __init__(self, joined: Resident | Pooled, dim: int) -> None:
        self.joined, self.dim = joined, dim

    def draw(self, step: int, size: int) -> tuple[Tensor, Tensor]:
        rows = self.joined.draw(step, size)
        return rows[:, : self.dim].contiguous(), rows[:, self.dim :].contiguous()


class Pixels:
    """Standardised images. They stay on a GPU if they fit, and otherwise where they are.

    Those of a conditional run come with their labels, some of which are withheld as −1.
    """

    def __init__(self, splits: ImageSplits, mean: Tensor, scale: float) -> None:
        self.splits, self.shift, self.factor = splits, -mean / scale, 1 / (255 * scale)
        self.resident = self.labels = None
        if not mean.is_cpu and splits.pixels.nbytes <= MOST_BYTES_ON_A_DEVICE:
            self.resident = self._bytes(splits.train).to(mean.device)
        if splits.classes and splits.labels is not None:
            self.labels = splits.labels[splits.train].to(mean.device)

    def _bytes(self, indices: Tensor) -> Tensor:
        return torch.from_numpy(self.splits.pixels[indices.numpy()])

    def draw(self, step: int, size: int) -> Tensor | tuple[Tensor, Tensor]:
        train, device = self.splits.train, self.shift.device
        if self.resident is not None:
            picks = torch.randint(len(train), (size,), device=device)
            pixels = self.resident.index_select(0, picks)
        else:
            picks = torch.randint(len(train), (size,))
            pixels = self._bytes(train[picks]).to(device, non_blocking=True)
        images = self.shift.add(pixels, alpha=self.factor)
        if self.labels is None:
            return images
        withheld = torch.rand(size, device=device) < UNLABELLED_SHARE
        return images, self.labels[picks].masked_fill(withheld, -1)
