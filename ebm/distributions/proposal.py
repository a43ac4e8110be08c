"""A tractable stand-in for a density: where chains start and importance draws come from."""

import math
from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import Tensor

from ebm.derivatives import Derivatives, EnergyFunction
from ebm.derivatives import energy as value_of
from ebm.distributions.mixture import Mixture
from ebm.operations import Sum
from ebm.tensors import in_chunks, normal_like, uniform_like

HEAVY_SHARE, FREEDOM = 0.3, 4
WEIGHED_ROWS = 2048


class Proposal(Protocol):
    """A distribution that can be sampled and, called, gives its normalised energy."""

    @property
    def dim(self) -> int: ...

    def __call__(self, x: Tensor) -> Tensor: ...

    def sample(self, n: int, generator: torch.Generator) -> Tensor: ...


@dataclass(frozen=True)
class HeavyTailed:
    """A Gaussian mixture with part of each component turned into a Student t.

    The t outlasts any Gaussian tail of the target, which keeps importance weights bounded. Called,
    it gives its normalised energy −log q.
    """

    mixture: Mixture
    heavy_share: float = HEAVY_SHARE

    @property
    def dim(self) -> int:
        return self.mixture.dim

    def _terms(self, squared: Tensor) -> tuple[Tensor, Tensor]:
        """log q(x, k) from the Gaussian and the t, given squared Mahalanobis distances."""
        d, scales = self.mixture.dim, self.mixture.log_scales
        light = math.log(1 - self.heavy_share) - d / 2 * math.log(2 * math.pi)
        heavy = math.log(self.heavy_share) - d / 2 * math.log(FREEDOM * math.pi)
        heavy += math.lgamma((FREEDOM + d) / 2) - math.lgamma(FREEDOM / 2)
        tail = (squared.float() / FREEDOM + 1).log() * ((FREEDOM + d) / 2)
        return (scales + light - squared / 2).float(), (scales + heavy).float() - tail

    def energy_at(self, squared: Tensor) -> Tensor:
        return -torch.cat(self._terms(squared), 1).logsumexp(1)

    def _energy(self, x: Tensor) -> Tensor:
        return self.energy_at(self.mixture.squared_distances(x))

    def __call__(self, x: Tensor) -> Tensor:
        return in_chunks(self._energy, x.to(self.mixture.means), self.mixture.chunk_rows).to(x)

    def sweep(self, x: Tensor, *_: object) -> Derivatives:
        offsets = self.mixture.standardised(x.to(self.mixture.means))
        squared = torch.linalg.vector_norm(offsets, dim=2).square()
        terms = torch.cat(self._terms(squared), 1)
        light, heavy = terms.softmax(1).chunk(2, 1)
        pull = light + heavy * (FREEDOM + self.mixture.dim) / (FREEDOM + squared)
        gradient = offsets.mul_(pull[..., None]).flatten(1) @ self.mixture.inverse_factors.flatten(
            0, 1
        )
        return Derivatives(-terms.logsumexp(1).to(x), gradient.to(x), None, None)

    def sample(self, n: int, generator: torch.Generator) -> Tensor:
        """Float32 draws, the networks' precision."""
        chi_squared = (
            normal_like(torch.empty(n, FREEDOM, device=generator.device), generator)
            .square()
            .mean(1, keepdim=True)
        )
        heavy = uniform_like(chi_squared, generator) < self.heavy_share
        return self.mixture.sample(n, generator, torch.where(heavy, chi_squared.rsqrt(), 1)).float()


def log_ratio(energy: EnergyFunction, proposal: Proposal, x: Tensor) -> Tensor:
    """The log importance weights log(exp(−E) / q). An energy made from q may know them sooner."""
    if getattr(energy, "proposal", None) is proposal:
        return cast(Tensor, energy.log_weights(x))  # type: ignore[attr-defined]
    return proposal(x) - value_of(energy, x)


def importance_log_weights(energy: EnergyFunction, proposal: Proposal, x: Tensor) -> Tensor:
    return in_chunks(lambda rows: log_ratio(energy, proposal, rows), x, WEIGHED_ROWS).double()


def bridge(start: EnergyFunction, end: EnergyFunction, temperatures: int) -> list[EnergyFunction]:
    """A geometric path, with steps that shrink toward both ends, where it changes fastest."""
    betas = [math.sin(math.pi / 2 * i / temperatures) ** 2 for i in range(1, temperatures)]
    return [start, *(Sum([(1 - beta, start), (beta, end)]) for beta in betas), end]
