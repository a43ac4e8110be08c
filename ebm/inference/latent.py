"""The energy's share of a table's model: a density over the coordinates x of its axes."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ebm.distributions.bernoulli import BitMixture
from ebm.distributions.mixture import Mixture
from ebm.distributions.proposal import HeavyTailed
from ebm.errors import EBMError
from ebm.inference import gaps
from ebm.inference.conditional import Conditional
from ebm.inference.gaps import Noise
from ebm.nets.anchored import Anchored
from ebm.nets.blend import Blend
from ebm.nets.network_energy import NetworkEnergy
from ebm.normalizer import LogZ, binary_log_z, explored_log_z
from ebm.normalizer.importance import by_importance
from ebm.operations import affine
from ebm.samplers import Gibbs, Ladder
from ebm.samplers.strategies import Sampler, Target
from ebm.tensors import generator_for
from ebm.transforms.transform import Transform

CHUNK_VALUES = 2**22
BLENDED_HEAVY_SHARE = 0.1
FARTHEST_WARPED = 4.5  # standard deviations, which a Gaussian passes 7 times in a million
FAR_CONDITION = 6.0  # likewise


def over_columns(mixture: Mixture, transform: Transform) -> Mixture:
    """A mixture over y before the columns are mixed, where a cell of a row is one coordinate."""
    mapped = mixture.mapped(transform.inverse_matrix, torch.zeros(()))
    # Columns that are nearly copies would otherwise be singular to within rounding.
    jitter = 1e-13 * mapped.covariances.diagonal(dim1=1, dim2=2).diag_embed()
    return replace(mapped, covariances=mapped.covariances + jitter)


class _Axes:
    gap_draws = 64

    def log_density(self, x: Tensor) -> Tensor:
        """log p(x) + log Z, for complete coordinates."""
        raise NotImplementedError

    def completions(self, x: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        """Draws (rows, draws, d) of the NaNs, with log weights of mean Z · p(the other cells)."""
        raise NotImplementedError

    def tame(self, x: Tensor, given: Tensor) -> Tensor:
        """Those completions of the row `given` that are fit to offer as samples."""
        return x

    def marginal_log_density(self, x: Tensor) -> Tensor:
        """log p(observed cells) + log Z."""
        gappy, result = x.isnan().any(1), x.new_empty(len(x))
        result[~gappy] = self.log_density(x[~gappy])
        if gappy.any():
            noise = Noise.shared(self.gap_draws, x.shape[1])
            parts = x[gappy].split(max(1, CHUNK_VALUES // (self.gap_draws * x.shape[1])))
            totals = [self.completions(part, noise)[1].logsumexp(1) for part in parts]
            result[gappy] = torch.cat(totals) - math.log(self.gap_draws)
        return result


@dataclass(frozen=True)
class Latent(_Axes):
    """p(x) = exp(−E(y)) · |det ∂y/∂x| / Z, with y = transform(x)."""

    transform: Transform
    network: NetworkEnergy
    mixture: Mixture  # close to the density, over y
    top_sigma: float | None  # the top of the noise ladder, if there was one
    share: float = 0.0  # of the mixture in a blend
    ceiling: float | None = None  # of a blend's log weights; without it there is only the network
    kind = "real"

    @cached_property
    def energy(self) -> NetworkEnergy | Blend:
        if self.ceiling is None:
            return self.network
        proposal = HeavyTailed(self.mixture, BLENDED_HEAVY_SHARE)
        return Blend(self.network, proposal, self.share, self.ceiling)

    @cached_property
    def target(self) -> Target:
        if isinstance(self.energy, Blend):  # so near to its mixture that it needs no ladder
            return Target(self.energy, self.energy.proposal)
        return Target(self.energy, HeavyTailed(self.mixture), self.top_sigma)

    @cached_property
    def column_mixture(self) -> Mixture:
        return over_columns(self.mixture, self.transform)

    @cached_property
    def _spreads(self) -> Tensor:
        return self.column_mixture.moments()[1].diagonal().sqrt()

    @cached_property
    def precise(self) -> "Latent":
        return replace(self, network=self.network.precise())

    @property
    def setting(self) -> str:
        if self.transform.support:
            return "scaled columns"
        start = ", started from a GMM" if isinstance(self.network.net, Anchored) else ""
        start = f", {self.share:.0%} from mixtures" if self.share else start
        return f"sigma {self.network.sigma:.2g}, transform {self.transform.kind}{start}"

    def estimate_log_z(self, seed: int) -> LogZ:
        if isinstance(self.energy, Blend):  # bounded weights leave no hidden mass to search for
            direct = by_importance(
                *self.target[:2], generator_for(seed, "normalizer"), bounded=True
            )
            if direct.converged:
                return direct
        return explored_log_z(self.target, self.mixture, seed)

    def log_density(self, x: Tensor) -> Tensor:
        y, log_det = self.transform.forward(x)
        return log_det - self.energy(y)

    def tame(self, x: Tensor, given: Tensor) -> Tensor:
        """Heavy tails insure the likelihood, but undoing a warp makes them astronomical."""
        if not self.transform.warp:
            return x
        expected = self.transform.columnwise(self.filled_centrally(given))[0].abs()
        limits = torch.maximum(FARTHEST_WARPED * self._spreads, expected + 2 * self._spreads)
        return x[(self.transform.columnwise(x)[0].abs() <= limits).all(1)]

    def far_cells(self, x: Tensor) -> Tensor:
        """Those far beyond the training rows of their column."""
        return self.transform.columnwise(x)[0].abs() > FAR_CONDITION * self._spreads

    def log_weights(self, w: Tensor) -> Tensor:
        """log(exp(−E) / column_mixture), at draws of the latter."""
        y, energy = (w @ self.transform.matrix).float(), self.energy
        if isinstance(energy, Blend):
            over_y = energy.log_gaussian_weights(y)
        else:
            over_y = HeavyTailed(self.mixture).both_energies(y)[1] - energy(y)
        return over_y.double() - self.transform.matrix.slogdet().logabsdet

    def completions(self, x: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        mixture, transform, count = self.column_mixture, self.transform, noise.uniform.shape[1]
        w, log_slopes = transform.columnwise(x)
        log_dets = (
            log_slopes.masked_fill(x.isnan(), 0).sum(1) + transform.matrix.slogdet().logabsdet
        )
        empty = x.isnan()
        draws, log_weights = w[:, None].repeat(1, count, 1), x.new_zeros(len(x), count)
        for rows, filled, log_seen in gaps.completions(mixture, w, noise):
            draws[rows], log_weights[rows] = filled, (log_seen + log_dets[rows])[:, None]
        if (gappy := empty.any(1)).any():
            log_weights[gappy] += self.log_weights(draws[gappy].flatten(0, 1)).view(-1, count)
        # Each column's gaps are gathered at its top, so that observed cells are not inverted too.
        tops = empty.argsort(dim=0, descending=True)[: max(1, int(empty.sum(0).max()))]
        tops = tops[:, None].expand(-1, count, -1)
        inverted = transform.columnwise_inverse(draws.gather(0, tops).flatten(0, 1), refined=False)
        draws.scatter_(0, tops, inverted.view_as(tops))
        return torch.where(empty[:, None], draws, x[:, None]), log_weights

    def filled_centrally(self, x: Tensor) -> Tensor:
        """`x` with each gap at the mixture's conditional mean."""
        if not x.isnan().any():
            return x
        w, noise = self.transform.columnwise(x)[0], Noise.shared(32, x.shape[1])
        for rows, draws, _ in gaps.completions(self.column_mixture, w, noise):
            w[rows] = draws.mean(1)
        return torch.where(x.isnan(), self.transform.columnwise_inverse(w), x)

    def draw(
        self, x: Tensor, n: int, sampler: Sampler | None, generator: torch.Generator
    ) -> Tensor:
        """n completions of one row of coordinates (1, d), whose NaNs are free."""
        sampler = sampler or Ladder()
        if not isinstance(sampler, Sampler) or isinstance(sampler, Gibbs):
            raise EBMError(
                "This table is sampled by sampler=ladder, mala, hmc or langevin; from Python, by "
                "an object such as ebm.samplers.Markov(HMC())."
            )
        if x.isnan().all():
            return self.transform.inverse(sampler.draw(self.target, n, generator))
        if not x.isnan().any():
            return x.expand(n, -1)
        free = Conditional.of(self.transform, self.column_mixture, x)
        target = Target(free.restricted(self.energy), HeavyTailed(free.mixture))
        return free.rows(sampler.draw(target, n, generator))


@dataclass(frozen=True)
class BitLatent(_Axes):
    """p(x) = exp(−E(x)) / Z, over rows of zeros and ones."""

    network: NetworkEnergy
    mixture: BitMixture
    kind, setting, gap_draws = "binary", "", 128

    @property
    def energy(self) -> NetworkEnergy:
        return self.network

    @cached_property
    def precise(self) -> "BitLatent":
        return replace(self, network=self.network.precise())

    def estimate_log_z(self, seed: int) -> LogZ:
        return binary_log_z(self.energy, self.mixture, seed)

    def log_density(self, x: Tensor) -> Tensor:
        return -self.energy(x)

    def completions(self, x: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        uniform = torch.cat([noise.uniform[..., None], torch.special.ndtr(noise.normal)], 2)
        draws = self.mixture.completed(x, uniform)
        flat = draws.flatten(0, 1)
        log_ratio = (self.mixture(flat) - self.energy(flat)).view(draws.shape[:2])
        return draws, log_ratio + self.mixture.log_prob(x)[:, None]

    def draw(
        self, x: Tensor, n: int, sampler: Sampler | None, generator: torch.Generator
    ) -> Tensor:
        sampler, free, mixture = sampler or Gibbs(), x[0].isnan(), self.mixture
        if not isinstance(sampler, Gibbs):
            raise EBMError("A binary table is sampled by sampler=gibbs, or ebm.samplers.Gibbs().")
        draws = x.repeat(n, 1)
        if free.any():
            energy = affine(self.energy, x.nan_to_num().float(), torch.eye(len(free))[free])
            conditional = BitMixture(
                mixture.log_joint(x)[0].log_softmax(0), mixture.logits[:, free]
            )
            draws[:, free] = sampler.draw(Target(energy, conditional), n, generator).double()
        return draws
