"""log Z over rows of zeros and ones: enumeration, else importance sampling, else annealing."""

import math

import torch

from ebm.derivatives import EnergyFunction
from ebm.distributions.bernoulli import BernoulliMixture, BitMixture
from ebm.nets.network_energy import CHUNK_ROWS
from ebm.normalizer.annealing import by_annealing
from ebm.normalizer.estimate import LogZ
from ebm.normalizer.importance import by_importance
from ebm.samplers import Gibbs, WithPairs
from ebm.samplers.strategies import Target
from ebm.tensors import generator_for

MOST_ENUMERATED_BITS = 20
EXPLORERS, CHAINS, MOST_MOVES = 2048, 512, 32


@torch.no_grad()
def by_enumeration(energy: EnergyFunction, dim: int) -> LogZ:
    places = torch.arange(dim)
    parts = [
        -energy((numbers[:, None] >> places & 1).float()).double()
        for numbers in torch.arange(2**dim).split(4 * CHUNK_ROWS)
    ]
    return LogZ(float(torch.cat(parts).logsumexp(0)), 0.0, "enumeration")


@torch.no_grad()
def binary_log_z(energy: EnergyFunction, mixture: BitMixture, seed: int | None = 0) -> LogZ:
    """The mixture is first joined by a mixture over the energy's own samples, as for real rows."""
    if mixture.dim <= MOST_ENUMERATED_BITS:
        return by_enumeration(energy, mixture.dim)
    generator = generator_for(seed, "normalizer")
    rows = Gibbs().draw(Target(energy, mixture), EXPLORERS, generator)
    extra = BernoulliMixture(min(64, 2 * len(mixture.logits)), 3.0).fit(rows, rows).bits_
    log_weights = torch.cat([mixture.log_weights, extra.log_weights]) - math.log(2)
    proposal = BitMixture(log_weights, torch.cat([mixture.logits, extra.logits]))
    quick = by_importance(energy, proposal, generator)
    if quick.converged:
        return quick
    samples = Gibbs().draw(Target(energy, mixture), CHAINS, generator)
    moves = min(MOST_MOVES, math.ceil(mixture.dim / 4))
    slow = by_annealing(energy, proposal, samples, CHAINS, generator, WithPairs(), moves)
    return slow.after(quick)
