"""Pictures of an image model: its samples, their nearest training images, and denoising."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from ebm.data.images import ImageSplits
from ebm.io.pictures import tiled

NEIGHBOURS, MOST_SEARCHED_VALUES, SEARCH_CHUNK = 3, 2**28, 1024
WIDTH_INCHES = 10.5


def _show(panel: Any, x: Tensor, across: int | None) -> None:
    sheet = tiled(x.clamp(0, 1).numpy(), across)
    panel.imshow(
        np.broadcast_to(sheet, (3, *sheet.shape[1:])).transpose(1, 2, 0), interpolation="nearest"
    )
    panel.set(xticks=[], yticks=[], frame_on=False)


def grids(sets: Mapping[str, Tensor]) -> Figure:
    """The first 64 images of each set, side by side."""
    side = min(5.0, WIDTH_INCHES / len(sets))
    figure = Figure((side * len(sets), side + 0.4), dpi=100, layout="constrained")
    for panel, (title, x) in zip(
        figure.subplots(1, len(sets), squeeze=False)[0], sets.items(), strict=True
    ):
        _show(panel, x[:64], 8)
        panel.set_title(title)
    return figure


def strips(rows: Mapping[str, Tensor]) -> Figure:
    """One labelled row for each set of images."""
    count, _, height, width = next(iter(rows.values())).shape
    cell = min(0.8, (WIDTH_INCHES - 1.3) / count)
    size = (cell * count + 1.3, cell * min(3, height / width) * len(rows) + 0.2)
    figure = Figure(size, dpi=100, layout="constrained")
    panel = figure.subplots()
    _show(panel, torch.cat([x.float() for x in rows.values()]), count)
    panel.set_yticks((np.arange(len(rows)) + 0.5) * (height + 2), list(rows))
    panel.tick_params(length=0)
    return figure


def nearest_training_images(splits: ImageSplits, samples: Tensor) -> Figure:
    """By distance in pixels. A sample that matched its neighbours would be a copy."""
    searched = splits.train[: MOST_SEARCHED_VALUES // samples[0].numel()].sort().values
    distances = [
        torch.cdist(samples.flatten(1), splits.take(chunk).flatten(1))
        for chunk in searched.split(SEARCH_CHUNK)
    ]
    nearest = searched[torch.cat(distances, 1).topk(NEIGHBOURS, largest=False).indices]
    titles = ("Nearest", "Second", "Third")
    return strips({"Sample": samples} | dict(zip(titles, map(splits.take, nearest.T), strict=True)))
