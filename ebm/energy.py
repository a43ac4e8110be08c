"""Energies in the data's own units, which can be added, scaled, sampled and normalised."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction, energy
from ebm.errors import EBMError, NormalizerError
from ebm.inference.exploration import Exploration, explore
from ebm.inference.priors import ImagePrior, TablePrior
from ebm.inference.restoration import posterior_images
from ebm.normalizer import LogZ, guided_log_z
from ebm.operations import Sum
from ebm.samplers.strategies import Ladder, Sampler
from ebm.tensors import generator_for, is_count, sample_count

ANNEALING_CHAINS = 512


class Term(NamedTuple):
    weight: float
    function: EnergyFunction


class Energy:
    """E(x), for the density p(x) = exp(−E(x)) / Z.

    `function` maps a tensor (B, *shape) to (B,), in torch, so that it has a gradient. `columns`
    names the values of a flat row. A trained model gives its own through `model.as_energy()`.

    `a + b` is the product of two densities, and `0.5 * a` a tempered one. Either term of a sum may
    be a plain function, such as a negative log-likelihood.
    """

    def __init__(
        self, function: EnergyFunction, shape: Sequence[int], columns: Sequence[str] | None = None
    ) -> None:
        if not (isinstance(shape, Sequence) and shape and all(map(is_count, shape))):
            raise EBMError(f"shape must be that of one row, such as (2,), not {shape!r}.")
        self.terms, self.shape = [Term(1.0, function)], tuple(map(int, shape))
        self.columns = None if columns is None else list(columns)
        self.device, self.dtype = torch.device("cpu"), torch.get_default_dtype()

    def _with(self, terms: list[Term], shape: Sequence[int] | None = None) -> "Energy":
        made = Energy(terms[0].function, shape or self.shape, self.columns)
        made.terms, made.device, made.dtype = terms, self.device, self.dtype
        return made

    def __call__(self, x: Tensor) -> Tensor:
        """(B, *shape) to (B,), on the device of `x`, with a gradient if `x` has one."""
        return Sum(self.terms)(self._checked(x))

    def _checked(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor) or x.shape[1:] != self.shape or not x.is_floating_point():
            found = f"{x.dtype} {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise EBMError(f"Expected a tensor of floats (B, *{self.shape}), got {found}.")
        return x

    def score(self, x: Tensor) -> Tensor:
        """−∇E(x), shaped like `x`. It can be differentiated again if `x` requires a gradient."""
        again = self._checked(x).requires_grad and torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            x = x if again else x.detach().clone().requires_grad_()
            values = [weight * energy(function, x) for weight, function in self.terms]
            if not all(value.requires_grad for value in values):
                raise EBMError(
                    "A term has no gradient. Write it in torch, without NumPy or detach."
                )
            total = torch.stack([value.sum().to(x) for value in values]).sum()
            return -torch.autograd.grad(total, x, create_graph=again, materialize_grads=True)[0]

    def __add__(self, other: "Energy | EnergyFunction") -> "Energy":
        if isinstance(other, int) and other == 0:  # where Python's sum() starts
            return self
        if not callable(other):
            return NotImplemented
        if not isinstance(other, Energy):
            return self._with([*self.terms, Term(1.0, other)])
        if other.shape != self.shape or (
            self.columns and other.columns and self.columns != other.columns
        ):
            ours, theirs = (each.columns or each.shape for each in (self, other))
            raise EBMError(f"Cannot add an energy over {ours} to one over {theirs}.")
        total = self._with(self.terms + other.terms)
        total.columns = self.columns or other.columns
        return total

    __radd__ = __add__

    def __mul__(self, factor: float) -> "Energy":
        if not isinstance(factor, Real):
            return NotImplemented
        return self._with([Term(weight * float(factor), f) for weight, f in self.terms])

    __rmul__ = __mul__

    def __sub__(self, other: "Energy | EnergyFunction") -> "Energy":
        return self + -1 * (other if isinstance(other, Energy) else Energy(other, self.shape))

    def to(self, device: torch.device | str = "cpu", dtype: torch.dtype | None = None) -> "Energy":
        """The same energy, whose `sample` and `log_z` call its terms with tensors of this kind."""
        made = self._with(self.terms)
        made.device, made.dtype = torch.device(device), dtype or self.dtype
        return made

    def given(self, fixed: Mapping[str | int, float]) -> "Energy":
        """The energy of the other columns, with these, by name or position, held fixed."""
        if len(self.shape) != 1:
            raise EBMError("Only a flat row has columns to fix; add a likelihood instead.")
        names, row = self.columns or [], torch.full(self.shape, math.nan, dtype=torch.float64)
        for key, value in fixed.items():
            position = names.index(key) if key in names else key
            if not isinstance(position, int) or not -len(row) <= position < len(row):
                raise EBMError(f"There is no column {key!r} among {names or len(row)}.")
            row[position] = value
        if not (free := row.isnan()).any():
            raise EBMError("Leave at least one column free.")
        made = self._with([Term(w, _given(f, row)) for w, f in self.terms], [int(free.sum())])
        made.columns = [name for name, kept in zip(names, free, strict=False) if kept] or None
        return made

    @property
    def _has_images(self) -> bool:
        return any(isinstance(term.function, ImagePrior) for term in self.terms)

    def _others(self, kind: type) -> EnergyFunction | None:
        """The sum of the terms that are no `kind` of prior, for rows from a sampler."""
        terms = [(w, f) for w, f in self.terms if not isinstance(f, kind)]
        if not terms:
            return None
        return lambda x: Sum(terms)(x.to(self.device, self.dtype).view(-1, *self.shape)).to(x)

    @cached_property
    def _exploration(self) -> Exploration:
        self.score(torch.ones(2, *self.shape, device=self.device, dtype=self.dtype))
        priors = [(w, f) for w, f in self.terms if isinstance(f, TablePrior)]
        return explore(priors, self._others(TablePrior), math.prod(self.shape))

    @torch.no_grad()
    def sample(self, n: int = 1, seed: int | None = None, sampler: Sampler | None = None) -> Tensor:
        """n draws, shaped (n, *shape).

        The first call anneals particles down a trained term's noise ladder, or from a broad start
        if there is none, and fits a proposal to them. `sampler` then draws with that proposal.
        """
        n, generator = sample_count(n), generator_for(seed)
        if self._has_images:
            if sampler is not None:
                raise EBMError("An energy over images has one sampler; leave `sampler` out.")
            priors = [(w, f) for w, f in self.terms if isinstance(f, ImagePrior)]
            x = posterior_images(priors, self._others(ImagePrior), n, generator)
        else:
            found = self._exploration
            x = found.rows((sampler or Ladder()).draw(found.target, n, generator))
        return x.view(n, *self.shape).to(self.device, self.dtype)

    @torch.no_grad()
    def log_z(self, seed: int = 0) -> LogZ:
        """log ∫ exp(−E), with its standard error. Trust it only if it has `converged`."""
        if self._has_images:
            raise NormalizerError("No estimate of log Z converges on images; see model.log_prob.")
        target, generator = self._exploration.target, generator_for(seed)
        return guided_log_z(
            target.energy,
            self._exploration.mixture,
            lambda: Ladder().draw(target, ANNEALING_CHAINS, generator),
            seed,
            ANNEALING_CHAINS,
        )


def _given(function: EnergyFunction, row: Tensor) -> EnergyFunction:
    if isinstance(function, TablePrior):
        return function.given(row)

    def restricted(x: Tensor) -> Tensor:
        whole = row.to(x).repeat(len(x), 1)
        return energy(function, whole.masked_scatter(whole.isnan(), x))

    return restricted
