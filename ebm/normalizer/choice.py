"""Quadrature, else importance sampling, else annealing."""

from dataclasses import replace

import torch
from torch import Tensor

from ebm.baselines.gmm import GMM
from ebm.baselines.mixture import Mixture
from ebm.derivatives import Energy
from ebm.normalizer.annealing import by_annealing
from ebm.normalizer.estimate import LogZ
from ebm.normalizer.importance import by_importance
from ebm.normalizer.quadrature import by_quadrature
from ebm.samplers.proposal import Proposal
from ebm.tensors import generator_for


@torch.no_grad()
def estimate_log_z(
    energy: Energy, samples: Tensor, guide: Mixture | None = None, seed: int | None = 0
) -> LogZ:
    """log ∫ exp(−energy), for an energy over float32 rows (B, d).

    `samples` (n, d) should come from the density, at least roughly: reverse annealing starts from
    them, and unless a `guide` is given, a mixture fitted to them serves as the proposal.
    """
    if guide is None:
        guide = (
            GMM(restarts=1, max_components=64, tol=3e-3, random_state=seed).fit(samples).mixture_
        )
    if guide.dim <= 2:
        return by_quadrature(energy, guide)
    generator, proposal = generator_for(seed), Proposal(guide)
    quick = by_importance(energy, proposal, generator)
    if quick.converged:
        return quick
    slow = by_annealing(energy, proposal, samples.float(), generator)
    failure = slow.failure and f"{quick.failure}, and {slow.failure}"
    return replace(slow, failure=failure, diagnostics=quick.diagnostics | slow.diagnostics)
