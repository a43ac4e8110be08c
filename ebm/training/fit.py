"""From a prepared problem to a density."""

import copy
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import lightning
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import nn

from ebm.density import Density
from ebm.derivatives import takes_sigma
from ebm.errors import EBMError
from ebm.losses.noise import FixedNoise, Noise, NoiseLadder
from ebm.losses.objective import Objective
from ebm.nets import MLP, make_network
from ebm.nets.anchored import Anchored
from ebm.nets.inspection import check_network
from ebm.training.module import EnergyModule, Schedule
from ebm.training.problem import Problem
from ebm.training.progress import ProgressBar
from ebm.training.recipe import Optimization, Recipe, noise_floor
from ebm.training.validation import Validator

log = logging.getLogger(__name__)

VALIDATIONS, MOST_STEPS_BETWEEN_VALIDATIONS = 16, 1000
TRIAL_SIGMAS, TRIAL_STEPS = (0.4, 0.2, 0.1, 0.05, 0.025), 1000
FINAL_DRAWS = 30_000
CLEAR_LEAD = 0.05


def build(
    problem: Problem,
    model: nn.Module | Callable[..., nn.Module],
    arguments: Mapping[str, Any],
    loss: Objective,
    noise: Noise,
    optimization: Optimization,
    seed: int,
    max_steps: int | None = None,
    val_check_interval: int | None = None,
    most_default_steps: float = math.inf,
) -> EnergyModule:
    """Fill in every omitted setting from the data. A given network is copied, never changed."""
    for name, count in (("max_steps", max_steps), ("val_check_interval", val_check_interval)):
        if count is not None and not (isinstance(count, int) and count > 0):
            raise EBMError(f"{name} must be a positive number of steps, not {count!r}.")
    rows, dim = problem.y.shape
    recipe = Recipe.for_shape(rows, dim)
    if model is MLP:
        arguments = {
            "width": recipe.width,
            "depth": recipe.depth,
            "members": recipe.members,
            **arguments,
        }
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        net = (
            copy.deepcopy(model)
            if isinstance(model, nn.Module)
            else make_network(model, dim, arguments)
        )
        probe = problem.y[:8].to(next(net.parameters(), problem.y))
        path = check_network(net, probe, loss.needs_curvature)
    members = net.members if isinstance(net, MLP) else 1
    batch_size = optimization.batch_size or recipe.member_batch * members
    steps = max_steps or int(min(recipe.steps, most_default_steps))
    decay = optimization.weight_decay
    schedule = Schedule(
        steps,
        math.ceil(batch_size / (2 * members)) * 2 * members,  # whole ±z pairs for every member
        optimization.lr,
        recipe.weight_decay if decay is None else decay,
        min(
            val_check_interval or max(25, math.ceil(steps / VALIDATIONS)),
            MOST_STEPS_BETWEEN_VALIDATIONS,
        ),
        seed,
    )
    if isinstance(noise, NoiseLadder) and not takes_sigma(net):
        log.info(
            "%s takes no sigma, so it cannot learn a ladder of noise levels.", type(net).__name__
        )
        noise = FixedNoise()
    if isinstance(noise, NoiseLadder) and noise.sigma_min is None:
        noise = replace(noise, sigma_min=min(noise_floor(problem.guide), noise.sigma_max / 2))
    if isinstance(noise, FixedNoise) and noise.sigma is None:
        noise = _best_fixed_noise(problem, net, loss, schedule)
        log.info("Training at one sigma, %g, chosen on validation rows.", noise.sigma)
    size = sum(parameter.numel() for parameter in net.parameters())
    log.info(
        "%s: %d parameters, derivatives by %s, %d steps of %d rows, transform %s.",
        *(type(net).__name__, size, path, steps, schedule.batch_size, problem.transform.kind),
    )
    return EnergyModule(problem, net, loss, noise, schedule)


def _best_fixed_noise(
    problem: Problem, net: nn.Module, loss: Objective, schedule: Schedule
) -> FixedNoise:
    """Short trials, from much noise to little, until validation likelihood stops improving."""
    steps = min(TRIAL_STEPS, math.ceil(schedule.steps / 2))
    short = replace(schedule, steps=steps, steps_between_validations=steps)
    spread = float(problem.wall.scale.mean())
    best, best_merit = FixedNoise(), -math.inf
    for sigma in TRIAL_SIGMAS:
        noise = FixedNoise(round(sigma * spread, 2 - math.floor(math.log10(sigma * spread))))
        trial = EnergyModule(problem, copy.deepcopy(net), loss, noise, short)
        run(trial, accelerator="cpu")
        assert trial.latest is not None
        if best.sigma is not None and trial.latest.merit <= best_merit:
            break
        best, best_merit = noise, trial.latest.merit
    return best


@contextmanager
def _without_lightning_chatter() -> Iterator[None]:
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


def make_trainer(
    callbacks: Sequence[lightning.Callback] = (), enable_progress_bar: bool = False, **options: Any
) -> lightning.Trainer:
    """Logging, checkpoints and the progress bar are this package's own callbacks."""
    fixed = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    for name in options.keys() & {*fixed, "max_epochs", "min_epochs", "limit_train_batches"}:
        raise EBMError(f"trainer.{name} cannot be set. A run's length is set by trainer.max_steps.")
    options = {"devices": 1, "enable_model_summary": False} | options | fixed | {"max_epochs": 1}
    callbacks = [*callbacks, *[ProgressBar()] * enable_progress_bar]
    with _without_lightning_chatter():
        try:
            trainer = lightning.Trainer(callbacks=callbacks, **options)
        except Exception as error:
            raise EBMError(f"Lightning refused the trainer settings: {error}") from error
    if trainer.world_size > 1:
        raise EBMError("Training on several devices is not supported; set trainer.devices=1.")
    return trainer


def run(module: EnergyModule, callbacks: Sequence[lightning.Callback] = (), **options: Any) -> None:
    """Train to the end of the schedule. `options` go to Lightning's Trainer."""
    if not module.finished:
        trainer = make_trainer(callbacks, **options)
        with _without_lightning_chatter(), torch.random.fork_rng(devices=[]), torch.enable_grad():
            try:
                trainer.fit(module)
            except MisconfigurationException as error:
                raise EBMError(f"Lightning refused the trainer settings: {error}") from error
            except (
                SystemExit
            ) as stop:  # how Lightning ends on SIGTERM or Ctrl-C, even with status 0
                raise KeyboardInterrupt from stop
    if not module.validation_due:  # stopped early, as by trainer.max_time
        module.validate()


def _or_anchored(module: EnergyModule) -> EnergyModule:
    """If the data really are a few Gaussians, no network learnt from scratch will match a mixture.

    Where validation says so, train a second that starts from the guide, and keep the better.
    """
    net, guide, rows = module.net, module.problem.guide, module.validator
    lead = rows.guide_log_likelihood() - module.verdict.log_likelihood
    if type(net) is not MLP or module.top_sigma is None or not lead > CLEAR_LEAD:
        return module
    log.info("A mixture leads by %.2f nats, so a second network starts from it.", lead)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(module.schedule.seed)
        anchored = Anchored(components=len(guide.weights), **net.arguments)
    anchored.anchor(guide.weights, guide.means, guide.covariances)
    steps = math.ceil(module.schedule.steps / 8)
    short = replace(module.schedule, steps=steps, steps_between_validations=math.ceil(steps / 4))
    second = EnergyModule(module.problem, anchored, module.loss, module.noise, short)
    run(second, accelerator="cpu")
    return max(module, second, key=lambda each: each.verdict.merit)


def finish(module: EnergyModule, anchor: bool = False) -> Density:
    """The best weights at their best σ, with p-values calibrated on the test rows."""
    module = _or_anchored(module) if anchor else module
    problem, seed, net = module.problem, module.schedule.seed, module.averaged.cpu()
    if not math.isfinite(module.verdict.merit):
        raise EBMError(
            "The validation likelihood was never finite; check the network and the data."
        )
    net.load_state_dict(module.best_weights)
    sigma, sigmas = module.verdict.sigma, module.reading_sigmas()
    if len(sigmas) > 1:
        sigma = Validator(problem, sigmas, FINAL_DRAWS, seed)(net, sigma).sigma
    density = problem.density(net, sigma, module.top_sigma)
    splits = problem.splits
    if len(splits.test):
        density.calibrate(torch.cat([splits.val.values, splits.train.values]), splits.test.values)
    return density
