"""The processes of one run: how they start, agree, and stop together."""

import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import lightning
import torch
import torch.distributed
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from ebm.errors import EBMError

Result = TypeVar("Result")


class UnwrappedDDP(DDPStrategy):
    """Lightning's launcher and process group, without the DistributedDataParallel wrapper.

    The module averages its one flat gradient itself. The wrapper would overwrite each rank's
    chains with rank 0's, and fails on a parameter that gets no gradient, such as an output bias.
    """

    def configure_ddp(self) -> None:
        pass


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, work: Callable[[], Result]) -> Result:
        """Do `work` on rank 0 alone. Every rank gets its result, or its error."""
        if self.size == 1:
            return work()
        box: list[Any] = [None]
        if self.leads:
            try:
                box[0] = work()
            except (EBMError, OSError) as error:
                box[0] = error
        torch.distributed.broadcast_object_list(box)
        if isinstance(box[0], Exception):
            raise box[0]
        return box[0]  # type: ignore[no-any-return]

    def gather(self, value: Result) -> list[Result]:
        values = [value] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    def average(self, values: Tensor) -> None:
        if self.size > 1:
            torch.distributed.all_reduce(values.div_(self.size))


def layout(options: dict[str, Any]) -> dict[str, Any]:
    """Trainer options with the processes counted: as typed, else as torchrun or SLURM says."""
    strategy, env = options.get("strategy", "auto"), os.environ
    if strategy not in ("auto", "ddp"):
        raise EBMError(f"trainer.strategy must be auto or ddp, not {strategy!r}.")
    if strategy == "auto" and options.get("num_nodes", 1) == 1 and options.get("devices", 1) == 1:
        if int(env.get("WORLD_SIZE", 1)) > 1 and "LOCAL_WORLD_SIZE" in env and "devices" in options:
            raise EBMError("torchrun started several processes; add trainer=ddp.")
        return {"devices": 1} | options
    nodes = int(env.get("GROUP_WORLD_SIZE") or env.get("SLURM_NNODES") or 1)
    each = int(env.get("LOCAL_WORLD_SIZE") or int(env.get("SLURM_NTASKS", 0)) // nodes)
    on_gpus = torch.cuda.is_available() and options.get("accelerator") != "cpu"
    counts = {"num_nodes": nodes, "devices": each or ("auto" if on_gpus else 2)}
    return counts | options | {"strategy": UnwrappedDDP()}


class StopRequests(lightning.Callback):
    """SIGTERM and Ctrl-C only set a flag, so that the step in flight ends and can be saved.

    Lightning puts the earlier handlers back when it has finished.
    """

    def on_train_start(self, trainer: Any, module: Any) -> None:
        def request(*_: object) -> None:
            module.asked_to_stop = True

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, request)
