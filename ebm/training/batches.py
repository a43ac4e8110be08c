"""What a user's DataLoader yields."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ebm.errors import EBMError
from ebm.tensors import seeded

MOST_ROWS, MOST_VALUES = 4096, 2**22


def rows_and_context(batch: Any, with_context: bool) -> tuple[Tensor, Tensor | None]:
    parts = list(batch) if isinstance(batch, list | tuple) else [batch]
    if not isinstance(parts[0], Tensor):
        raise EBMError(f"A batch must be x, (x,) or (x, context), not {type(parts[0]).__name__}.")
    context = parts[1] if with_context and len(parts) > 1 else None
    return as_floats(parts[0]), context


def as_floats(rows: Any) -> Tensor:
    """A vector is one column, and images of bytes run from 0 to 1."""
    if isinstance(rows, DataLoader):
        raise EBMError("Expected a tensor or an array of rows, not a DataLoader.")
    x = torch.as_tensor(rows).detach()
    x = x / 255 if x.dtype == torch.uint8 and x.ndim == 4 else x
    x = x if x.is_floating_point() else x.float()
    return x[:, None] if x.ndim == 1 else x


def first_rows(loader: object, batch: Tensor) -> Tensor:
    """A random few thousand of the loader's rows, or `batch` if reading them would use them up."""
    plain = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
    if not (isinstance(loader, DataLoader) and plain and loader.batch_size):
        return batch.cpu()
    size = max(len(batch), min(MOST_ROWS, MOST_VALUES // batch[0].numel()))
    with seeded(0):
        indices = torch.randperm(len(loader.dataset))[:size].split(loader.batch_size)  # type: ignore[arg-type]
        picked = [each.tolist() for each in indices]
        batches = DataLoader(loader.dataset, batch_sampler=picked, collate_fn=loader.collate_fn)
        return torch.cat([rows_and_context(each, False)[0] for each in batches]).cpu()
