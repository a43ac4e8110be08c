"""From a module that is ready to a trained model."""

import copy
import inspect
import logging
import math
import tempfile
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

import lightning
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Checkpoint

from ebm.errors import EBMError
from ebm.tensors import seeded
from ebm.training.environment import restoring_signals, without_lightning_chatter
from ebm.training.processes import ProcessGroup, StopRequests, layout
from ebm.training.progress import ProgressBar
from ebm.training.recipe import reading_sigmas
from ebm.training.run import RunModule
from ebm.training.tables import RealProblem

log = logging.getLogger(__name__)

COLLAPSE = 5.0
REFUSED = {
    **dict.fromkeys(
        (
            "max_epochs",
            "min_epochs",
            "min_steps",
            "limit_train_batches",
            "fast_dev_run",
            "overfit_batches",
        ),
        "a run's length is set by trainer.max_steps",
    ),
    **dict.fromkeys(
        ("check_val_every_n_epoch", "limit_val_batches", "num_sanity_val_steps"),
        "validation is set by trainer.val_check_interval",
    ),
    **dict.fromkeys(("enable_checkpointing", "default_root_dir"), "a run is saved in out="),
}


def make_trainer(
    callbacks: Sequence[lightning.Callback] = (),
    enable_progress_bar: bool = False,
    root: str | None = None,
    **options: Any,
) -> lightning.Trainer:
    """The run folder's checkpoints and events, and the progress bar, come from our callbacks."""
    for name in sorted(options.keys() & REFUSED.keys()):
        raise EBMError(f"trainer.{name} cannot be set: {REFUSED[name]}.")
    known = [*inspect.signature(lightning.Trainer).parameters]
    for name in sorted(options.keys() - known):
        hints = [f" Did you mean trainer.{near}?" for near in get_close_matches(name, known, 1)]
        raise EBMError(f"There is no setting trainer.{name}.{''.join(hints)}")
    saves = any(isinstance(callback, Checkpoint) for callback in callbacks)
    options = {"enable_model_summary": False, "logger": False} | layout(options)
    options |= {"enable_checkpointing": saves, "enable_progress_bar": False, "max_epochs": -1}
    options["default_root_dir"] = root
    callbacks = [StopRequests(), *callbacks, *([ProgressBar()] if enable_progress_bar else [])]
    with without_lightning_chatter():
        try:
            trainer = lightning.Trainer(callbacks=callbacks, **options)
        except Exception as error:
            raise EBMError(f"Lightning refused the trainer settings: {error}") from error
    return trainer


def join_processes(trainer: lightning.Trainer) -> ProcessGroup:
    """Start the other processes now, so that rank 0 can share what it prepares."""
    strategy = trainer.strategy
    if trainer.world_size > 1 and strategy.launcher:
        with without_lightning_chatter():
            try:
                strategy.launcher.launch(strategy.setup_environment, trainer=trainer)
            except ValueError as error:
                raise EBMError(f"Cannot start the processes: {error}") from error
    return ProcessGroup(trainer.global_rank, trainer.world_size)


def run(module: RunModule, callbacks: Sequence[lightning.Callback] = (), **options: Any) -> None:
    """Train to the end of the schedule. `options` go to Lightning's Trainer.

    SIGTERM and Ctrl-C raise KeyboardInterrupt, once the callbacks have seen a whole step.
    """
    if module.finished:
        return
    with (
        seeded(module.schedule.seed),
        torch.random.fork_rng(
            range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        ),
        tempfile.TemporaryDirectory() as private,  # under SLURM, Lightning resumes what it finds
        restoring_signals(),
        without_lightning_chatter(),
        torch.enable_grad(),
    ):
        trainer = make_trainer(callbacks, root=private, **options)
        try:
            with module.threads(trainer.strategy.root_device):
                trainer.fit(module)
        except MisconfigurationException as error:
            raise EBMError(f"Lightning refused the trainer settings: {error}") from error
        except SystemExit as stop:  # how Lightning ends on an early signal, even with status 0
            raise KeyboardInterrupt from stop
        except RuntimeError as error:
            if module.processes.size > 1 and "Connection" in str(error):
                raise EBMError("Another process of this run has ended; resume the run.") from error
            raise
    if module.stopping or module.asked_to_stop:
        raise KeyboardInterrupt


def finish(module: RunModule, device: Any = "cpu") -> Any:
    """The model of the best weights. Only an image model is left on `device`."""
    assert module.latest is not None
    if not math.isfinite(module.kept.merit):
        raise EBMError("The validation score was never finite; check the network and the data.")
    lost = module.kept.value - module.latest.value
    if module.best_step == 0 and (
        module.rollbacks or lost > COLLAPSE * module.problem.probe[0].numel() ** 0.5
    ):
        raise EBMError(
            "Training diverged: no step improved on the untrained network. "
            "Try a lower optim.lr, or check the network."
        )
    if module.best_step == 0:
        log.warning("No step improved on the untrained network, so that is the one kept.")
    net = module.averaged.to(device if module.problem.splits.kind == "images" else "cpu")
    latest = [(copy.deepcopy(net), module.latest)] if module.latest != module.kept else []
    net.load_state_dict(module.best_weights)
    problem = module.problem
    if isinstance(problem, RealProblem):
        sigmas, seed = reading_sigmas(module.noise, module.loss), module.schedule.seed
        model: Any = problem.final_model([(net, module.kept), *latest], sigmas, module.ladder, seed)
    else:
        model = problem.model(net, module.kept.sigma, module.ladder)
    problem.calibrate(model)
    return model
