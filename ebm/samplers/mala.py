"""The Metropolis-adjusted Langevin algorithm."""

from dataclasses import dataclass, field

from ebm.samplers.hmc import HMC


@dataclass(frozen=True)
class MALA(HMC):
    """x′ = x − ½h²∇E + hz, accepted by Metropolis' rule: HMC with one leapfrog step."""

    leapfrog_steps: int = field(default=1, init=False)
    target_acceptance: float = 0.574
