"""From what the user chose, and the data, to a module that is ready to train."""

import copy
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

from torch import nn

from ebm import catalog
from ebm.arguments import wanted
from ebm.data.images import ImageSplits
from ebm.data.splits import Splits
from ebm.data.targets import TargetSplits
from ebm.errors import EBMError
from ebm.losses import DenoisingScoreMatching
from ebm.losses.noise import FixedNoise, Noise, NoiseLadder, NoNoise
from ebm.losses.objective import Objective
from ebm.nets import MLP, Conv, built_in, make_network
from ebm.nets.conditional import Encoded
from ebm.nets.inspection import check_network
from ebm.tensors import is_count, seeded
from ebm.training import fit
from ebm.training.acceleration import FastPath, choose_path, has_bfloat16
from ebm.training.conditional import ClassificationProblem, RegressionProblem, RegressionRun
from ebm.training.images import ImageProblem
from ebm.training.problem import Conditioned, Problem
from ebm.training.processes import ProcessGroup
from ebm.training.ranked import RankedRun
from ebm.training.recipe import Optimization, Recipe
from ebm.training.run import RunModule, Schedule
from ebm.training.tables import BinaryProblem, RealProblem

log = logging.getLogger(__name__)

MOST_STEPS_BETWEEN_VALIDATIONS = 1000
TRIAL_SIGMAS, TRIAL_STEPS = (0.4, 0.2, 0.1, 0.05, 0.025), 1000
# For each kind of data: its problem, its default model and loss, and what to call it.
KINDS: dict[str, tuple[Any, str, str, str]] = {
    "real": (RealProblem, "mlp", "ssm", "a table with columns of more than two values"),
    "binary": (BinaryProblem, "mlp", "ratio", "a table whose every column has two values"),
    "images": (ImageProblem, "conv", "dsm", "images"),
    "regression": (RegressionProblem, "mixture", "dsm", "numeric targets"),
    "classification": (ClassificationProblem, "logits", "cross_entropy", "a target category"),
}


@dataclass(frozen=True)
class Plan:
    """Whatever is omitted follows from the data. A given network or loss is only copied."""

    model: Any = None  # a module, or a function that builds one
    arguments: Mapping[str, Any] = field(default_factory=dict)
    loss: Objective | None = None
    noise: Noise | None = None
    transform: str = "auto"
    optimization: Optimization = field(default_factory=Optimization)
    seed: int = 0
    max_steps: int | None = None
    val_check_interval: int | None = None
    rough: bool = False  # a quicker recipe, for ranking rows
    device: str = "cpu"  # its type
    precision: Any = None
    compile: bool | None = None
    contrastive: float = 1.0  # scales any auxiliary terms
    anchor: bool | None = None  # whether to blend with mixtures; by default, without `max_steps`

    def __post_init__(self) -> None:
        for name in ("max_steps", "val_check_interval"):
            count = getattr(self, name)
            if count is not None and not is_count(count):
                raise EBMError(f"{name} must be a positive number of steps, not {count!r}.")
        if not (isinstance(self.contrastive, Real) and 0 <= self.contrastive < math.inf):
            raise EBMError(f"contrastive must be a weight of 0 or more, not {self.contrastive!r}.")

    def recipe_for(self, problem: Problem) -> Recipe:
        return problem.recipe.rough() if self.rough else problem.recipe

    @property
    def anchors(self) -> bool:
        return self.max_steps is None if self.anchor is None else bool(self.anchor)


def build(
    splits: Splits | ImageSplits | TargetSplits,
    plan: Plan,
    preprocessing: Any = None,
    processes: ProcessGroup | None = None,
) -> RunModule:
    """`preprocessing` is a stored run's, from `checkpoint.preprocessing_from`."""
    processes, (kind, model_name, _, _) = processes or ProcessGroup(), KINDS[splits.kind]
    model = built_in()[model_name] if plan.model is None else plan.model
    # Where the built-in network climbs a ladder, denoising fits as well or better, and is quicker.
    denoises = kind is RealProblem and model is MLP and isinstance(plan.noise, NoiseLadder | None)
    loss = _suitable_loss(
        plan.loss or (DenoisingScoreMatching() if denoises else None), splits.kind
    )
    noise = _suitable_noise(plan.noise, loss, model, splits.kind)
    if kind not in (RealProblem, RegressionProblem) and plan.transform not in ("auto", "none"):
        raise EBMError(f"transform={plan.transform} does not apply to {KINDS[splits.kind][3]}.")
    if kind not in (RealProblem, RegressionProblem) and plan.contrastive != Plan.contrastive:
        raise EBMError(f"contrastive does not apply to {KINDS[splits.kind][3]}.")
    transform = plan.transform
    if transform == "auto" and "bounded" not in loss.suits:
        transform = getattr(model, "transform_kind", transform)
    preprocessing = preprocessing or processes.share(
        lambda: kind.preprocess(splits, loss, transform, plan.seed)
    )
    problem: Problem = kind(splits, preprocessing)
    if isinstance(problem, RealProblem):
        # Mixtures would break a symmetry, and muddy the results of a network of the user's own.
        problem.blends = plan.anchors and isinstance(noise, NoiseLadder) and not problem.shape
    net, derivatives = _network(problem, model, plan, loss)
    if isinstance(problem, RealProblem):
        problem.blends &= type(net) is MLP
    schedule = _schedule(problem, net, plan, loss)
    loss = problem.fitted_loss(loss, schedule.batch_size)
    if isinstance(noise, NoiseLadder) and not wanted(net).sigma:
        lacking = (
            f"{type(net).__name__} takes no sigma, so it cannot learn a ladder of noise levels"
        )
        if kind is ImageProblem:
            raise EBMError(f"{lacking}, which images need. Write forward(self, x, sigma).")
        log.info("%s.", lacking)
        noise = FixedNoise()
    if isinstance(noise, NoiseLadder):
        noise = problem.ladder(noise)
    if isinstance(noise, FixedNoise) and noise.sigma is None:
        noise = processes.share(lambda: _best_fixed_noise(problem, net, loss, schedule))
        log.info("Training at one sigma, %g, chosen on validation rows.", noise.sigma)
    path = choose_path(net, loss, noise, schedule.steps, plan.device, plan.precision, plan.compile)
    size = sum(parameter.numel() for parameter in net.parameters())
    log.info(
        "%s with %s: %d parameters, %d steps of %d rows; derivatives by %s, %s.",
        *(type(net).__name__, type(loss).__name__, size, schedule.steps, schedule.batch_size),
        *(derivatives, path),
    )
    parts = problem, net, loss, noise, schedule, path, processes
    if kind is RegressionProblem:
        return RegressionRun(*parts, contrastive_weight=plan.contrastive)
    if weight := plan.contrastive * problem.recipe.ranking:
        return RankedRun(*parts, contrastive_weight=weight)
    return RunModule(*parts)


def _suitable_loss(loss: Objective | None, kind: str) -> Objective:
    _, _, default, described = KINDS[kind]
    if loss is None:
        return catalog.named("loss", default)()
    if not isinstance(loss, Objective):
        raise EBMError(f"The loss must be an object from ebm.losses, not {type(loss).__name__}.")
    if kind not in loss.suits and not (kind == "real" and "bounded" in loss.suits):
        name = catalog.name_of("loss", loss) or type(loss).__name__
        raise EBMError(f"loss={name} does not suit {described}; use loss={default}.")
    return copy.deepcopy(loss)


def _suitable_noise(noise: Noise | None, loss: Objective, model: Any, kind: str) -> Noise:
    if noise is None:
        suits = loss.takes_noise and getattr(model, "takes_noise", True)
        return NoiseLadder() if suits or kind == "images" else NoNoise()
    if not loss.takes_noise and not isinstance(noise, NoNoise):
        raise EBMError(f"{type(loss).__name__} trains on the rows as they are; use noise=none.")
    if kind == "images" and not isinstance(noise, NoiseLadder):
        raise EBMError("Images are sampled and scored down a ladder of noise; use noise=ladder.")
    return noise


def _network(problem: Problem, model: Any, plan: Plan, loss: Objective) -> tuple[nn.Module, str]:
    recipe = plan.recipe_for(problem)
    arguments = {**(recipe.mlp if model is MLP else {}), **plan.arguments}
    size, context = 0, None
    if isinstance(problem, Conditioned):
        size, context = problem.context_size, problem.probe_context
        arguments = problem.sizes(model) | arguments
    with seeded(plan.seed):
        if isinstance(model, nn.Module):
            net = copy.deepcopy(model)
        else:
            net = make_network(model, problem.probe.shape[1:], arguments, size)
        if size and not wanted(net).context:
            raise EBMError(
                f"{type(net).__name__} takes no context, so it cannot be conditional. "
                "Write forward(self, x, sigma, context)."
            )
        probe = problem.probe.to(next(net.parameters(), problem.probe))
        return net, check_network(net, probe, loss.needs_curvature, context)


def _schedule(problem: Problem, net: nn.Module, plan: Plan, loss: Objective) -> Schedule:
    recipe, asked = plan.recipe_for(problem), plan.optimization
    members = net.members if isinstance(net, MLP | Encoded) else 1
    batch_size = asked.batch_size or recipe.member_batch * members
    # A convolution's curvature costs a sweep for every direction, and so for every pixel.
    cost = problem.probe[0].numel() / 4 if isinstance(net, Conv) and loss.takes_axes else 1
    slow = plan.device == "cpu" and not has_bfloat16("cpu")
    usual = min(recipe.steps, recipe.most_slow_steps) if slow else recipe.steps
    steps = plan.max_steps or math.ceil(usual / cost)
    interval = plan.val_check_interval or max(25, math.ceil(steps / recipe.validations))
    return Schedule(
        int(steps),
        math.ceil(batch_size / (2 * members)) * 2 * members,  # whole ±z pairs for every member
        asked.lr or recipe.lr,
        recipe.weight_decay if asked.weight_decay is None else asked.weight_decay,
        min(interval, MOST_STEPS_BETWEEN_VALIDATIONS),
        plan.seed,
        recipe.soap,
    )


def _best_fixed_noise(
    problem: Any, net: nn.Module, loss: Objective, schedule: Schedule
) -> FixedNoise:
    """Short trials, from much noise to little, until validation likelihood stops improving."""
    steps = min(TRIAL_STEPS, math.ceil(schedule.steps / 2))
    short = replace(schedule, steps=steps, steps_between_validations=steps)
    spread = float(problem.wall.scale.mean())
    best, best_merit = FixedNoise(), -math.inf
    for sigma in TRIAL_SIGMAS:
        noise = FixedNoise(round(sigma * spread, 2 - math.floor(math.log10(sigma * spread))))
        trial = RunModule(
            problem, copy.deepcopy(net), loss, noise, short, FastPath(), ProcessGroup()
        )
        fit.run(trial, accelerator="cpu")
        assert trial.latest is not None
        if best.sigma is not None and trial.latest.merit <= best_merit:
            break
        best, best_merit = noise, trial.latest.merit
    return best
