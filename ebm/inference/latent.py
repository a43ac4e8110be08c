"""The model in the network's coordinates: what every kind of inference starts from."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ebm.distributions.mixture import Mixture
from ebm.distributions.proposal import HeavyTailed
from ebm.nets.network_energy import NetworkEnergy
from ebm.samplers.strategies import Target
from ebm.transforms.transform import Transform


@dataclass(frozen=True)
class Latent:
    transform: Transform
    energy: NetworkEnergy
    mixture: Mixture  # close to the density, over y
    top_sigma: float | None  # the top of the noise ladder, if there was one

    @cached_property
    def target(self) -> Target:
        return Target(self.energy, HeavyTailed(self.mixture), self.top_sigma)

    @cached_property
    def column_mixture(self) -> Mixture:
        """The mixture before the columns are mixed, where a cell of a row is one coordinate."""
        return self.mixture.mapped(self.transform.inverse_matrix, torch.zeros(()))

    @cached_property
    def precise(self) -> "Latent":
        return replace(self, energy=self.energy.precise())

    def log_density(self, x: Tensor) -> Tensor:
        """log p(x) + log Z, for complete coordinates."""
        y, log_det = self.transform.forward(x)
        return log_det - self.energy(y)
