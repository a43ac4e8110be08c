"""A tractable stand-in for a density: where chains start and importance draws come from."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from ebm.derivatives import Derivatives, EnergyFunction
from ebm.derivatives import energy as value_of
from ebm.distributions.mixture import Mixture
from ebm.operations import Sum
from ebm.tensors import UNDERFLOW, in_chunks, log_sum, uniform_like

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

    @cached_property
    def _log_peaks(self) -> tuple[Tensor, Tensor]:
        """log q(μₖ, k) of the Gaussian and the t."""
        d, scales = self.mixture.dim, self.mixture.log_scales
        light = math.log(1 - self.heavy_share) - d / 2 * math.log(2 * math.pi)
        heavy = math.log(self.heavy_share) - d / 2 * math.log(FREEDOM * math.pi)
        heavy += math.lgamma((FREEDOM + d) / 2) - math.lgamma(FREEDOM / 2)
        return (scales + light).float(), (scales + heavy).float()

    def _terms(self, squared: Tensor, k: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """log q(x, k) from the Gaussian and the t, given squared Mahalanobis distances."""
        light, heavy = (peaks[k] for peaks in self._log_peaks)
        squared = squared.clamp(max=1e30).float()
        spread = (squared / FREEDOM).add_(1).log()
        return light.add(squared, alpha=-0.5), heavy.add(spread, alpha=-(FREEDOM + self.dim) / 2)

    def both_energies(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """−log q, and the same for the Gaussian mixture alone."""

        def chunk(rows: Tensor) -> Tensor:
            terms = self._terms(self.mixture.squared_distances(rows))
            return torch.stack([log_sum(each) for each in terms], 1)

        light, heavy = in_chunks(chunk, x, self.mixture.chunk_rows).to(x).unbind(1)
        return -light.logaddexp(heavy), math.log(1 - self.heavy_share) - light

    def __call__(self, x: Tensor) -> Tensor:
        return self.both_energies(x)[0]

    def with_responsibilities(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """−log q(x) and q(k | x), in float32."""

        def chunk(rows: Tensor) -> Tensor:
            terms = torch.logaddexp(*self._terms(self.mixture.squared_distances(rows)))
            total = log_sum(terms)[:, None]
            return torch.cat([-total, (terms - total).clamp_(min=UNDERFLOW).exp_()], 1)

        both = in_chunks(chunk, x, self.mixture.chunk_rows)
        return both[:, 0], both[:, 1:]

    def sweep(self, x: Tensor, *_: object) -> Derivatives:
        offsets = self.mixture.standardised(x)
        squared = offsets.square().sum(1)
        terms = torch.cat(self._terms(squared), 1)
        total = log_sum(terms)
        light, heavy = (terms - total[:, None]).clamp(min=UNDERFLOW).exp().chunk(2, 1)
        pull = light + heavy * (FREEDOM + self.dim) / (FREEDOM + squared)
        gradient = self.mixture.unstandardised(offsets * pull[:, None])
        return Derivatives(-total.to(x), gradient, None, None)

    def sample(self, n: int, generator: torch.Generator) -> Tensor:
        """Float32 draws, the networks' precision."""
        return self.sample_with_bounds(n, generator)[0]

    def sample_with_bounds(self, n: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Draws, and an upper bound on each one's energy: that of its own component alone."""
        normal = partial(torch.randn, generator=generator, device=generator.device)
        chi_squared = normal(n, FREEDOM).square().mean(1, keepdim=True)
        heavy = uniform_like(chi_squared, generator) < self.heavy_share
        components = self.mixture.components(n, generator)
        offsets = normal(n, self.dim) * torch.where(heavy, chi_squared.rsqrt(), 1)
        bounds = -torch.logaddexp(*self._terms(offsets.square().sum(1), components))
        return self.mixture.placed(components, offsets), bounds


@runtime_checkable
class Reweighted(Protocol):
    """An energy that is made from a proposal, and so knows its weights against that one sooner."""

    @property
    def proposal(self) -> Proposal: ...

    def log_weights(self, y: Tensor) -> Tensor: ...


def log_ratio(energy: EnergyFunction, proposal: Proposal, x: Tensor) -> Tensor:
    """The log importance weights log(exp(−E) / q)."""
    if isinstance(energy, Reweighted) and energy.proposal is proposal:
        return energy.log_weights(x)
    return proposal(x) - value_of(energy, x)


def importance_log_weights(energy: EnergyFunction, proposal: Proposal, x: Tensor) -> Tensor:
    return in_chunks(lambda rows: log_ratio(energy, proposal, rows), x, WEIGHED_ROWS).double()


def bridge(start: EnergyFunction, end: EnergyFunction, temperatures: int) -> list[EnergyFunction]:
    """A geometric path, with steps that shrink toward both ends, where it changes fastest."""
    betas = [math.sin(math.pi / 2 * i / temperatures) ** 2 for i in range(1, temperatures)]
    return [start, *(Sum([(1 - beta, start), (beta, end)]) for beta in betas), end]
