"""What a target given other columns needs beside score matching."""

import math

import torch
from torch import Tensor

from ebm.losses.objective import Objective, dot
from ebm.nets.conditional import MixtureEnergy
from ebm.nets.row_energies import RowEnergies

DRAWS, OFFSET_WEIGHT, PRIOR_WEIGHT = 8, 0.1, 0.3


class CrossEntropy(Objective):
    """The mean of E(y) + log Σ_c exp(−E(c)), for one-hot rows y. A category has no score."""

    suits = ("classification",)
    takes_noise = False
    needs_curvature = False

    def forward(self, net: torch.nn.Module, x: Tensor, context: Tensor | None = None) -> Tensor:  # type: ignore[override]
        x = x.flatten(1)
        energies = RowEnergies(net, x[:, :0] if context is None else context, x.shape[1])
        return -dot(energies.category_log_probs(), x).mean()


def contrastive_terms(energies: RowEnergies, y: Tensor) -> dict[str, Tensor]:
    """Ranking NCE (Ma and Collins 2018): tell each target (B, dim) from draws of its proposal.

    Scores cannot see how much mass separate modes hold, and this can. It leaves a constant free in
    each row, which a small penalty on log Z fixes, so that an ensemble's members weigh alike. A
    network's own proposal is trained by likelihood.
    """
    y = y + energies.sigma[:, None] * torch.randn_like(y)
    log_weights = energies.log_weights(torch.cat([y[None], energies.proposal.sample(DRAWS)]))
    ranking = -log_weights.log_softmax(0)[0]
    log_z = log_weights.logsumexp(0) - math.log(len(log_weights))
    terms = {"contrastive": (ranking + OFFSET_WEIGHT * log_z.square()).mean()}
    if isinstance(energies.net, MixtureEnergy):
        # A Dirichlet prior on the weights; without it one component takes each mode, and the
        # others die before they can share out its shape.
        prior = energies.proposal.log_weights.mean()
        terms["proposal"] = -energies.proposal.log_prob(y).mean() - PRIOR_WEIGHT * prior
    return terms
