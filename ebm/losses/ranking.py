"""Ranking NCE (Ma and Collins 2018) against a table's mixture, as an aid to score matching."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ebm.derivatives import EnergyFunction, energy
from ebm.distributions.mixture import Mixture
from ebm.distributions.proposal import HeavyTailed
from ebm.nets.mlp import MLP

POOL_DRAWS, HEAVY_SHARE = 2**18, 0.1


def ranking_loss(of_rows: Tensor, of_draws: Tensor) -> Tensor:
    """The cross-entropy of picking each row out of draws of q, from their log(exp(−E) / q).

    Its optimum is the data's density, as score matching's is. But it compares distant points, where
    a score sees only slopes, and it grows into maximum likelihood as the draws increase.
    """
    return softplus(of_draws.logsumexp(0) - of_rows).mean()


class Ranking:
    """`ranking_loss` at one noise level, against a pool of draws that is made once."""

    def __init__(self, mixture: Mixture, sigma: float, generator: torch.Generator) -> None:
        self.sigma, self.noise = sigma, HeavyTailed(mixture, HEAVY_SHARE)
        self.draws = self.noise.sample(POOL_DRAWS, generator)
        self.of_draws = self.noise(self.draws)

    def picks(self, x: Tensor) -> Tensor:
        return torch.randint(len(self.draws), x.shape[:1], device=x.device)

    def __call__(self, net: EnergyFunction, x: Tensor, picks: Tensor, members: int = 1) -> Tensor:
        """Row i, and pick i, belong to member i mod `members`, which ranks only its own."""
        rows, of_rows = torch.cat([x, self.draws[picks].to(x)]), self.noise(x)
        sigma = rows.new_full((len(rows),), self.sigma)
        found = net.values(rows, sigma) if type(net) is MLP else energy(net, rows, sigma)
        real, drawn = (torch.cat([of_rows, self.of_draws[picks]]) - found).view(2, -1, members)
        return ranking_loss(real, drawn)
