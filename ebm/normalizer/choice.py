"""Quadrature, else importance sampling, else annealing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction
from ebm.distributions.fitting import fit_transformed_mixture
from ebm.distributions.gmm import GMM
from ebm.distributions.mixture import Mixture
from ebm.distributions.proposal import HeavyTailed
from ebm.distributions.tuning import finite_rows, tuning_split
from ebm.normalizer.annealing import by_annealing
from ebm.normalizer.estimate import LogZ
from ebm.normalizer.importance import by_importance, patched
from ebm.normalizer.quadrature import by_quadrature
from ebm.operations import Composed
from ebm.samplers import HMC, Ladder, run_chains
from ebm.samplers.strategies import Target
from ebm.tensors import generator_for
from ebm.transforms.transform import Transform

EXPLORERS, ANNEALING_CHAINS = 4096, 512
MOST_WHITENED_AXES, MOST_ANNEALED_VALUES = 100, 2**15


@torch.no_grad()
def guided_log_z(
    energy: EnergyFunction,
    mixture: Mixture,
    samples: Callable[[], Tensor],
    seed: int | None,
    chains: int = 2048,
    witnesses: Tensor | None = None,
) -> LogZ:
    """`mixture` roughly fits the density, and reverse annealing starts from `samples()`."""
    if mixture.dim <= 2:
        return by_quadrature(energy, mixture)
    generator, proposal = generator_for(seed, "normalizer"), HeavyTailed(mixture)
    quick = by_importance(energy, proposal, generator, witnesses=witnesses)
    if not quick.converged:
        proposal = patched(energy, proposal, generator)
        quick = by_importance(energy, proposal, generator, witnesses=witnesses)
    if quick.converged:
        return quick
    return by_annealing(energy, proposal, samples().float(), chains, generator).after(quick)


def explored_log_z(target: Target, mixture: Mixture, seed: int) -> LogZ:
    """log Z of a trained energy, whose own samples first improve the mixture.

    The ladder finds thin ridges that the mixture smooths over, and any mass that the network put
    where there are no data. Left uncounted, either would flatter the likelihood.
    """
    generator = generator_for(seed, "explorers")
    if mixture.dim > 2:
        starts = Ladder().draw(target, EXPLORERS, generator)
        moved = run_chains(target.energy, starts, HMC(4), warmup=3, draws=4, seed=seed, thin=2)
        rows = moved.draws.flatten(0, 1).unique(dim=0)
        size = max(1, min(48, len(rows) // (mixture.dim * max(mixture.dim, 20))))
        fitted = GMM(size, ridge=0.005, restarts=1, tol=3e-3).fit(rows).mixture_
        mixture = mixture.joined(fitted, 0.6 if size > 8 else 0.3)
    # Reverse annealing starts from a separate run: particles of one run are kin, and a mixture
    # fitted to some of them would favour the rest.
    samples = partial(Ladder().draw, target, ANNEALING_CHAINS, generator)
    return guided_log_z(target.energy, mixture, samples, seed, ANNEALING_CHAINS)


def estimate_log_z(energy: EnergyFunction, samples: Any, seed: int | None = 0) -> LogZ:
    """log ∫ exp(−energy), for any energy over float32 rows (B, d).

    `samples` (n, d) must come from the density, at least roughly. Like a table, they are given a
    transform and a mixture, and the integral is taken in the transformed coordinates.
    """
    rows, held = tuning_split(finite_rows(samples), None, seed)
    # Whitening blurs diagonal components, and in many dimensions no others can be afforded.
    kinds = ("whiten" if rows.shape[1] <= MOST_WHITENED_AXES else "standardize", "warp")
    transform, mixture = fit_transformed_mixture(rows, held, kinds, seed)
    y = transform.forward(held)[0]
    chains = min(2048, max(256, MOST_ANNEALED_VALUES // y.shape[1]))
    return guided_log_z(transformed(energy, transform), mixture, lambda: y, seed, chains, y)


def transformed(energy: EnergyFunction, transform: Transform) -> Composed:
    """The energy of y = transform(x), which has the same normaliser."""

    def mapping(y: Tensor) -> tuple[Tensor, Tensor]:
        x = transform.inverse(y)
        return x.float(), transform.forward(x)[1]

    return Composed(energy, mapping)
