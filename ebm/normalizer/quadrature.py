"""log Z in one or two dimensions, by the trapezoid rule."""

import math

import torch

from ebm.derivatives import EnergyFunction
from ebm.distributions.mixture import Mixture
from ebm.nets.network_energy import CHUNK_ROWS
from ebm.normalizer.estimate import LogZ
from ebm.tensors import in_chunks

# Nodes lie at 2·sinh(t/2) standard deviations: even among the data, and reaching 400 beyond.
REACH = 12.0
NODES = {1: (2**12, 2**15, 2**18), 2: (2**9, 2**10, 2**11)}
TOLERANCE = 2e-3


def by_quadrature(energy: EnergyFunction, mixture: Mixture) -> LogZ:
    """Refine until the grid agrees with every other node of itself; that gap is the error.

    `mixture` only centres and scales the grid.
    """
    d, (mean, covariance) = mixture.dim, mixture.moments()
    # A mixture fitted to a few collinear rows is far thinner than the energy.
    factor = torch.linalg.cholesky(covariance + 0.01 * covariance.diagonal().diag())
    for nodes in NODES[d]:
        t = torch.linspace(-REACH, REACH, nodes + 1, dtype=torch.float64)
        grid = torch.stack(torch.meshgrid(*[t] * d, indexing="ij"), -1)
        x = mean + 2 * (grid / 2).sinh().reshape(-1, d) @ factor.T
        values = in_chunks(energy, x.float(), CHUNK_ROWS).view(grid.shape[:-1])
        cell = d * math.log(2 * REACH / nodes) + factor.diagonal().log().sum()
        log_mass = (grid / 2).cosh().log().sum(-1) + cell - values
        value = float(log_mass.flatten().logsumexp(0))
        coarse = log_mass[(slice(None, None, 2),) * d].flatten().logsumexp(0) + d * math.log(2)
        outer = float((log_mass[grid.abs().amax(-1) > REACH - 1] - value).exp().sum())
        error = max(abs(value - float(coarse)), outer, 1e-6)
        if not outer < TOLERANCE:
            return LogZ(value, error, "quadrature", "the density does not vanish far from the data")
        if error < TOLERANCE:
            return LogZ(value, error, "quadrature", diagnostics={"nodes": len(x)})
    return LogZ(value, error, "quadrature", "the density is too sharp for the finest grid")
