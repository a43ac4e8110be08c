"""Ranking NCE (Ma and Collins 2018) against a table's mixture, as an aid to score matching."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ebm.derivatives import EnergyFunction, energy
from ebm.distributions.mixture import Mixture
from ebm.distributions.proposal import HeavyTailed

POOL_DRAWS, HEAVY_SHARE = 2**18, 0.1


class Ranking:
    """The cross-entropy of picking each row out of draws of the mixture q, by exp(−E) / q.

    Its optimum is the data's density, as score matching's is. But it compares distant points, where
    a score sees only slopes, and it grows into maximum likelihood as the draws increase.
    """

    def __init__(self, mixture: Mixture, sigma: float, generator: torch.Generator) -> None:
        self.sigma, self.noise = sigma, HeavyTailed(mixture, HEAVY_SHARE)
        self.draws = self.noise.sample(POOL_DRAWS, generator)
        self.of_draws = self.noise(self.draws)

    def __call__(self, net: EnergyFunction, x: Tensor, members: int = 1) -> Tensor:
        """Row i, and draw i, belong to member i mod `members`, which ranks only its own."""
        picks = torch.randint(len(self.draws), x.shape[:1], device=x.device)
        rows, of_rows = torch.cat([x, self.draws[picks].to(x)]), self.noise(x)
        found = energy(net, rows, rows.new_full((len(rows),), self.sigma))
        real, drawn = (torch.cat([of_rows, self.of_draws[picks]]) - found).view(2, -1, members)
        return softplus(drawn.logsumexp(0) - real).mean()
