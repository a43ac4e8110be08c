"""A trained network's energy, averaged with that of a mixture."""

from dataclasses import dataclass, replace

from torch import Tensor

from ebm.derivatives import Derivatives
from ebm.distributions.proposal import HeavyTailed
from ebm.nets.network_energy import NetworkEnergy
from ebm.operations import Sum
from ebm.tensors import in_chunks


@dataclass(frozen=True)
class Blend:
    """(1 − share) · E(y) − share · log q(y).

    The mixture q holds the thin structure that a smooth network blurs, and the network the bends
    that q approximates by flat pieces. q is also the proposal, whose weights the blend evens out.
    """

    network: NetworkEnergy
    proposal: HeavyTailed
    share: float

    def at(self, sigma: float) -> "Blend":
        """Up the ladder the mixture fades, since it does not blur."""
        fading = min(1.0, self.network.sigma / sigma) ** 2
        return replace(self, network=self.network.at(sigma), share=self.share * fading)

    @property
    def _sum(self) -> Sum:
        return Sum([(1 - self.share, self.network), (self.share, self.proposal)])

    def __call__(self, y: Tensor) -> Tensor:
        return self._sum(y)

    def sweep(self, y: Tensor, *_: object) -> Derivatives:
        return self._sum.sweep(y)

    def log_weights(self, y: Tensor) -> Tensor:
        """log(exp(−E) / q), with one evaluation of q."""
        return (1 - self.share) * (self.proposal(y) - self.network(y))

    def log_gaussian_weights(self, y: Tensor) -> Tensor:
        """The same for draws of the mixture without its heavy tails."""
        mixture = self.proposal.mixture

        def of_mixtures(rows: Tensor) -> Tensor:
            squared = mixture.squared_distances(rows)
            tailed = self.proposal.energy_at(squared).double()
            return self.share * tailed + mixture.log_joint_at(squared).logsumexp(1)

        return -(1 - self.share) * self.network(y) - in_chunks(of_mixtures, y, mixture.chunk_rows)
