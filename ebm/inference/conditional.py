"""Coordinates for a row in which some cells are held fixed."""

from typing import NamedTuple

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction
from ebm.distributions.mixture import Mixture
from ebm.operations import affine
from ebm.transforms.transform import Transform


class Conditional(NamedTuple):
    """The free coordinates z of a row, whitened so that one step size suits them all."""

    transform: Transform
    free: Tensor
    centre: Tensor  # the row behind the column-wise stages of the transform, at z = 0
    root: Tensor
    mixture: Mixture  # over z

    @classmethod
    def of(cls, transform: Transform, mixture: Mixture, x: Tensor) -> "Conditional":
        """For a mixture over columns, and one row `x` (1, d), whose NaNs are free."""
        free, w = x[0].isnan(), transform.columnwise(x)[0]
        marginal, slopes, covariances = mixture.split(~free)
        means = mixture.means[:, free] + ((w[:, ~free] - marginal.means[:, None]) @ slopes)[:, 0]
        mixture = Mixture(marginal.log_joint(w[:, ~free])[0].softmax(0), means, covariances)
        mean, covariance = mixture.moments()
        w[0, free], root = mean, torch.linalg.cholesky(covariance).T
        whitened = mixture.mapped(root.inverse(), -mean @ root.inverse())
        return cls(transform, free, w, root, whitened)

    def restricted(self, energy: EnergyFunction) -> EnergyFunction:
        """An energy over the network's coordinates, as one over z."""
        matrix = self.transform.matrix
        return affine(
            energy, (self.centre @ matrix).float(), (self.root @ matrix[self.free]).float()
        )

    def rows(self, z: Tensor) -> Tensor:
        basis = self.root @ torch.eye(len(self.free)).to(self.root)[self.free]
        return self.transform.columnwise_inverse(self.centre + z.double() @ basis)
