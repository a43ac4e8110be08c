"""The loop that runs any transition on many chains and tunes its step."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction
from ebm.derivatives import energy as value_of
from ebm.errors import EBMError
from ebm.operations import Bound, flattened
from ebm.samplers.state import Kernel, State
from ebm.tensors import generator_for, uniform_like

# Each chain's step is shortened by a random factor of up to e⁴, afresh at every transition, so that
# narrow regions are entered and left and trajectories are never periodic.
JITTER = 4.0
LARGEST_STEP = 1e12
LONGEST_TEMPERING, MOST_TEMPERINGS = 1 / 24, 600


def jitter(like: Tensor, generator: torch.Generator) -> Tensor:
    return (-JITTER * uniform_like(like, generator) ** 4).exp()[:, None]


class Mover:
    """A kernel with its step size."""

    def __init__(self, kernel: Kernel, generator: torch.Generator, size: float = 0.5) -> None:
        self.kernel, self.generator, self.size = kernel, generator, size
        self.acceptance = math.nan

    def move(self, energy: EnergyFunction, state: State, gain: float = 0.0) -> State:
        """One transition. A positive `gain` then moves the step toward the target acceptance."""
        sizes = self.size * jitter(state.value, self.generator)
        state, accepted = self.kernel.step(energy, state, sizes, self.generator)
        self.acceptance, target = float(accepted.mean()), self.kernel.target_acceptance
        error = (self.acceptance - target) / (1 - target)
        self.size = min(self.size * math.exp(gain * max(error, -1.0)), LARGEST_STEP)
        return state


class Chains(NamedTuple):
    draws: Tensor  # (draws, chains, *shape)
    acceptance: float
    step_size: float


@torch.no_grad()
def run_chains(
    energy: EnergyFunction,
    start: Tensor,
    kernel: Kernel,
    warmup: int = 200,
    draws: int = 1,
    seed: int | torch.Generator | None = None,
    thin: int = 1,
    context: Tensor | None = None,
) -> Chains:
    """Run one chain from each row of `start` (chains, *shape), and keep every `thin`-th state.

    The step is tuned in warm-up and then held fixed. `context` has one row, or one for each chain.
    """
    energy = energy if context is None else Bound(energy, context=context)
    energy, shape, start = flattened(energy, start.shape[1:]), start.shape, start.flatten(1)
    if not isinstance(seed, torch.Generator):
        seed = generator_for(seed, "chains", start.device)
    mover, state = Mover(kernel, seed), State.at(energy, start)
    for step in range(warmup):
        state = mover.move(energy, state, gain=min(1.0, 3 / math.sqrt(step + 1)) / 2)
    kept, accepted = [], 0.0
    for _ in range(draws):
        for _ in range(thin):
            state = mover.move(energy, state)
            accepted += mover.acceptance / (draws * thin)
        kept.append(state.x)
    return Chains(torch.stack(kept).view(-1, *shape), accepted, mover.size)


def effective_size(log_weights: Tensor) -> float:
    """How many unweighted draws the weighted ones are worth: (Σw)² / Σw²."""
    return float(1 / log_weights.double().softmax(0).square().sum())


def resample(log_weights: Tensor, n: int, generator: torch.Generator) -> Tensor:
    """Indices of n draws by systematic resampling, in random order."""
    if not log_weights.max().isfinite():
        raise EBMError("The energy is not finite where the sampler starts; the model is broken.")
    cumulative = log_weights.double().softmax(0).cumsum(0)
    order = torch.randperm(n, generator=generator, device=cumulative.device)
    points = (order + uniform_like(cumulative[0], generator)) / n
    return torch.searchsorted(cumulative, points).clamp(max=len(cumulative) - 1)


def anneal(
    path: Iterable[EnergyFunction], x: Tensor, mover: Mover, moves: int, resampling: bool
) -> tuple[State, Tensor]:
    """Carry draws from the first energy of `path` to its last; return them with their log weights.

    Without resampling, the mean weight estimates Z_last / Z_first.
    """
    first, *rest = path
    state = State.at(first, x)
    log_weights = torch.zeros_like(state.value, dtype=torch.float64)
    for energy in rest:
        previous, state = state.value, State.at(energy, state.x)
        log_weights += (previous - state.value).nan_to_num(nan=-math.inf, neginf=-math.inf)
        if resampling and effective_size(log_weights) < 0.6 * len(x):
            state = state.take(resample(log_weights, len(x), mover.generator))
            log_weights.zero_()
        for _ in range(moves):
            state = mover.move(energy, state, gain=0.3)
    return state, log_weights


def temper(path: Callable[[float], EnergyFunction], x: Tensor, mover: Mover, moves: int) -> Tensor:
    """Carry draws of `path(0)` to `path(1)`, in steps as long as their weights allow."""
    state, t, step = State.at(path(0.0), x), 0.0, LONGEST_TEMPERING
    for _ in range(MOST_TEMPERINGS):
        ahead = min(1.0, t + step)
        log_weights = (state.value - value_of(path(ahead), state.x)).double()
        log_weights = log_weights.nan_to_num(nan=-math.inf, neginf=-math.inf)
        if effective_size(log_weights) < 0.7 * log_weights.isfinite().sum() and step > 1e-12:
            step /= 3
            continue
        t, step, energy = ahead, min(2 * step, LONGEST_TEMPERING), path(ahead)
        state = State.at(energy, state.x[resample(log_weights, len(x), mover.generator)])
        for _ in range(moves):
            state = mover.move(energy, state, gain=0.5)
        if t == 1:
            return state.x
    raise EBMError("Annealing does not settle on this energy; it may not be integrable.")
