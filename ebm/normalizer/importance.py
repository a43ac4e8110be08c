"""log Z by importance sampling, with the diagnostics that say when to believe it."""

import math

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction
from ebm.distributions.gmm import GMM
from ebm.distributions.proposal import HeavyTailed, Proposal, importance_log_weights
from ebm.normalizer.estimate import LogZ
from ebm.samplers.chains import effective_size, run_chains
from ebm.samplers.mala import MALA
from ebm.tensors import in_chunks

ROUND_DRAWS, CHUNK_DRAWS, MOST_ROUNDS = 50_000, 10_000, 8
PATCH_DRAWS, PATCH_COMPONENTS = 512, 8
WANTED_STDERR = 0.005
# No spread of weights reveals tail mass that the draws never reach. On a funnel in 50 dimensions
# that came to as much as 0.016.
UNSEEN_MASS, MOST_UNREACHED = 0.006, 0.1
SMALLEST_EFFECTIVE_SIZE = 4000  # a standard error of 0.016
SMALLEST_IF_BOUNDED = 400  # one of 0.05, which can then be trusted, as annealing's cannot


def log_mean_weight(log_weights: Tensor) -> tuple[float, float]:
    """log of the mean weight, and its standard error by the delta method."""
    n = len(log_weights)
    variance = max(1 / effective_size(log_weights) - 1 / n, 1e-12)
    return float(log_weights.double().logsumexp(0)) - math.log(n), math.sqrt(variance)


def pareto_k(log_weights: Tensor) -> float:
    """Shape of a generalised Pareto law fitted to the largest weights (Zhang and Stephens 2009).

    Weights have 1/k finite moments, so a standard error means little as k passes ½.
    """
    size = int(min(len(log_weights) / 5, 3 * math.sqrt(len(log_weights))))
    top = log_weights.double().topk(size + 1).values.flip(0)
    top = (top - top[-1]).exp()
    excess = top[1:] - top[0]
    if excess[-1] < 1e-3:  # the largest weights are equal: the proposal is the target
        return 0.0
    count = 30 + int(math.sqrt(size))
    grid = 1 - (count / (torch.arange(count, dtype=torch.float64) + 0.5)).sqrt()
    rates = 1 / excess[-1] + grid / (3 * excess[size // 4].clamp(min=1e-300))
    shapes = (-rates[:, None] * excess).log1p().mean(1)
    posterior = (size * ((-rates / shapes).log() - shapes - 1)).softmax(0)
    return float((-(posterior @ rates) * excess).log1p().mean())


def patched(
    energy: EnergyFunction, proposal: HeavyTailed, generator: torch.Generator
) -> HeavyTailed:
    """Add broad components where the weights are largest, which is where the proposal is thin."""
    x = proposal.sample(min(ROUND_DRAWS, 2**24 // proposal.mixture.dim), generator)
    worst = importance_log_weights(energy, proposal, x).nan_to_num(-math.inf).topk(PATCH_DRAWS)
    nearby = run_chains(energy, x[worst.indices], MALA(), 20, 4, generator, thin=5)
    patch = GMM(PATCH_COMPONENTS, ridge=0.1, restarts=1, tol=3e-3).fit(nearby.draws.flatten(0, 1))
    return HeavyTailed(proposal.mixture.joined(patch.mixture_, 0.25))


def by_importance(
    energy: EnergyFunction,
    proposal: Proposal,
    generator: torch.Generator,
    wanted_stderr: float = WANTED_STDERR,
    witnesses: Tensor | None = None,
    bounded: bool = False,
) -> LogZ:
    """`witnesses` are samples of the density that the proposal was not fitted to.

    Those that outweigh every draw show how much mass the draws never reached. Weights that are
    `bounded`, and often at their bound, have no tail to check.
    """

    def weigh(rows: Tensor) -> Tensor:
        return importance_log_weights(energy, proposal, proposal.sample(len(rows), generator))

    log_weights = torch.empty(0, dtype=torch.float64)
    for rounds in range(1, MOST_ROUNDS + 1):
        fresh = in_chunks(weigh, torch.empty(ROUND_DRAWS), CHUNK_DRAWS)
        log_weights = torch.cat([log_weights, fresh])
        (value, stderr), size = log_mean_weight(log_weights), effective_size(log_weights)
        hopeless = not size * MOST_ROUNDS / rounds > SMALLEST_EFFECTIVE_SIZE / 10
        if stderr < wanted_stderr or hopeless:
            break
    k = 0.0 if bounded else pareto_k(log_weights)
    limit = min(1 - 1 / math.log10(len(log_weights)), 0.7)
    failure = None
    if not size >= (SMALLEST_IF_BOUNDED if bounded else SMALLEST_EFFECTIVE_SIZE):
        failure = f"{len(log_weights)} importance draws were worth only {size:.0f}"
    elif not k < limit:
        failure = f"the importance weights are heavy-tailed (Pareto k = {k:.2f})"
    # Past k = ½ the weights' variance is infinite and the estimated error runs low.
    stderr *= 1 + 5 * min(max(k - 0.5, 0.0), 0.5)
    unreached = 0.0
    if witnesses is not None:
        of_witnesses = importance_log_weights(energy, proposal, witnesses.float())
        unreached = float((of_witnesses > log_weights.max()).double().mean())
    if not failure and unreached > MOST_UNREACHED:
        failure = f"{unreached:.0%} of the samples outweigh every importance draw"
    stderr = math.hypot(stderr, UNSEEN_MASS, unreached)
    diagnostics = {"draws": len(log_weights), "effective_size": size}
    diagnostics |= {} if bounded else {"pareto_k": k}
    return LogZ(value, stderr, "importance", failure, diagnostics)
