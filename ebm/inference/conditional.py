"""Sampling with some cells held fixed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ebm.baselines.mixture import Mixture
from ebm.derivatives import Derivatives, Energy, derivatives
from ebm.inference.latent import Latent
from ebm.samplers.proposal import Proposal
from ebm.samplers.strategies import Sampler, Target


@dataclass(frozen=True)
class Restricted:
    """z ↦ E(origin + z @ basis)."""

    energy: Energy
    origin: Tensor
    basis: Tensor

    def __call__(self, z: Tensor) -> Tensor:
        return self.energy(self.origin + z @ self.basis)

    def sweep(self, z: Tensor, *_: object) -> Derivatives:
        found = derivatives(self.energy, self.origin + z @ self.basis)
        return Derivatives(found.value, found.gradient @ self.basis.T, None, None)


def sample_given(
    latent: Latent, x: Tensor, n: int, sampler: Sampler, generator: torch.Generator
) -> Tensor:
    """n completions of one row of coordinates `x` (1, d), whose NaNs are free."""
    free, transform, guide = x[0].isnan(), latent.transform, latent.column_guide
    if not free.any():
        return x.expand(n, -1)
    w = transform.columnwise(x)[0]
    marginal, slopes, covariances = guide.split(~free)
    means = guide.means[:, free] + ((w[:, ~free] - marginal.means[:, None]) @ slopes)[:, 0]
    conditional = Mixture(marginal.log_joint(w[:, ~free])[0].softmax(0), means, covariances)
    # The chains run in coordinates that whiten the conditional, where one step size suits all.
    mean, covariance = conditional.moments()
    root = torch.linalg.cholesky(covariance).T
    w[0, free] = mean
    basis = root @ transform.matrix[free]
    energy = Restricted(latent.level, (w @ transform.matrix).float(), basis.float())
    proposal = Proposal(conditional.mapped(root.inverse(), -mean @ root.inverse()))
    w = w.repeat(n, 1)
    w[:, free] += sampler.draw(Target(energy, proposal), n, generator).double() @ root
    return transform.columnwise_inverse(w)
