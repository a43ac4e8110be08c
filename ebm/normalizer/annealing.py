"""log Z by annealed importance sampling (Neal 2001), checked from both sides."""

import math

import torch
from torch import Tensor

from ebm.derivatives import Energy
from ebm.normalizer.estimate import LogZ
from ebm.normalizer.importance import log_mean_weight
from ebm.samplers.chains import Mover, anneal
from ebm.samplers.hmc import HMC
from ebm.samplers.proposal import Proposal, bridge

TEMPERATURES = (16, 32, 64, 128, 256)
WANTED_SPREAD = 0.8  # of the weights about their mean of one
LARGEST_STDERR = 0.1


def by_annealing(
    energy: Energy, proposal: Proposal, samples: Tensor, chains: int, generator: torch.Generator
) -> LogZ:
    """Double the temperatures until the estimate holds still and reverse annealing agrees.

    Forward annealing errs low on log Z. Reverse annealing, from `samples` back to the proposal,
    errs high; that is a true bound only if the samples are exact.
    """

    def run(path: list[Energy], x: Tensor) -> tuple[float, float]:
        mover = Mover(HMC(leapfrog_steps=4), generator, size=0.2)
        return log_mean_weight(anneal(path, x, mover, moves=1, resampling=False)[1])

    coarse, coarse_error = math.nan, math.nan
    for temperatures in TEMPERATURES:
        path = bridge(proposal, energy, temperatures)
        value, error = run(path, proposal.sample(chains, generator))
        diagnostics = {"temperatures": temperatures, "at_half_the_temperatures": coarse}
        failure, stderr = None, error
        if not error < LARGEST_STDERR:
            failure = f"annealing has a standard error of {error:.2f}"
        elif not abs(value - coarse) < 3 * math.hypot(error, coarse_error):
            failure = f"annealing gave {coarse:.3f}, then {value:.3f} at twice the temperatures"
        elif error * math.sqrt(chains) < WANTED_SPREAD or temperatures == TEMPERATURES[-1]:
            reverse, reverse_error = run(path[::-1], samples[:chains])
            diagnostics["reverse"], gap = -reverse, abs(value + reverse)
            stderr = math.hypot(error, gap / 2)
            if gap < 3 * math.hypot(error, reverse_error) and stderr < LARGEST_STDERR:
                return LogZ(value, stderr, "annealing", None, diagnostics)
            failure = f"annealing gave {value:.3f} forwards and {-reverse:.3f} in reverse"
        coarse, coarse_error = value, error
    return LogZ(value, stderr, "annealing", failure, diagnostics)
