"""log Z by annealed importance sampling (Neal 2001), run in both directions."""

import math

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction
from ebm.distributions.proposal import Proposal, bridge
from ebm.normalizer.estimate import LogZ
from ebm.normalizer.importance import log_mean_weight
from ebm.samplers.chains import Mover, anneal
from ebm.samplers.hmc import HMC
from ebm.samplers.state import Kernel

KERNEL = HMC(leapfrog_steps=6)
TEMPERATURES = (16, 32, 64, 128)
WANTED_SPREAD = 1.5  # the standard error times √chains at which more temperatures are not worth it
LARGEST_STDERR = 0.15


def bennett(forward: Tensor, reverse: Tensor) -> tuple[float, float]:
    """log Z and its standard error, from equally many log weights in each direction.

    Bennett's acceptance ratio solves mean σ(forward − c) = mean σ(reverse + c). Its terms are
    bounded, so one wild weight cannot sway it as it does either direction's own mean.
    """
    low, high = sorted((float(forward.median()), -float(reverse.median())))
    low, high = low - 50, high + 50
    for _ in range(60):
        middle = (low + high) / 2
        terms = (forward - middle).sigmoid(), (reverse + middle).sigmoid()
        low, high = (middle, high) if terms[0].mean() > terms[1].mean() else (low, middle)
    return middle, math.sqrt(sum(float(t.var() / t.mean() ** 2) / len(t) for t in terms))


def by_annealing(
    energy: EnergyFunction,
    proposal: Proposal,
    samples: Tensor,
    chains: int,
    generator: torch.Generator,
    kernel: Kernel = KERNEL,
    moves: int = 1,
) -> LogZ:
    """Double the temperatures until the estimate holds still and the two directions agree.

    Forward annealing errs low on log Z. Reverse annealing, from `samples` back to the proposal,
    errs high; that is a true bound only if the samples are exact.
    """
    samples = samples[torch.arange(chains) % len(samples)]

    def log_weights(path: list[EnergyFunction], x: Tensor) -> Tensor:
        mover = Mover(kernel, generator, size=0.2)
        return anneal(path, x, mover, moves, resampling=False)[1]

    coarse, coarse_error = math.nan, math.nan
    for temperatures in TEMPERATURES:
        path = bridge(proposal, energy, temperatures)
        weights = (
            log_weights(path, proposal.sample(chains, generator)),
            log_weights(path[::-1], samples),
        )
        (forward, forward_error), (inverse, reverse_error) = map(log_mean_weight, weights)
        (value, error), failure = bennett(*weights), None
        if not error < LARGEST_STDERR:
            failure = f"annealing has a standard error of {error:.2f}"
        elif not abs(value - coarse) < 3 * math.hypot(error, coarse_error):
            failure = f"annealing gave {coarse:.3f}, then {value:.3f} at twice the temperatures"
        elif not abs(forward + inverse) < 3 * math.hypot(forward_error, reverse_error):
            failure = f"annealing gave {forward:.3f} forwards and {-inverse:.3f} in reverse"
        diagnostics = {
            "temperatures": temperatures,
            "at_half_the_temperatures": coarse,
            "forward": forward,
            "reverse": -inverse,
        }
        # Only the forward run is free of any flaw in the samples, so its distance counts as error.
        stderr = math.hypot(error, min(abs(value - forward), forward_error, 2 * error))
        if failure is None and error * math.sqrt(chains) < WANTED_SPREAD:
            break
        coarse, coarse_error = value, error
    return LogZ(value, stderr, "annealing", failure, diagnostics)
