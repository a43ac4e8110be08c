"""Checkpoints: tensors and plain values only, so that loading one runs no code."""

from ebm.checkpoint.encoding import Model, decoded, plain
from ebm.checkpoint.files import (
    BEST,
    LAST,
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
