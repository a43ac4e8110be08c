"""Markov transitions for any energy, the loop that runs them, and whole samplers."""

from ebm.samplers.chains import run_chains
from ebm.samplers.diagnostics import effective_sample_size, r_hat
from ebm.samplers.flips import GibbsFlip, InformedFlip, WithPairs
from ebm.samplers.flow import Flow
from ebm.samplers.gibbs import Gibbs
from ebm.samplers.hmc import HMC
from ebm.samplers.jump import Guided
from ebm.samplers.langevin import Langevin
from ebm.samplers.mala import MALA
from ebm.samplers.strategies import Ladder, Markov

__all__ = [
    "HMC",
    "MALA",
    "Flow",
    "Gibbs",
    "GibbsFlip",
    "Guided",
    "InformedFlip",
    "Ladder",
    "Langevin",
    "Markov",
    "WithPairs",
    "effective_sample_size",
    "r_hat",
    "run_chains",
]
