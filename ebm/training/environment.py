"""The machine around a run: its accelerator, its cluster, its signals and its noise on stderr."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from ebm.errors import EBMError

# SLURM sends SIGUSR1 ahead of a time limit. Windows has no such signal.
STOP_SIGNALS = [getattr(signal, n) for n in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, n)]


def accelerator(name: str) -> str:
    """`auto` never means Apple's MPS, which lacks the float64 that likelihoods need."""
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if name == "mps" or (name == "gpu" and torch.backends.mps.is_available()):
        raise EBMError("Apple's MPS has no float64, which likelihoods need; use the CPU.")
    return name


def srun_tasks() -> int:
    """How many processes srun started. A batch script has SLURM_NTASKS too, but is no job step."""
    step = os.environ.get("SLURM_STEP_NUM_TASKS")
    if step is None and "SLURM_STEP_ID" in os.environ:
        step = os.environ.get("SLURM_NTASKS")
    return int(step or 1)


def cluster(several: bool) -> ClusterEnvironment:
    """Who launches the processes. Lightning would pick SLURM wherever it sees an allocation."""
    if several and TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    if several and srun_tasks() > 1:
        return SLURMEnvironment(auto_requeue=False)
    return LightningEnvironment()


def on_stop_signals(handler: Callable[..., None]) -> None:
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            signal.signal(number, handler)


@contextmanager
def restoring_signals() -> Iterator[None]:
    """After a Ctrl-C, Lightning would leave SIGINT ignored for good."""
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)


@contextmanager
def without_lightning_chatter() -> Iterator[None]:
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
