"""log Z over rows of zeros and ones: enumeration, else importance sampling, else annealing."""

import math

import torch

from ebm.baselines.bernoulli import BernoulliMixture, Bits
from ebm.derivatives import EnergyFunction
from ebm.nets.level import CHUNK_ROWS
from ebm.normalizer.annealing import by_annealing
from ebm.normalizer.estimate import LogZ
from ebm.normalizer.importance import by_importance
from ebm.samplers import Gibbs, WithPairs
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
def binary_log_z(energy: EnergyFunction, guide: Bits, seed: int | None = 0) -> LogZ:
    """The guide is first joined by a mixture over the energy's own samples, as for real rows."""
    if guide.dim <= MOST_ENUMERATED_BITS:
        return by_enumeration(energy, guide.dim)
    generator = generator_for(seed, "normalizer")
    rows = Gibbs().draw_bits(energy, guide, EXPLORERS, generator)
    extra = BernoulliMixture(min(64, 2 * len(guide.logits)), 3.0).fit(rows, rows).bits_
    log_weights = torch.cat([guide.log_weights, extra.log_weights]) - math.log(2)
    proposal = Bits(log_weights, torch.cat([guide.logits, extra.logits]))
    quick = by_importance(energy, proposal, generator)
    if quick.converged:
        return quick
    samples = Gibbs().draw_bits(energy, guide, CHAINS, generator)
    moves = min(MOST_MOVES, math.ceil(guide.dim / 4))
    slow = by_annealing(energy, proposal, samples, CHAINS, generator, WithPairs(), moves)
    return slow.after(quick)
