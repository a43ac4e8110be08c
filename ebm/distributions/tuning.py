"""What the baselines share: checked input, a held-out split, seeded draws."""

from typing import Any

import torch
from torch import Tensor

from ebm.errors import EBMError
from ebm.tensors import as_rows, generator_for

HELD_OUT_SHARE = 0.2


def finite_rows(x: Any, columns: int | None = None) -> Tensor:
    rows = as_rows(x, columns)
    if not rows.isfinite().all():
        raise EBMError("The rows hold NaN or infinite values.")
    return rows


def tuning_split(x: Tensor, validation: Any, seed: int | None) -> tuple[Tensor, Tensor]:
    """Rows to fit and rows to judge a size on; without `validation`, a share of `x`."""
    if validation is not None:
        return x, finite_rows(validation, x.shape[1])
    if len(x) < 2:
        raise EBMError("Tuning needs at least two rows.")
    order = torch.randperm(len(x), generator=generator_for(seed))
    held = max(1, round(HELD_OUT_SHARE * len(x)))
    return x[order[held:]], x[order[:held]]
