"""Checkpoints: tensors and plain values only, so that loading one runs no code."""

from ebm.checkpoint.encoding import Model, decoded, plain
from ebm.checkpoint.files import (
    BEST,
    LAST,
    context_size,
    load,
    locate,
    model_from,
    preprocessing_from,
    read,
    row_shape,
    save,
)

__all__ = [
    "BEST",
    "LAST",
    "Model",
    "context_size",
    "decoded",
    "load",
    "locate",
    "model_from",
    "plain",
    "preprocessing_from",
    "read",
    "row_shape",
    "save",
]
