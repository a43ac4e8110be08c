"""How runs of checkpoint format 1 split their rows. Evaluating or resuming one repeats that."""

import re

import pandas as pd
import torch
from torch import Tensor

from ebm.data.copies import row_labels
from ebm.tensors import generator_for
from ebm.transforms.labels import label_key

TOTAL = r"(grand )?(totals?|sum|average|mean):?"


def without_total(frame: pd.DataFrame) -> pd.DataFrame:
    for name, cell in frame.iloc[-1].items():
        named_so = isinstance(cell, str) and re.fullmatch(TOTAL, label_key(cell))
        if named_so and (frame[name] == cell).sum() == 1:
            return frame[:-1]
    return frame


def copy_groups(codes: Tensor) -> Tensor:
    generator, n, labels = generator_for(0), len(codes), row_labels(codes)
    repeats = n - 1 - int(labels.max())
    shuffled = torch.stack([cells[torch.randperm(n, generator=generator)] for cells in codes.T], 1)
    if n - 1 - int(row_labels(shuffled).max()) >= 0.25 * repeats:
        return torch.arange(n)
    counts = labels.bincount()
    heap = counts[labels] >= max(0.02 * n, 20 * int(counts.median()))
    return row_labels(torch.where(heap, len(counts) + torch.arange(n), labels))
