"""The last stage of a table's fit: take in what mixtures know, as far as validation rows agree."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ebm.data.splits import Rows, Splits
from ebm.distributions.ensemble import MixtureEnsemble
from ebm.distributions.proposal import HeavyTailed
from ebm.inference.latent import BLENDED_HEAVY_SHARE, Latent
from ebm.nets.blend import SPAN, Blend
from ebm.nets.network_energy import NetworkEnergy
from ebm.tensors import generator_for
from ebm.training.balancing import balanced

log = logging.getLogger(__name__)

SHARES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1.0)
DRAWS, DRAWS_AT_THE_CEILING = 24_000, (8, 24, 72, 216, 650, 2000)
FEWEST_EFFECTIVE_DRAWS = 500  # of those; with fewer, log Z would need annealing
# In nats, for each doubling of the draws that a sample takes.
PRICE_OF_DRAWS = 0.006
# Beyond this, the network's own log Z is seldom confirmed, and its estimate flatters it.
MOST_AXES_ALONE = 64
# In nats. A blend may trail by this, for its sure log Z; with quadrature it must lead by as much.
MARGIN = 0.02


class Choice(NamedTuple):
    merit: float  # the validation score over y, less twice the error of its log Z
    draws: float  # that a sample takes
    network: NetworkEnergy
    share: float
    at_the_ceiling: int  # how many of the draws are
    ensemble: MixtureEnsemble

    @property
    def worth(self) -> float:
        return self.merit - PRICE_OF_DRAWS * math.log2(self.draws)


@torch.no_grad()
def blended(
    latent: Latent,
    networks: Sequence[NetworkEnergy],
    sigmas: Sequence[float],
    splits: Splits,
    network_merit: float,
    seed: int,
) -> Latent:
    """With the best of `networks`. `network_merit` is the score of `latent`, over its y."""
    train, val = (latent.transform.forward(rows.x)[0] for rows in (splits.train, splits.val))
    generator, weights = generator_for(seed, "blending"), splits.train.weights
    plain = MixtureEnsemble.fit(latent.mixture, train, weights, val, generator)
    patched = plain.patched(latent.network, train, weights, generator)
    validators = [
        BlendValidator(each, val.float(), splits.val, generator)
        for each in (plain, patched)
        if each
    ]
    choices = [validators[-1].descend(network, sigmas) for network in networks]
    best = max(choices, key=lambda choice: choice.worth)
    best = max([best, validators[0].at(best.network)], key=lambda choice: choice.worth)
    if _is_better_alone(latent, network_merit, best.merit, val, splits.val, seed):
        return latent
    log.info("Validation rows give mixtures %.0f%% of the energy.", 100 * best.share)
    rows, weights = torch.cat([val, train]), torch.cat([splits.val.weights, weights])
    mixture = best.ensemble.refitted(rows, weights).mixture
    proposal = HeavyTailed(mixture, BLENDED_HEAVY_SHARE)
    unbounded = Blend(best.network, proposal, best.share, math.inf)
    log_weights = unbounded.log_weights(proposal.sample(DRAWS, generator))
    ceiling = float(log_weights.topk(best.at_the_ceiling + 1).values[-1])
    latent = replace(
        latent, network=best.network, mixture=mixture, share=best.share, ceiling=ceiling
    )
    return replace(latent, mixture=balanced(cast(Blend, latent.energy), rows, weights, generator))


def _is_better_alone(
    latent: Latent, merit: float, blend_merit: float, held: Tensor, rows: Rows, seed: int
) -> bool:
    if held.shape[1] <= 2:
        return not blend_merit > merit + MARGIN
    if held.shape[1] > MOST_AXES_ALONE or blend_merit > merit - MARGIN:
        return False
    # Validation's quick log Z flatters a network that no mixture follows, so it must be confirmed.
    log_z = latent.estimate_log_z(seed)
    confirmed = rows.mean(-latent.network(held)) - log_z.value - 2 * log_z.stderr
    return log_z.converged and confirmed - MARGIN > blend_merit


class BlendValidator:
    """Held-out likelihood of blends with one ensemble, all normalised by the same draws."""

    def __init__(
        self, ensemble: MixtureEnsemble, held: Tensor, rows: Rows, generator: torch.Generator
    ) -> None:
        proposal = HeavyTailed(ensemble.mixture, BLENDED_HEAVY_SHARE)
        self.ensemble, self.held, self.rows = ensemble, held, rows
        self.draws = proposal.sample(DRAWS, generator)
        self.of_draws, self.of_held = proposal(self.draws), proposal(held)

    def descend(self, network: NetworkEnergy, sigmas: Sequence[float]) -> Choice:
        """The mixture regularises, so a network can be read at less blur than it could alone."""
        best = self.at(network)
        for sigma in reversed([each for each in sigmas if each < network.sigma]):
            if (choice := self.at(network.at(sigma))).worth < best.worth - MARGIN:
                break
            best = max(best, choice, key=lambda choice: choice.worth)
        return best

    def at(self, network: NetworkEnergy) -> Choice:
        """The best share and ceiling."""
        gaps = (self.of_draws - network(self.draws)).sort(descending=True).values
        held_gaps, choices = self.of_held - network(self.held), []
        for share in SHARES:
            ceilings = (1 - share) * gaps[list(DRAWS_AT_THE_CEILING), None]
            # Relative to its ceiling, a weight is the chance that its draw is accepted.
            chances = ((1 - share) * gaps - ceilings).clamp(-SPAN, 0).exp()
            acceptances = chances.mean(1)
            log_zs = acceptances.log() + 2 * chances.std(1) / acceptances / math.sqrt(DRAWS)
            scores = ((1 - share) * held_gaps - ceilings).clamp(-SPAN, 0) - self.of_held
            sizes = chances.sum(1).square() / chances.square().sum(1)
            for i in (sizes >= FEWEST_EFFECTIVE_DRAWS).nonzero()[:, 0].tolist():
                merit = self.rows.mean(scores[i].double()) - float(log_zs[i])
                draws, count = 1 / float(acceptances[i]), DRAWS_AT_THE_CEILING[i]
                choices.append(Choice(merit, draws, network, share, count, self.ensemble))
        return max(choices, key=lambda choice: choice.worth)
