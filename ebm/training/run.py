"""A whole run: steps fed from a `Problem`, validation, rollbacks and exact resumption."""

import itertools
import logging
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ebm.checkpoint import Model, plain
from ebm.errors import EBMError
from ebm.losses.noise import Noise, NoiseLadder
from ebm.losses.objective import Objective
from ebm.tensors import reseed
from ebm.training.acceleration import MIXED, FastPath, Replayed
from ebm.training.module import STEPS_BETWEEN_AVERAGES, EnergyModule
from ebm.training.optimizer import Optimizer, rate_factor
from ebm.training.problem import Problem, Validation, Validator
from ebm.training.processes import ProcessGroup
from ebm.training.recipe import reading_sigmas

log = logging.getLogger(__name__)

PATIENCE, CLEAR_DECLINE = 0.25, 0.1  # a share of the schedule; nats or decibels
MOST_ROLLBACKS, SLOWING = 3, 0.3
PROGRESS = ("steps_done", "latest", "best", "best_step", "best_weights", "history", "rollbacks")


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch_size: int
    lr: float
    weight_decay: float
    steps_between_validations: int
    seed: int
    soap: bool = False


class RunModule(EnergyModule):
    """The module of `ebm train` and the estimators, which feeds its own steps.

    A "batch" is a short range of steps, whose rows and noise come from the seed, step and rank.
    That spreads Lightning's cost a batch, needs no DataLoader, and lets a run resume exactly. An
    "epoch" runs from one validation to the next.
    """

    def __init__(
        self,
        problem: Problem,
        net: nn.Module,
        loss: Objective,
        noise: Noise,
        schedule: Schedule,
        path: FastPath,
        processes: ProcessGroup,
    ) -> None:
        super().__init__(net, loss, noise, schedule.lr, schedule.weight_decay, seed=schedule.seed)
        self.automatic_optimization = False
        self.averaged.eval()
        self.problem, self.schedule, self._noise = problem, schedule, noise
        self.path, self.processes, self.stride = path, processes, 10
        self.steps_done = self.best_step = self.rollbacks = 0
        self.asked_to_stop = self.stopping = False
        self.is_watched = False  # by a user's callbacks, which read what is logged
        self.latest: Validation | None = None
        self.best: Validation | None = None
        self.best_weights: dict[str, Tensor] = {}
        self.history: list[tuple[int, float]] = []
        self.last_terms: dict[str, Tensor] = {}
        self._optimizer_state: dict[str, Any] | None = None

    def train(self, mode: bool = True) -> "RunModule":
        """The average stays in evaluation mode, since it is validated between steps."""
        super().train(mode)
        self.averaged.eval()
        return self

    @property
    def ladder(self) -> NoiseLadder | None:
        return self.noise if isinstance(self.noise, NoiseLadder) else None

    @property
    def noise(self) -> Noise:
        return self._noise

    @cached_property
    def validator(self) -> Validator:
        return self.problem.validator(reading_sigmas(self.noise, self.loss), self.schedule.seed)

    def latest_model(self) -> Model:
        assert self.latest is not None
        return self.problem.model(self.averaged, self.latest.sigma, self.ladder)

    def configure_optimizers(self) -> Optimizer:
        decay, soap = self.schedule.weight_decay, self.schedule.soap
        self.optimizer = Optimizer(self.net, self.loss, self.rate, decay, soap=soap)
        if self._optimizer_state:
            self.optimizer.load_state_dict(self._optimizer_state)
        return self.optimizer

    def threads(self, device: torch.device) -> AbstractContextManager[None]:
        """Entered for the length of training, by a run that shares out its own work."""
        return nullcontext()

    def train_dataloader(self) -> Any:
        return _Strides(self)

    def on_fit_start(self) -> None:
        self._count_steps()
        like = next(self.net.parameters()).detach()
        self.feed = self.problem.feed(like, self.schedule.seed, self.processes)
        self._terms = torch.compile(self.terms, dynamic=False) if self.path.compile else self.terms
        self._learn = Replayed(self._differentiate) if self.path.replay else self._differentiate
        if self.best is None:
            self.validate()

    def on_train_end(self) -> None:
        if not self.stopping and self.history[-1][0] < self.steps_done:  # as by trainer.max_time
            self.validate()

    def transfer_batch_to_device(self, batch: Any, *_: Any, **__: Any) -> Any:
        return batch

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        """Each step has already been averaged."""

    def _count_steps(self) -> None:
        """Set `global_step`. Stepping through Lightning's wrapper would cost more than counting."""
        progress = self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        progress.total.completed = self.steps_done

    def training_step(self, steps: tuple[int, int], batch_idx: int = 0) -> None:  # type: ignore[override]
        for step in range(*steps):
            self.step(step)
            if self.asked_to_stop and self.processes.size == 1:
                break
        self.stopping = any(self.processes.gather(self.asked_to_stop))
        self._count_steps()
        if self.validation_due:
            self.validate()
        if self.is_watched:
            self.log("train/loss", sum(self.last_terms.values()), logger=False, batch_size=1)
            self.log("val/loss", -self.history[-1][1], logger=False, batch_size=1)
        self.trainer.should_stop |= self.stopping or self.finished

    @property
    def rate(self) -> float:
        return (
            self.schedule.lr
            * rate_factor(self.steps_done, self.schedule.steps)
            * SLOWING**self.rollbacks
        )

    def _differentiate(self, rows: Tensor, *context: Tensor) -> dict[str, Tensor]:
        mixed = self.path.precision == MIXED
        with torch.autocast(rows.device.type, torch.bfloat16, mixed, cache_enabled=False):
            terms = self._terms(rows, *context)
        first, *others = terms.values()
        self.optimizer.differentiate(sum(others, first))
        return {name: term.detach() for name, term in terms.items()}

    def step(self, step: int) -> None:
        reseed(hash((self.seed, step, self.processes.rank)), self.device)
        batch = self.feed.draw(step, self.schedule.batch_size)
        self.last_terms = self._learn(*batch) if isinstance(batch, tuple) else self._learn(batch)
        self.processes.average(self.optimizer.gradient)
        self.optimizer.param_groups[0]["lr"] = self.rate
        self.optimizer.update()
        self.steps_done = step + 1
        if self.steps_done % STEPS_BETWEEN_AVERAGES == 0 or self.validation_due:
            self.average(self.steps_done)

    @property
    def kept(self) -> Validation:
        """On the best weights so far."""
        assert self.best is not None
        return self.best

    @property
    def finished(self) -> bool:
        """At the end of the schedule, or well past the best step and clearly overfitting."""
        if self.latest is None or self.steps_done >= self.schedule.steps:
            return self.latest is not None
        waited = self.history[-1][0] - self.best_step >= PATIENCE * self.schedule.steps
        # Before any gain there is nothing to overfit: the first steps may well lead downhill.
        at_most = 2 * self.latest.value - self.latest.merit  # a noisy log Z is no decline
        return waited and self.best_step > 0 and at_most < self.kept.merit - CLEAR_DECLINE

    @property
    def validation_due(self) -> bool:
        done, schedule = self.steps_done, self.schedule
        return done % schedule.steps_between_validations == 0 or done == schedule.steps

    def validate(self) -> None:
        taken = self.steps_done - (self.history[-1][0] if self.history else 0)
        skipped = int(self.optimizer.skipped)
        self.optimizer.skipped.zero_()
        if 2 * skipped > taken:
            return self._roll_back(f"{skipped} of {taken} gradients were NaN or infinite")
        if not all(parameter.isfinite().all() for parameter in self.optimizer.parameters):
            return self._roll_back("the weights were NaN or infinite")
        if skipped:
            log.warning("Skipped %d step(s) whose gradient was NaN or infinite.", skipped)
        near = self.latest.sigma if self.latest else 0.0
        validation = self.processes.share(lambda: self.validator(self.averaged, near))
        if self.best is not None and not math.isfinite(validation.merit):
            return self._roll_back("the validation score was NaN or infinite")
        self.latest = validation
        self.history.append((self.steps_done, validation.value))
        if self.best is None or validation.merit > self.best.merit:
            self.best, self.best_step = validation, self.steps_done
            self.best_weights = plain(dict(self.averaged.state_dict()))

    def _roll_back(self, cause: str) -> None:
        self.rollbacks += 1
        hopeless = self.steps_done == self.schedule.steps and self.best_step == 0
        if self.rollbacks > MOST_ROLLBACKS or hopeless:
            raise EBMError(
                f"Training diverged: {cause} by step {self.steps_done}. "
                "Try a lower optim.lr, or check the network."
            )
        log.warning(
            "At step %d %s. Going back to the weights of step %d, at a lower rate.",
            self.steps_done,
            cause,
            self.best_step,
        )
        for net in (self.net, self.averaged):
            net.load_state_dict(self.best_weights)
        self.optimizer.reset()
        self.latest = self.kept
        self.history.append((self.steps_done, self.kept.value))

    def progress(self) -> dict[str, Any]:
        """All that `restore` needs to carry on exactly. Every rank must call it."""
        state = {
            "weights": {k: v for k, v in self.state_dict().items() if isinstance(v, Tensor)},
            "optimizer": self.optimizer.state_dict(),
            "losses": self.processes.gather(
                plain(dict(self.loss.state_dict()))
            ),  # each has its chains
        }
        return state | {name: getattr(self, name) for name in PROGRESS}

    def restore(self, progress: dict[str, Any]) -> None:
        self.load_state_dict(progress["weights"] | {"_extra_state": self.get_extra_state()})
        self.loss.load_state_dict(progress["losses"][self.processes.rank % len(progress["losses"])])
        self._optimizer_state = progress["optimizer"]
        for name in PROGRESS:
            setattr(self, name, progress[name])
        self.latest, self.best = Validation(*progress["latest"]), Validation(*progress["best"])


@dataclass(frozen=True)
class _Strides:
    """The ranges of steps from wherever the run stands to its next validation."""

    module: RunModule

    def __iter__(self) -> Iterator[tuple[int, int]]:
        schedule, start, stride = self.module.schedule, self.module.steps_done, self.module.stride
        interval = schedule.steps_between_validations
        end = min(schedule.steps, (start // interval + 1) * interval)
        return itertools.pairwise([start, *range((start // stride + 1) * stride, end, stride), end])
