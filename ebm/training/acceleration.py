"""Which fast paths a run takes. They follow from shapes and hardware, never from timing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ebm import catalog
from ebm.errors import EBMError
from ebm.losses import DenoisingScoreMatching, NoiseLadder
from ebm.losses.noise import Noise
from ebm.losses.objective import Objective
from ebm.nets import MLP, Conv

FULL, MIXED = "32-true", "bf16-mixed"
# Compiling takes about 20 seconds, and saves from under one to four milliseconds a step.
STEPS_THAT_REPAY_COMPILING = 15_000


@dataclass(frozen=True)
class FastPath:
    precision: str = FULL
    compile: bool = False
    replay: bool = False  # as a CUDA graph

    def __str__(self) -> str:
        numbers = "bfloat16" if self.precision == MIXED else "float32"
        how = "compiled" if self.compile else "as a CUDA graph" if self.replay else "not compiled"
        return f"{how}, in {numbers}"


class Replayed:
    """Work on a batch, recorded once as a CUDA graph.

    A step is hundreds of small kernels, and launching them takes far longer than they do.
    """

    def __init__(self, work: Callable[..., dict[str, Tensor]]) -> None:
        self.work, self.graph = work, torch.cuda.CUDAGraph()
        self.batch: list[Tensor] = []

    def __call__(self, rows: Tensor, *context: Tensor) -> dict[str, Tensor]:
        if not self.batch:
            self.batch = [each.clone() for each in (rows, *context)]
            stream = torch.cuda.Stream(rows.device)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.random.fork_rng([rows.device]), torch.cuda.stream(stream):
                self.work(*self.batch)  # libraries set themselves up, which cannot be recorded
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.results = self.work(*self.batch)
        for recorded, fresh in zip(self.batch, (rows, *context), strict=True):
            recorded.copy_(fresh)
        self.graph.replay()
        return self.results


def has_bfloat16(device: str) -> bool:
    """In hardware: emulated, it is far slower than float32."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)


def can_compile() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler  # slow to import

    try:
        return bool(get_cpp_compiler())
    except RuntimeError:
        return False


def choose_path(
    net: nn.Module,
    loss: Objective,
    noise: Noise,
    steps: int,
    device: str,
    precision: Any,
    compile: bool | None,
) -> FastPath:
    by_sweeps = type(net) is Conv and isinstance(noise, NoiseLadder) and not noise.level_weight
    if precision is None:
        suits = by_sweeps and isinstance(loss, DenoisingScoreMatching) and has_bfloat16(device)
        precision = MIXED if suits else FULL
    precision = FULL if str(precision) == "32" else precision
    if precision not in (FULL, MIXED) or (precision == MIXED and not by_sweeps):
        raise EBMError(f"trainer.precision must be {FULL}, or {MIXED} for model=conv.")
    if compile and not can_compile():
        raise EBMError("compile=true needs a C++ compiler, and none was found.")
    if compile is None:
        suits = type(net) is MLP and loss.takes_noise and not loss.takes_axes and device == "cpu"
        compile = suits and steps >= STEPS_THAT_REPAY_COMPILING and can_compile()
    # Only the package's own code is known to do the same work at every step.
    known = catalog.name_of("model", net) and catalog.name_of("loss", loss) and not loss.samples
    return FastPath(precision, bool(compile), device == "cuda" and bool(known) and not compile)
