"""The last stage of a table's fit: take in what mixtures know, as far as validation rows agree."""

import logging
import math
from dataclasses import replace

import torch
from torch import Tensor

from ebm.data.splits import Splits
from ebm.distributions.ensemble import MixtureEnsemble
from ebm.distributions.proposal import HeavyTailed
from ebm.inference.latent import BLENDED_HEAVY_SHARE, Latent
from ebm.normalizer.importance import log_mean_weight
from ebm.samplers.chains import effective_size
from ebm.tensors import generator_for

log = logging.getLogger(__name__)

SHARES = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1.0)
DRAWS, FEWEST_EFFECTIVE_DRAWS = 12_000, 300
# Beyond this, the network's own log Z is seldom confirmed, and its estimate flatters it.
MOST_AXES_ALONE = 64
SMALLEST_GAIN = 0.02  # nats; for less, the energy stays the network's alone
PROPOSAL_BONUS = 0.03  # nats for a whole share: of equals, the blend that is quickest to sample


@torch.no_grad()
def blended(
    latent: Latent, splits: Splits, sigmas: list[float], network_merit: float, seed: int
) -> Latent:
    """`network_merit` is the network's own validation score, as a density over its y."""
    train, val = (latent.transform.forward(rows.x)[0] for rows in (splits.train, splits.val))
    generator, weights = generator_for(seed, "blending"), splits.train.weights
    ensemble = MixtureEnsemble.fit(latent.mixture, train, weights, val, generator)
    proposal = HeavyTailed(ensemble.mixture, BLENDED_HEAVY_SHARE)
    draws = proposal.sample(DRAWS, generator)
    of_draws, of_rows = proposal(draws), proposal(val)

    def merits(sigma: float) -> dict[tuple[float, float], float]:
        network = latent.network.at(sigma)
        gains, lead = of_draws - network(draws), splits.val.mean(of_rows - network(val))
        return {
            (sigma, share): (1 - share) * lead
            - splits.val.mean(of_rows)
            - _log_z((1 - share) * gains)
            for share in SHARES
        }

    # The mixture regularises, so the network can be read at less blur than it could alone.
    found: dict[tuple[float, float], float] = {}
    for sigma in [each for each in sigmas if each <= latent.network.sigma][-3:]:
        found |= merits(sigma)
    sigma, share = max(found, key=lambda choice: found[choice] + PROPOSAL_BONUS * choice[1])
    if val.shape[1] <= MOST_AXES_ALONE and not found[sigma, share] > network_merit + SMALLEST_GAIN:
        return latent
    log.info("Validation rows give mixtures %.0f%% of the energy.", 100 * share)
    final = ensemble.refitted(torch.cat([val, train]), torch.cat([splits.val.weights, weights]))
    return replace(latent, network=latent.network.at(sigma), mixture=final.mixture, share=share)


def _log_z(log_weights: Tensor) -> float:
    """An upper estimate, since an uncertain log Z is usually too low."""
    if not effective_size(log_weights) >= FEWEST_EFFECTIVE_DRAWS:
        return math.inf
    value, stderr = log_mean_weight(log_weights)
    return value + 2 * stderr
