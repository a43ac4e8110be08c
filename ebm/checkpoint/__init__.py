"""Checkpoints: tensors and plain values only, so that loading one runs no code."""

from ebm.checkpoint.encoding import Model, decoded, plain
from ebm.checkpoint.files import (
    BEST,
    LAST,
    geometry_from,
    load,
    locate,
    model_from,
    read,
    row_shape,
    save,
)

__all__ = [
    "BEST",
    "LAST",
    "Model",
    "decoded",
    "geometry_from",
    "load",
    "locate",
    "model_from",
    "plain",
    "read",
    "row_shape",
    "save",
]
