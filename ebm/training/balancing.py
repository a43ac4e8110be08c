"""Weights for a blend's mixture under which the blend, not the mixture, fits the rows best."""

from dataclasses import replace

import torch
from torch import Tensor

from ebm.distributions.mixture import Mixture
from ebm.nets.blend import Blend

DRAWS, MOST_ROWS, STEPS, RATE = 48_000, 20_000, 30, 0.1
FEWEST_ROWS_A_COMPONENT = 40
PRIOR_SPREAD = 0.5  # of the change in each log weight


def balanced(blend: Blend, y: Tensor, weights: Tensor, generator: torch.Generator) -> Mixture:
    """Score matching sees least how much mass each region holds, and likelihood sees it best."""
    proposal, mixture = blend.proposal, blend.proposal.mixture
    y, weights = y[:MOST_ROWS].float(), weights[:MOST_ROWS].float()
    if len(y) < FEWEST_ROWS_A_COMPONENT * len(mixture.weights):
        return mixture
    points = torch.cat([y, proposal.sample(DRAWS, generator)])
    of_proposal, shares = proposal.with_responsibilities(points)
    gaps = of_proposal - blend.network(points)
    prior, changes = mixture.weights.float(), torch.zeros(len(mixture.weights), requires_grad=True)
    optimizer = torch.optim.Adam([changes], RATE)
    with torch.enable_grad():
        for step in range(STEPS):
            rises = (shares @ (changes.exp() / (prior @ changes.exp()))).log()  # of log q
            log_weights = rises + blend.bounded(gaps - rises)
            of_rows, of_draws = log_weights.split([len(y), DRAWS])
            likelihood = weights @ of_rows / weights.sum() - of_draws.logsumexp(0)
            optimizer.zero_grad()
            ((changes / PRIOR_SPREAD).square().sum() / (2 * len(y)) - likelihood).backward()
            optimizer.param_groups[0]["lr"] = RATE * min(1, 2 * (1 - step / STEPS))
            optimizer.step()
    return replace(mixture, weights=(mixture.weights.log() + changes.detach()).softmax(0))
