"""A trained network's energy, averaged with that of a mixture and held within reach of it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ebm.derivatives import Derivatives
from ebm.distributions.proposal import HeavyTailed
from ebm.errors import EBMError
from ebm.nets.network_energy import NetworkEnergy
from ebm.tensors import uniform_like

SPAN = 13.0  # from the floor to the ceiling; the floor then holds about 10⁻⁴ of the probability


@dataclass(frozen=True)
class Blend:
    """−log q(y) − log w(y), where log w = (1 − share) · (−log q − E), up to `ceiling`.

    The mixture q holds the thin structure that a smooth network blurs, and the network the bends
    that q approximates by flat pieces. With w bounded above, the network can hide no mass from
    draws of q. With w bounded below, no row scores far worse than it does under q.
    """

    network: NetworkEnergy
    proposal: HeavyTailed
    share: float
    ceiling: float

    def at(self, sigma: float) -> "Blend":
        """Up the ladder the mixture fades, since it does not blur, and nothing is bounded."""
        if sigma <= self.network.sigma:
            return self
        fading = (self.network.sigma / sigma) ** 2
        return Blend(self.network.at(sigma), self.proposal, self.share * fading, math.inf)

    def bounded(self, gap: Tensor) -> Tensor:
        floor = self.ceiling - SPAN if math.isfinite(self.ceiling) else None
        return ((1 - self.share) * gap).clamp(floor, self.ceiling)

    def _of_network(self, y: Tensor) -> Tensor:
        return self.network(y) if self.share < 1 else y.new_zeros(len(y))

    def __call__(self, y: Tensor) -> Tensor:
        of_proposal = self.proposal(y)
        return of_proposal - self.bounded(of_proposal - self._of_network(y))

    def sweep(self, y: Tensor, *_: object) -> Derivatives:
        mixture = self.proposal.sweep(y)
        network = self.network.sweep(y) if self.share < 1 else mixture
        gap = mixture.value - network.value
        log_weights = self.bounded(gap)
        free = (log_weights == (1 - self.share) * gap)[:, None]
        between = network.gradient.lerp(mixture.gradient, self.share)
        gradient = torch.where(free, between, mixture.gradient)
        return Derivatives(mixture.value - log_weights, gradient, None, None)

    def log_weights(self, y: Tensor) -> Tensor:
        """log(exp(−E) / q), with one evaluation of q."""
        return self.bounded(self.proposal(y) - self._of_network(y))

    def accepted_draws(self, n: int, generator: torch.Generator) -> Tensor:
        """Those of n draws of q that pass rejection, and so are exact samples.

        Most fail even against a bound on q that comes free, and never need the whole mixture.
        """
        y, bounds = self.proposal.sample_with_bounds(n, generator)
        needed = self.ceiling + uniform_like(bounds, generator).log()
        of_network = self._of_network(y)
        if of_network.isnan().all():  # no draw would ever pass
            raise EBMError("The sampler reached values that are not finite; the model is broken.")
        hopeful = self.bounded(bounds - of_network) > needed
        y, of_network, needed = y[hopeful], of_network[hopeful], needed[hopeful]
        return y[self.bounded(self.proposal(y) - of_network) > needed]

    def log_gaussian_weights(self, y: Tensor) -> Tensor:
        """The same for draws of the mixture without its heavy tails."""
        tailed, gaussian = self.proposal.both_energies(y)
        return self.bounded(tailed - self._of_network(y)) - tailed + gaussian
