"""Mixtures of independent bits: p(x) = Σₖ πₖ Πⱼ pₖⱼ^xⱼ (1 − pₖⱼ)^(1 − xⱼ)."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ebm.derivatives import Derivatives
from ebm.distributions.tuning import tuning_split
from ebm.errors import EBMError
from ebm.tensors import as_rows, generator_for, in_chunks, uniform_like

SIZES = (1, 2, 4, 8, 16, 32, 64, 100, 200, 400)
SMOOTHINGS = (1.0, 0.1, 0.3, 3.0, 10.0)
PATIENCE, MOST_ITERATIONS, TOLERANCE = 1, 150, 5e-4
CHUNK_ROWS = 2048


@dataclass(frozen=True)
class BitMixture:
    """The distribution. Called, it gives its energy −log p. NaN bits are summed out."""

    log_weights: Tensor  # (K,)
    logits: Tensor  # (K, d)

    @property
    def dim(self) -> int:
        return self.logits.shape[1]

    def to(self, device: torch.device) -> "BitMixture":
        return BitMixture(self.log_weights.to(device), self.logits.to(device))

    def log_joint(self, x: Tensor) -> Tensor:
        x, log_zero = x.float(), logsigmoid(-self.logits)
        base = (
            log_zero.sum(1)
            if x.is_cpu and not x.isnan().any()
            else x.isfinite().float() @ log_zero.T
        )
        return torch.addmm(base + self.log_weights, x.nan_to_num(), self.logits.T)

    def log_prob(self, x: Tensor) -> Tensor:
        return in_chunks(lambda rows: self.log_joint(rows).logsumexp(1), x, CHUNK_ROWS).to(x)

    def __call__(self, x: Tensor) -> Tensor:
        return -self.log_prob(x)

    def sweep(self, x: Tensor, *_: object) -> Derivatives:
        joint = self.log_joint(x)
        return Derivatives(-joint.logsumexp(1), -joint.softmax(1) @ self.logits, None, None)

    def sample(self, n: int, generator: torch.Generator) -> Tensor:
        chosen = torch.multinomial(self.log_weights.exp(), n, True, generator=generator)
        return torch.bernoulli(self.logits.sigmoid()[chosen], generator=generator)

    def completed(self, x: Tensor, uniform: Tensor) -> Tensor:
        """Draws (rows, draws, d) of the NaN bits, from `uniform` (rows or 1, draws, d + 1)."""
        picks = uniform[..., 0].expand(len(x), -1).float().contiguous()
        chosen = torch.searchsorted(self.log_joint(x).softmax(1).cumsum(1), picks)
        drawn = uniform[..., 1:] < self.logits.sigmoid()[chosen.clamp(max=len(self.logits) - 1)]
        return torch.where(x.isnan()[:, None], drawn, x[:, None])

    def filled(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """`x` with one draw in each gap."""

        def fill(rows: Tensor) -> Tensor:
            uniform = uniform_like(rows.new_empty(len(rows), 1, self.dim + 1), generator)
            return self.completed(rows, uniform)[:, 0]

        return in_chunks(fill, x, CHUNK_ROWS)


class BernoulliMixture:
    """Fitted by EM. An omitted size or `smoothing` is chosen by held-out likelihood.

    Each component starts with `smoothing` imagined rows at the overall means.
    """

    def __init__(
        self,
        n_components: int | None = None,
        smoothing: float | None = None,
        max_components: int = SIZES[-1],
        random_state: int | None = 0,
    ) -> None:
        self.n_components, self.smoothing = n_components, smoothing
        self.max_components, self.random_state = max_components, random_state

    def fit(self, x: Any, validation: Any = None) -> Self:
        """Tuning uses `validation`, or else holds out a fifth of `x` and refits."""
        x, self._generator = _bits(x), generator_for(self.random_state)
        kept, held = tuning_split(x, None, self.random_state) if validation is None else (x, None)
        held = _bits(validation, x.shape[1]) if held is None else held
        rows = _Counted(kept)

        def held_out_score(bits: BitMixture) -> float:
            return float(bits.log_prob(held).mean())

        smoothings = [self.smoothing] if self.smoothing else SMOOTHINGS
        sizes = [size for size in SIZES if size <= min(self.max_components, len(kept))]
        fits: list[BitMixture] = []
        for size in [self.n_components] if self.n_components else sizes:
            fits.append(rows.fitted(rows.start(size, self._generator), smoothings[0]))
            if (
                len(fits) - 1 - max(range(len(fits)), key=lambda i: held_out_score(fits[i]))
                > PATIENCE
            ):
                break
        best = max(fits, key=held_out_score)
        refits = {smoothing: rows.fitted(best, smoothing) for smoothing in smoothings}
        self.smoothing_ = max(refits, key=lambda smoothing: held_out_score(refits[smoothing]))
        self.bits_, self.n_components_ = refits[self.smoothing_], len(best.logits)
        if validation is None:
            self.bits_ = _Counted(x).fitted(self.bits_, self.smoothing_)
        return self

    def score_samples(self, x: Any) -> Tensor:
        return self.bits_.log_prob(_bits(x, self.bits_.dim))

    def sample(self, n: int = 1, seed: int | None = None) -> Tensor:
        return self.bits_.sample(n, generator_for(seed)).double()


def _bits(x: Any, columns: int | None = None) -> Tensor:
    rows = as_rows(x, columns)
    if not ((rows == 0) | (rows == 1) | rows.isnan()).all():
        raise EBMError("A Bernoulli mixture takes rows of zeros and ones.")
    return rows


class _Counted:
    """Distinct rows with their counts: binary tables repeat themselves."""

    def __init__(self, x: Tensor) -> None:
        codes, counts = x.nan_to_num(2).byte().unique(dim=0, return_counts=True)
        self.x, self.counts = codes.float().masked_fill(codes == 2, math.nan), counts.float()
        self.means = ((x.nansum(0) + 0.5) / (x.isfinite().sum(0) + 1)).float()

    def start(self, size: int, generator: torch.Generator) -> BitMixture:
        few = size > len(self.x)
        seeds = self.x[torch.multinomial(self.counts, size, few, generator=generator)]
        chances = torch.where(seeds.isnan(), self.means, (seeds + self.means) / 2)
        return BitMixture(torch.full((size,), -math.log(size)), chances.logit(1e-6))

    def fitted(self, bits: BitMixture, smoothing: float) -> BitMixture:
        ones, gaps, likelihood = self.x.nan_to_num(), self.x.isnan().float(), -math.inf
        gappy = bool(gaps.any())
        for _ in range(MOST_ITERATIONS):
            joint = bits.log_joint(self.x)
            totals = joint.logsumexp(1, keepdim=True)
            # The clamp avoids slow denormals.
            shares = joint.sub_(totals).clamp_(min=-40).exp_().mul_(self.counts[:, None]).T
            mass = shares.sum(1, keepdim=True)
            seen = mass - shares @ gaps if gappy else mass
            chances = (shares @ ones + smoothing * self.means) / (seen + smoothing)
            bits = BitMixture((mass[:, 0] + 1e-3).log().log_softmax(0), chances.logit(1e-6))
            previous, likelihood = likelihood, float(self.counts @ totals / self.counts.sum())
            if abs(likelihood - previous) < TOLERANCE:
                break
        return bits
