"""The one LightningModule, for every kind of data, network, loss and noise."""

import copy
import itertools
import logging
import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import lightning
import torch
from torch import Tensor, nn

from ebm.checkpoint import Model, plain
from ebm.errors import EBMError
from ebm.losses.noise import FixedNoise, Noise, NoiseLadder
from ebm.losses.objective import Objective
from ebm.training.acceleration import MIXED, Path, Replayed
from ebm.training.optimizer import Optimizer
from ebm.training.problem import Judge, Problem, Verdict
from ebm.training.team import Team

log = logging.getLogger(__name__)

WARM_UP_STEPS, DECAY_SHARE = 100, 0.7
AVERAGED_SHARE = 0.05  # the average covers about this share of the steps so far
STEPS_BETWEEN_AVERAGES = 4
PATIENCE, CLEAR_DECLINE = 0.25, 0.1  # a share of the schedule; nats or decibels
MOST_ROLLBACKS, SLOWING = 3, 0.3
# The ladder is read at one of these multiples of its lowest σ: more blur regularises a small table.
READING_LEVELS = (0.5, 1.0, 1.6, 2.5, 4.0, 6.3, 10.0, 16.0, 25.0, 40.0)
PROGRESS = ("steps_done", "latest", "best", "best_step", "best_weights", "history", "rollbacks")


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch_size: int
    lr: float
    weight_decay: float
    steps_between_validations: int
    seed: int

    def rate(self, step: int) -> float:
        warming = (step + 1) / min(WARM_UP_STEPS, self.steps / 10 + 1)
        return self.lr * min(1.0, warming) * min(1.0, (1 - step / self.steps) / DECAY_SHARE)


class EnergyModule(lightning.LightningModule):
    """A "batch" is a short range of steps; rows and noise come from the seed, step and rank.

    That spreads Lightning's cost a batch, needs no DataLoader, and lets a run resume exactly.
    """

    def __init__(
        self,
        problem: Problem,
        net: nn.Module,
        loss: Objective,
        noise: Noise,
        schedule: Schedule,
        path: Path,
        team: Team,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.problem, self.noise, self.schedule = problem, noise, schedule
        self.path, self.team, self.stride = path, team, 10
        self.net, self.averaged = net.train(), copy.deepcopy(net).eval().requires_grad_(False)
        self.loss = loss
        self.steps_done = self.best_step = self.rollbacks = 0
        self.asked_to_stop = self.stopping = False
        self.latest: Verdict | None = None
        self.best: Verdict | None = None
        self.best_weights: dict[str, Tensor] = {}
        self.history: list[tuple[int, float]] = []
        self.terms: dict[str, Tensor] = {}
        self._optimizer_state: dict[str, Any] | None = None

    @property
    def ladder(self) -> NoiseLadder | None:
        return self.noise if isinstance(self.noise, NoiseLadder) else None

    def reading_sigmas(self) -> list[float]:
        if self.ladder:
            low, high = self.ladder.ends
            return [low * multiple for multiple in READING_LEVELS if low * multiple < high]
        holder = self.noise if isinstance(self.noise, FixedNoise) else self.loss
        return [getattr(holder, "sigma", 0.0)]

    @cached_property
    def judge(self) -> Judge:
        return self.problem.judge(self.reading_sigmas(), self.schedule.seed)

    def latest_model(self) -> Model:
        assert self.latest is not None
        return self.problem.model(self.averaged, self.latest.sigma, self.ladder)

    def configure_optimizers(self) -> None:
        """Lightning gets none: a step must not wait for the device, or for its hooks."""

    def train_dataloader(self) -> Any:
        schedule, start = self.schedule, self.steps_done
        ends = {*range(0, schedule.steps, self.stride), start, schedule.steps}
        ends |= {*range(0, schedule.steps, schedule.steps_between_validations)}
        return iter(list(itertools.pairwise(sorted(end for end in ends if end >= start))))

    def on_fit_start(self) -> None:
        self.optimizer = Optimizer(self.net, self.loss, self.schedule.weight_decay, self.team)
        self.optimizer.restore(self._optimizer_state)
        self.trained: list[Tensor] = list(self.net.parameters())
        self.averages: list[Tensor] = list(self.averaged.parameters())
        self.feed = self.problem.feed(self.trained[0].detach(), self.schedule.seed, self.team)
        terms = partial(self.noise.terms, self.loss, self.net)
        self._terms = torch.compile(terms, dynamic=False) if self.path.compile else terms
        self._learn = Replayed(self._differentiate) if self.path.replay else self._differentiate
        if self.best is None:
            self.validate()

    def on_train_end(self) -> None:
        if not self.stopping and self.history[-1][0] < self.steps_done:  # as by trainer.max_time
            self.validate()

    def transfer_batch_to_device(self, batch: Any, *_: Any, **__: Any) -> Any:
        return batch

    def training_step(self, steps: tuple[int, int]) -> None:
        for step in range(*steps):
            self.step(step)
            if self.asked_to_stop and self.team.size == 1:
                break
        self.stopping = any(self.team.gather(self.asked_to_stop))
        if self.validation_due:
            self.validate()
        self.trainer.should_stop |= self.stopping or self.finished

    @property
    def rate(self) -> float:
        return self.schedule.rate(self.steps_done) * SLOWING**self.rollbacks

    def _differentiate(self, rows: Tensor) -> dict[str, Tensor]:
        mixed = self.path.precision == MIXED
        with torch.autocast(rows.device.type, torch.bfloat16, mixed, cache_enabled=False):
            terms = self._terms(rows)
        first, *others = terms.values()
        self.optimizer.differentiate(sum(others, first))
        return {name: term.detach() for name, term in terms.items()}

    def step(self, step: int) -> None:
        seed, device = hash((self.schedule.seed, step, self.team.rank)), self.device.type
        torch.default_generator.manual_seed(seed)
        if device != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        rows = self.feed.draw(step, self.schedule.batch_size)
        self.terms = self._learn(rows)
        self.optimizer.step(self.rate)
        self.steps_done = step + 1
        if self.steps_done % STEPS_BETWEEN_AVERAGES == 0 or self.validation_due:
            self._average()

    @property
    def verdict(self) -> Verdict:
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
        return (
            waited and self.best_step > 0 and self.latest.merit < self.verdict.merit - CLEAR_DECLINE
        )

    @property
    def validation_due(self) -> bool:
        done, schedule = self.steps_done, self.schedule
        return done % schedule.steps_between_validations == 0 or done == schedule.steps

    @torch.no_grad()
    def _average(self) -> None:
        share = min(1.0, STEPS_BETWEEN_AVERAGES / (AVERAGED_SHARE * self.steps_done))
        torch._foreach_lerp_(self.averages, self.trained, share)
        for average, buffer in zip(self.averaged.buffers(), self.net.buffers(), strict=True):
            average.copy_(buffer)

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
        verdict = self.team.share(lambda: self.judge(self.averaged, near))
        if self.best is not None and not math.isfinite(verdict.merit):
            return self._roll_back("the validation score was NaN or infinite")
        self.latest = verdict
        self.history.append((self.steps_done, verdict.value))
        if self.best is None or verdict.merit > self.best.merit:
            self.best, self.best_step = verdict, self.steps_done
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
        self.optimizer.restore(None)
        self.latest = self.verdict
        self.history.append((self.steps_done, self.verdict.value))

    def progress(self) -> dict[str, Any]:
        """All that `restore` needs to carry on exactly. Every rank must call it."""
        state = {
            "weights": dict(self.state_dict()),
            "optimizer": self.optimizer.state(),
            "losses": self.team.gather(plain(dict(self.loss.state_dict()))),  # each has its chains
        }
        return state | {name: getattr(self, name) for name in PROGRESS}

    def restore(self, progress: dict[str, Any]) -> None:
        self.load_state_dict(progress["weights"])
        self.loss.load_state_dict(progress["losses"][self.team.rank % len(progress["losses"])])
        self._optimizer_state = progress["optimizer"]
        for name in PROGRESS:
            setattr(self, name, progress[name])
        self.latest, self.best = Verdict(*progress["latest"]), Verdict(*progress["best"])
