"""The one LightningModule, for every network, loss and kind of noise."""

import copy
from dataclasses import dataclass
from typing import Any

import lightning
import torch
from torch import Tensor, nn

from ebm.checkpoint import plain
from ebm.errors import EBMError
from ebm.losses.noise import FixedNoise, Noise, NoiseLadder
from ebm.losses.objective import Objective
from ebm.training.problem import Problem
from ebm.training.validation import Validator, Verdict

WARM_UP_STEPS, DECAY_SHARE, LARGEST_GRADIENT = 100, 0.7, 1.0
AVERAGED_SHARE = 0.05  # the average covers about this share of the steps so far
STEPS_BETWEEN_AVERAGES = 4
VALIDATION_DRAWS = 6000
TICKETS = 2**48
PATIENCE, CLEAR_DECLINE = 0.25, 0.1  # a share of the schedule; nats
# The ladder is read at one of these multiples of its lowest σ: more blur regularises a small table.
READING_LEVELS = (0.5, 1.0, 1.6, 2.5, 4.0, 6.3, 10.0, 16.0, 25.0, 40.0)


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
    """A "batch" is a step number: rows and noise are drawn from the seed, the step and the rank.

    That avoids a DataLoader's cost, keeps the rows on the device, and lets a run resume exactly.
    """

    def __init__(
        self, problem: Problem, net: nn.Module, loss: Objective, noise: Noise, schedule: Schedule
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.problem, self.loss, self.noise, self.schedule = problem, loss, noise, schedule
        self.net, self.averaged = net.train(), copy.deepcopy(net).eval().requires_grad_(False)
        self.validator = Validator(problem, self.reading_sigmas(), VALIDATION_DRAWS, schedule.seed)
        self.steps_done = 0
        self.latest: Verdict | None = None
        self.best: Verdict | None = None
        self.best_step = 0
        self.best_weights: dict[str, Tensor] = {}
        self.history: list[tuple[int, float]] = []
        self.terms: dict[str, Tensor] = {}
        self._optimizer_state: dict[str, Any] | None = None

    @property
    def top_sigma(self) -> float | None:
        return self.noise.sigma_max if isinstance(self.noise, NoiseLadder) else None

    def reading_sigmas(self) -> list[float]:
        if isinstance(self.noise, NoiseLadder):
            assert self.noise.sigma_min is not None
            sigmas = [self.noise.sigma_min * multiple for multiple in READING_LEVELS]
            return [sigma for sigma in sigmas if sigma < self.noise.sigma_max]
        holder = self.noise if isinstance(self.noise, FixedNoise) else self.loss
        return [getattr(holder, "sigma", 0.0)]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        matrices: list[Tensor] = []
        others: list[Tensor] = []
        for name, parameter in self.net.named_parameters():
            (matrices if parameter.ndim > 1 and "bias" not in name else others).append(parameter)
        groups: list[dict[str, Any]] = [
            {"params": matrices, "weight_decay": self.schedule.weight_decay},
            {"params": others, "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, self.schedule.lr, (0.9, 0.99), fused=True)
        if self._optimizer_state:
            self.optimizer.load_state_dict(self._optimizer_state)
        return self.optimizer

    def train_dataloader(self) -> range:
        return range(self.steps_done, self.schedule.steps)

    def on_train_start(self) -> None:
        self.trained: list[Tensor] = list(self.net.parameters())
        self.averages: list[Tensor] = list(self.averaged.parameters())
        self.rows, weights = self.problem.y.to(self.trained[0]), self.problem.splits.train.weights
        # Integers, since float32 cannot tell many rows apart and some GPUs lack float64.
        self.row_ends = (weights.cumsum(0) / weights.sum() * TICKETS).long()[:-1].to(self.device)
        if self.best is None:
            self.validate()

    def training_step(self, step: int) -> None:
        schedule = self.schedule
        seed = hash((schedule.seed, step, self.global_rank))
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.manual_seed(seed)
        tickets = torch.randint(TICKETS, (schedule.batch_size,), device=self.device)
        rows = self.rows[torch.searchsorted(self.row_ends, tickets)]
        self.terms = self.noise.terms(self.loss, self.net, rows)
        self.optimizer.zero_grad()
        self.manual_backward(torch.stack(list(self.terms.values())).sum())
        self.gradient_norm = nn.utils.clip_grad_norm_(self.trained, LARGEST_GRADIENT, foreach=True)
        for group in self.optimizer.param_groups:
            group["lr"] = schedule.rate(step)
        self.optimizer.step()
        self.steps_done = step + 1
        if self.steps_done % STEPS_BETWEEN_AVERAGES == 0 or self.validation_due:
            self._average()
        if self.validation_due:
            self.validate()
            self.trainer.should_stop |= self.finished

    @property
    def verdict(self) -> Verdict:
        """On the best weights so far."""
        assert self.best is not None
        return self.best

    @property
    def finished(self) -> bool:
        """At the end of the schedule, or well past the best step and clearly overfitting."""
        if self.steps_done >= self.schedule.steps or self.latest is None:
            return self.latest is not None
        waited = self.steps_done - self.best_step >= PATIENCE * self.schedule.steps
        return waited and self.latest.merit < self.verdict.merit - CLEAR_DECLINE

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
        if not all(
            value.isfinite().all() for value in (*self.net.parameters(), *self.terms.values())
        ):
            raise EBMError(
                f"Training diverged: the loss was NaN or infinite by step {self.steps_done}. "
                "Try a lower optim.lr, or check the network."
            )
        self.latest = self.validator(self.averaged, self.latest.sigma if self.latest else 0.0)
        self.history.append((self.steps_done, self.latest.log_likelihood))
        if self.best is None or self.latest.merit > self.best.merit:
            self.best, self.best_step = self.latest, self.steps_done
            self.best_weights = plain(dict(self.averaged.state_dict()))

    def progress(self) -> dict[str, Any]:
        """All that `restore` needs to carry on exactly."""
        names = ("steps_done", "latest", "best", "best_step", "best_weights", "history")
        state = {"weights": dict(self.state_dict()), "optimizer": self.optimizer.state_dict()}
        return state | {name: getattr(self, name) for name in names}

    def restore(self, progress: dict[str, Any]) -> None:
        self.load_state_dict(progress["weights"])
        self._optimizer_state = progress["optimizer"]
        self.latest, self.best = Verdict(*progress["latest"]), Verdict(*progress["best"])
        self.steps_done, self.best_step = progress["steps_done"], progress["best_step"]
        self.best_weights, self.history = progress["best_weights"], progress["history"]
