"""Conversions at the edge of the package: users' arrays and seeds in, tensors out."""

import copy
import dataclasses
import math
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from numbers import Integral
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from ebm.errors import EBMError

Moved = TypeVar("Moved")
_GLOBAL_STREAM = threading.RLock()
UNDERFLOW = -60.0  # the float32 exponential of much less is a denormal, and slow


def as_rows(x: Any, columns: int | None = None, shape: Sequence[int] = ()) -> Tensor:
    """`x` as float64 of shape (rows, columns) on the CPU.

    A vector is one column, unless `columns` says that it must be one row. Rows of the given
    `shape` are flattened.
    """
    if isinstance(x, Tensor):
        rows = x.detach().to("cpu", torch.float64)
    else:
        try:
            x = (
                np.ma.filled(x.astype(np.float64), np.nan)
                if isinstance(x, np.ma.MaskedArray)
                else x
            )
            rows = torch.from_numpy(np.array(x, dtype=np.float64, order="C"))
        except (TypeError, ValueError) as error:
            raise EBMError(f"Expected an array of numbers: {error}") from error
    if shape and rows.shape[-len(shape) :] == tuple(shape):
        rows = rows.reshape(-1, math.prod(shape))
    if rows.ndim < 2:
        rows = rows.reshape(-1, 1) if columns in (None, 1) else rows.reshape(1, -1)
    if rows.ndim != 2 or columns not in (None, rows.shape[1]):
        raise EBMError(f"Expected shape (rows, {columns or 'columns'}), got {tuple(rows.shape)}.")
    return rows


def generator_for(
    seed: int | None, purpose: str = "", device: torch.device | str = "cpu"
) -> torch.Generator:
    """A private stream. Without a seed it is drawn from torch's, so that calls differ.

    One seed gives unrelated streams for different purposes, and none equals `torch.manual_seed`'s:
    importance draws that replayed the data's own random numbers would bias log Z.
    """
    if seed is None:
        with _GLOBAL_STREAM:
            seed = int(torch.randint(2**62, ()))
    return torch.Generator(device).manual_seed(zlib.crc32(f"{purpose} {seed}".encode()))


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Borrow torch's global stream, which initialisers, dropout and compiled code draw from.

    The caller's own stream is put back afterwards. Threads take turns, so each keeps its seed.
    """
    gpus = [device] if device is not None and device.type == "cuda" else []
    with _GLOBAL_STREAM, torch.random.fork_rng(gpus):
        reseed(seed, device)
        yield


def reseed(seed: int, device: torch.device | None = None) -> None:
    torch.default_generator.manual_seed(int(seed))
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(int(seed))


def is_transformed() -> bool:
    """Under torch.func or forward-mode AD, derivatives flow whatever `requires_grad` says."""
    return torch.autograd.forward_ad._current_level >= 0 or (
        torch._C._are_functorch_transforms_active()
    )


def recording_if_needed(x: Tensor) -> AbstractContextManager[Any]:
    """For a function of `x` alone, which runs sooner without a graph."""
    return torch.set_grad_enabled(torch.is_grad_enabled() and (x.requires_grad or is_transformed()))


def is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def normal_like(x: Tensor, generator: torch.Generator) -> Tensor:
    # Drawn in float32, which torch vectorises; float64 draws are several times slower.
    return torch.randn(x.shape, generator=generator, device=generator.device).to(x)


def uniform_like(x: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(x.shape, generator=generator, device=generator.device, dtype=x.dtype).to(x)


def log_sum(terms: Tensor, negligible: float = -UNDERFLOW) -> Tensor:
    """`logsumexp` over the last axis, without the slow denormal numbers that tiny terms give."""
    peak = terms.detach().amax(-1, keepdim=True)
    return (terms - peak).clamp_(min=-negligible).exp_().sum(-1).log() + peak.squeeze(-1)


def sample_count(n: Any) -> int:
    if not is_count(n):
        raise EBMError(f"The number of samples must be a positive integer, not {n!r}.")
    return int(n)


def in_chunks(function: Callable[[Tensor], Tensor], x: Tensor, rows: int) -> Tensor:
    """Apply a row-wise function a few rows at a time, to stay in cache and in memory."""
    rows = max(1, rows)
    first = function(x[:rows])
    if len(x) <= rows:
        return first
    # Small results kept in a list would pin the freed blocks between them: gigabytes, with glibc.
    results = first.new_empty(len(x), *first.shape[1:])
    results[:rows] = first
    for start in range(rows, len(x), rows):
        results[start : start + rows] = function(x[start : start + rows])
    return results


def moved(value: Moved, device: torch.device) -> Moved:
    """A copy of a tensor, a module, or a dataclass of them, on `device`."""
    if isinstance(value, Tensor):
        return cast(Moved, value.to(device))
    if isinstance(value, nn.Module):
        there = all(parameter.device == device for parameter in value.parameters())
        return cast(Moved, value if there else copy.deepcopy(value).to(device))
    if isinstance(value, dict):
        return cast(Moved, {key: moved(each, device) for key, each in value.items()})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return dataclasses.replace(value, **{n: moved(getattr(value, n), device) for n in names})
    return value
