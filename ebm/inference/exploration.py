"""Find where a composed energy has its mass, and fit a proposal to it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction
from ebm.distributions.gmm import GMM
from ebm.distributions.mixture import Mixture
from ebm.distributions.proposal import HeavyTailed
from ebm.errors import EBMError
from ebm.inference.priors import TablePrior
from ebm.operations import Composed, Sum
from ebm.samplers import HMC, MALA, run_chains
from ebm.samplers.chains import Mover, temper
from ebm.samplers.strategies import LOWEST_RUNG, Target
from ebm.tensors import generator_for

PARTICLES, MOVES, MOST_COMPONENTS = 4096, 3, 32
START_SCALES = (1.0, 5.0, 30.0, 300.0)
TOP_SHARE = 0.1  # of the path, which leads from a Gaussian to the top of the ladder

Path = Callable[[float], EnergyFunction]


class Exploration(NamedTuple):
    target: Target  # over whitened coordinates, with the energy's own normaliser
    mixture: Mixture  # which its proposal is made from
    rows: Callable[[Tensor], Tensor]  # from those to the data's units


def explore(
    priors: Sequence[tuple[float, TablePrior]], others: EnergyFunction | None, dim: int
) -> Exploration:
    """For the energy Σ weight · prior + others. The heaviest prior lends its ladder."""
    if others is None and [weight for weight, _ in priors] == [1]:
        return _as_trained(priors[0][1])
    generator = generator_for(0, "exploration")
    ranked = sorted(priors, key=lambda term: -term[0])
    rest: list[tuple[float, EnergyFunction]] = [(1.0, others)] if others else []
    if ranked and ranked[0][0] > 0:
        weight, prior = ranked[0]
        start = HeavyTailed(_gaussians(torch.ones(1), dim))
        path, rows = _ladder(start, prior, weight, [*ranked[1:], *rest]), lambda z: prior.rows(z)[0]
    elif rest:
        start, total = (
            HeavyTailed(_gaussians(torch.tensor(START_SCALES), dim)),
            Sum([*ranked, *rest]),
        )
        path, rows = lambda t: Sum([(1 - t**3, start), (t**3, total)]), lambda z: z
    else:
        raise EBMError("An energy needs a term of positive weight to be a density.")
    z = temper(path, start.sample(PARTICLES, generator), Mover(MALA(), generator), MOVES).double()
    mean, covariance = z.mean(0), torch.atleast_2d(z.T.cov())
    root = torch.linalg.cholesky(covariance + 1e-9 * covariance.diagonal().diag()).T
    volume = float(root.logdet())
    whitened = Composed(path(1.0), lambda u: (mean + u.double() @ root, -volume))
    # Resampling leaves copies, on which a mixture would spend its components.
    u = ((z - mean) @ root.inverse()).float()
    u = run_chains(whitened, u, HMC(4), 8, 2, generator, thin=2).draws.flatten(0, 1).unique(dim=0)
    size = max(1, min(MOST_COMPONENTS, len(u) // (dim * max(dim, 20))))
    mixture = GMM(size, ridge=1e-5, restarts=1, tol=3e-3).fit(u).mixture_
    mixture = mixture.joined(_gaussians(torch.ones(1), dim), 0.1)
    return Exploration(
        Target(whitened, HeavyTailed(mixture)), mixture, lambda u: rows(mean + u.double() @ root)
    )


def _as_trained(prior: TablePrior) -> Exploration:
    """A model on its own, or a slice of it, already has its proposal."""
    mixture, energy = prior.conditional.mixture, prior.over_z(prior.latent.network.sigma)
    return Exploration(Target(energy, HeavyTailed(mixture)), mixture, lambda z: prior.rows(z)[0])


def _gaussians(scales: Tensor, dim: int) -> Mixture:
    scales = scales.double()
    covariances = scales[:, None, None] ** 2 * torch.eye(dim)
    return Mixture(torch.ones_like(scales) / len(scales), covariances[:, 0] * 0, covariances)


def _ladder(
    start: HeavyTailed, prior: TablePrior, weight: float, rest: list[tuple[float, EnergyFunction]]
) -> Path:
    """The prior's noise falls while the other terms, and its own weight, are brought in."""
    low = prior.latent.network.sigma
    top = prior.latent.top_sigma or low

    def at(t: float) -> EnergyFunction:
        if t < TOP_SHARE:
            return Sum([(1 - t / TOP_SHARE, start), (t / TOP_SHARE, prior.over_z(top))])
        t = (t - TOP_SHARE) / (1 - TOP_SHARE)
        sigma = low if t >= 1 or top == low else top * (max(low, LOWEST_RUNG) / top) ** t
        share = min(t, 1.0) ** 4
        power = 1 + share * (weight - 1)

        def added(z: Tensor) -> Tensor:
            x, log_det = prior.rows(z)
            return (1 - power) * log_det + (share * Sum(rest)(x) if rest else 0.0)

        return Sum([(power, prior.over_z(sigma)), (1.0, added)])

    return at
