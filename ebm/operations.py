"""The two ways to build an energy from others, each of which keeps their fast sweeps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ebm.derivatives import Derivatives, EnergyFunction, derivatives, energy

# From new coordinates to an energy's own, and whatever that adds to the energy, as a Jacobian does.
Mapping = Callable[[Tensor], tuple[Tensor, Tensor | float]]


@dataclass(frozen=True)
class Sum:
    """x ↦ Σ weight · E(x, σ)."""

    terms: Sequence[tuple[float, EnergyFunction]]

    def __call__(self, x: Tensor, sigma: Tensor | None = None) -> Tensor:
        return torch.stack([w * energy(term, x, sigma).to(x) for w, term in self.terms if w]).sum(0)

    def sweep(self, x: Tensor, sigma: Tensor | None = None, *_: object) -> Derivatives:
        value, gradient = x.new_zeros(len(x)), torch.zeros_like(x)
        for weight, term in self.terms:
            if weight:
                found = derivatives(term, x, sigma)
                value = value.add(found.value.to(x), alpha=weight)
                gradient = gradient.add(found.gradient, alpha=weight)
        return Derivatives(value, gradient, None, None)


@dataclass(frozen=True)
class Composed:
    """z ↦ E(x, kσ) + extra, where x, extra = mapping(z) and k is `sigma_scale`."""

    energy: EnergyFunction
    mapping: Mapping
    sigma_scale: float = 1.0

    def _scaled(self, sigma: Tensor | None) -> Tensor | None:
        return None if sigma is None else sigma * self.sigma_scale

    def __call__(self, z: Tensor, sigma: Tensor | None = None) -> Tensor:
        x, extra = self.mapping(z)
        return (energy(self.energy, x, self._scaled(sigma)) + extra).to(z)

    def sweep(self, z: Tensor, sigma: Tensor | None = None, *_: object) -> Derivatives:
        with torch.inference_mode(False), torch.enable_grad():
            z = z.detach().clone().requires_grad_()
            x, extra = self.mapping(z)
            with torch.no_grad():
                found = derivatives(self.energy, x.detach(), self._scaled(sigma))
                value = (found.value + extra).to(z)
            first_order = (x * found.gradient).sum() + torch.as_tensor(extra).sum()
            return Derivatives(value, torch.autograd.grad(first_order, z)[0], None, None)


def affine(energy: EnergyFunction, origin: Tensor, basis: Tensor) -> Composed:
    """z ↦ E(origin + z @ basis): the energy on a plane, or in rotated and rescaled coordinates."""
    return Composed(energy, lambda z: (origin + z.to(basis) @ basis, 0.0))


def flattened(energy: EnergyFunction, shape: Sequence[int]) -> EnergyFunction:
    """The energy over flat rows, which is what transitions move."""
    return energy if len(shape) == 1 else Composed(energy, lambda z: (z.view(-1, *shape), 0.0))


@dataclass(frozen=True)
class Bound:
    """x ↦ E(x, σ, context) at a fixed σ or context. A context's rows repeat to fill a batch."""

    energy: EnergyFunction
    sigma: float | None = None
    context: Tensor | None = None

    def _sigma(self, x: Tensor, sigma: Tensor | None) -> Tensor | None:
        return sigma if self.sigma is None else x.new_full((len(x),), self.sigma)

    def __call__(self, x: Tensor, sigma: Tensor | None = None) -> Tensor:
        return energy(self.energy, x, self._sigma(x, sigma), self.context)

    def sweep(
        self,
        x: Tensor,
        sigma: Tensor | None = None,
        directions: Tensor | None = None,
        level: bool = False,
    ) -> Derivatives:
        return derivatives(self.energy, x, self._sigma(x, sigma), directions, level, self.context)
