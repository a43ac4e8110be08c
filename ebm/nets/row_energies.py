"""Any conditional network as one energy for each row of a batch, with a proposal for each."""

import math
from functools import cached_property

import torch
from torch import Tensor, nn

from ebm.derivatives import EnergyFunction, energy
from ebm.nets.conditional import Encoded, Logits, MixtureEnergy
from ebm.nets.mixtures import RowMixtures
from ebm.nets.network_energy import Wall

BROAD_VARIANCE, WALL_MARGIN = 2.0, 5.0


def wall_around_standardised(dim: int) -> Wall:
    return Wall(torch.zeros(()), torch.ones(()), math.sqrt(dim) + WALL_MARGIN)


class RowEnergies:
    """y ↦ E(y, σ | xᵦ) for B contexts, at standardised targets (n, B, dim).

    `function` and `context` are the same energy for a loss, with the encoder already applied.
    """

    def __init__(self, net: nn.Module, context: Tensor, dim: int, sigma: float = 0.0) -> None:
        self.net, self.dim, self.sigma = net, dim, context.new_full((len(context),), sigma)
        self.function: EnergyFunction = net.head if isinstance(net, Encoded) else net
        self.context = net.encode(context) if isinstance(net, Encoded) else context

    def __call__(self, y: Tensor) -> Tensor:
        """(n, B)."""
        if isinstance(self.net, Encoded):
            return self.net.head(y, self.sigma, self.context)
        rows = y.flatten(0, 1)
        values = energy(self.net, rows, self.sigma.repeat(len(y)), self.context)
        return (values + wall_around_standardised(self.dim)(rows)[0]).view(y.shape[:2])

    @cached_property
    def proposal(self) -> RowMixtures:
        """The network's own mixture, or else one broad Gaussian."""
        if isinstance(self.net, MixtureEnergy):
            return self.net.mixtures(self.sigma, self.context).pooled()
        zeros = self.context.new_zeros(len(self.context), self.dim, 1)
        return RowMixtures(zeros[:, 0], zeros, zeros + BROAD_VARIANCE)

    def log_weights(self, y: Tensor) -> Tensor:
        """−E − log q, for the proposal q: (n, B)."""
        if isinstance(self.net, MixtureEnergy) and self.context.shape[1] == 1:
            return -self.net.correction(y, self.sigma, self.context).squeeze(-1)  # q cancels
        return -self(y) - self.proposal.log_prob(y)

    def category_log_probs(self) -> Tensor:
        """log p of each one-hot target: (B, dim)."""
        if isinstance(self.net, Logits):
            return self.net.log_probs(self.context)
        corners = torch.eye(self.dim, dtype=self.sigma.dtype, device=self.sigma.device)
        corners = corners[:, None].expand(-1, len(self.context), -1)
        return (-self(corners)).T.log_softmax(1)
