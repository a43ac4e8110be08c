"""The processes of one run: how they start, agree, and stop together."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import lightning
import torch
import torch.distributed
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from ebm.errors import EBMError
from ebm.training.environment import accelerator, cluster, on_stop_signals, srun_tasks

Result = TypeVar("Result")


class UnwrappedDDP(DDPStrategy):
    """Lightning's launcher and process group, without the DistributedDataParallel wrapper.

    The module averages its one flat gradient itself. The wrapper would overwrite each rank's
    chains with rank 0's, and fails on a parameter that gets no gradient, such as an output bias.
    """

    def configure_ddp(self) -> None:
        pass


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def share(self, work: Callable[[], Result]) -> Result:
        """Do `work` on rank 0 alone. Every rank gets its result, or its error."""
        if self.size == 1:
            return work()
        box: list[Any] = [None]
        if self.is_first:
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
    options = options | {"accelerator": accelerator(options.get("accelerator", "auto"))}
    plugins = list(options.get("plugins") or [])
    if strategy == "auto" and options.get("num_nodes", 1) == 1 and options.get("devices", 1) == 1:
        launched = int(env.get("WORLD_SIZE", 1)) if "LOCAL_WORLD_SIZE" in env else srun_tasks()
        if launched > 1 and "devices" in options:
            raise EBMError("torchrun or srun started several processes; add trainer=ddp.")
        return {"devices": 1} | options | {"plugins": [*plugins, cluster(several=False)]}
    nodes, each = 1, 0
    if "LOCAL_WORLD_SIZE" in env:
        nodes, each = int(env.get("GROUP_WORLD_SIZE", 1)), int(env["LOCAL_WORLD_SIZE"])
    elif srun_tasks() > 1:
        nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES") or 1)
        each = srun_tasks() // nodes
    counts = {"num_nodes": nodes, "devices": each or (2 if options["accelerator"] == "cpu" else -1)}
    launch = {"strategy": UnwrappedDDP(), "plugins": [*plugins, cluster(several=True)]}
    return counts | options | launch


class StopRequests(lightning.Callback):
    """A signal only sets a flag, so that the step in flight ends and can be saved."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        def request(*_: object) -> None:
            module.asked_to_stop = True

        on_stop_signals(request)
