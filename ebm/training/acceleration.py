"""Which fast paths a run takes. They follow from shapes and hardware, never from timing."""

import os
import shutil
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ebm.errors import EBMError
from ebm.losses import DenoisingScoreMatching, NoiseLadder
from ebm.losses.noise import Noise
from ebm.losses.objective import Objective
from ebm.nets import MLP, Conv

FULL, MIXED = "32-true", "bf16-mixed"
# Compiling takes about a minute, and saves two or three milliseconds a step.
STEPS_THAT_REPAY_COMPILING = 30_000


@dataclass(frozen=True)
class Path:
    precision: str = FULL
    compile: bool = False

    def __str__(self) -> str:
        numbers = "bfloat16" if self.precision == MIXED else "float32"
        return f"{'compiled' if self.compile else 'not compiled'}, in {numbers}"


def has_bfloat16(device: str) -> bool:
    """In hardware: emulated, it is far slower than float32."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and torch.cpu._is_avx512_bf16_supported()


def choose_path(
    net: nn.Module,
    loss: Objective,
    noise: Noise,
    steps: int,
    device: str,
    precision: Any,
    compile: bool | None,
) -> Path:
    by_sweeps = type(net) is Conv and isinstance(noise, NoiseLadder) and not noise.level_weight
    if precision is None:
        suits = by_sweeps and isinstance(loss, DenoisingScoreMatching) and has_bfloat16(device)
        precision = MIXED if suits else FULL
    precision = FULL if str(precision) == "32" else precision
    if precision not in (FULL, MIXED) or (precision == MIXED and not by_sweeps):
        raise EBMError(f"trainer.precision must be {FULL}, or {MIXED} for model=conv.")
    possible = shutil.which(os.environ.get("CXX", "g++")) is not None
    if compile and not possible:
        raise EBMError("compile=true needs a C++ compiler, and none was found.")
    if compile is None:
        suits = type(net) is MLP and loss.takes_noise and not loss.takes_axes and device == "cpu"
        compile = suits and possible and steps >= STEPS_THAT_REPAY_COMPILING
    return Path(precision, bool(compile))
