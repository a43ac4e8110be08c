"""The posterior mean of clean rows, under Gaussian noise stated in the data's own units."""

import torch
from torch import Tensor

from ebm.baselines.gmm import GMM
from ebm.baselines.mixture import Mixture
from ebm.inference.gaps import Noise, completions
from ebm.inference.latent import Latent
from ebm.samplers.chains import resample
from ebm.tensors import generator_for
from ebm.transforms.schema import Schema

DRAWS, GUIDE_ROWS = 256, 20_000


class Denoiser:
    """E[clean | noisy] by importance sampling.

    The warp makes such noise non-Gaussian in the network's coordinates, so Tweedie's formula does
    not apply. Instead, a mixture fitted to the model in the data's units has a closed-form
    posterior; draws from it are reweighted by the ratio of the energy's density to the mixture's.
    `sigma` has one entry a column. Categories, and columns where it is zero, are held fixed.
    """

    def __init__(self, latent: Latent, schema: Schema, sigma: Tensor) -> None:
        self.latent, self.schema = latent, schema
        generator, proposal = generator_for(0), latent.target.proposal
        pool = proposal.sample(4 * GUIDE_ROWS, generator)
        y = pool[resample(proposal(pool) - latent.level(pool), GUIDE_ROWS, generator)]
        clean = self._unfold(latent.transform.inverse(y))
        size = max(1, min(48, GUIDE_ROWS // (3 * y.shape[1] ** 2)))
        self.guide = GMM(size, ridge=1e-4, restarts=1, tol=3e-3).fit(clean).mixture_
        self.noisy = (sigma[schema.modelled] > 0) & torch.tensor(
            [not c.levels for c in schema.axes]
        )
        variances = torch.where(self.noisy, sigma[schema.modelled] ** 2, 0.0)
        # The joint law of (clean, noisy), in which the clean half is a gap to fill.
        covariances = self.guide.covariances.repeat(1, 2, 2)
        d = len(variances)
        covariances[:, d:, d:] += (variances + 1e-8 * clean.var(0)).diag()
        self.joint = Mixture(self.guide.weights, self.guide.means.repeat(1, 2), covariances)

    def _unfold(self, x: Tensor) -> Tensor:
        """Coordinates with the atoms' gaps closed, which are the data's units."""
        pairs = zip(self.schema.axes, x.T, strict=True)
        return torch.stack(
            [c.decode(axis, valid=False) if c.atoms else axis for c, axis in pairs], 1
        )

    def __call__(self, values: Tensor) -> Tensor:
        schema = self.schema
        seen = values.masked_fill(schema.unseen(values), torch.nan)[:, schema.modelled]
        d, means = seen.shape[1], torch.empty_like(seen)
        rows_in = torch.cat([torch.full_like(seen, torch.nan), seen], 1)
        for rows, filled, _ in completions(self.joint, rows_in, Noise.shared(DRAWS, 2 * d)):
            draws = filled[..., :d]
            log_weights = self._log_ratio(draws.flatten(0, 1)).view(len(rows), DRAWS)
            means[rows] = (log_weights.softmax(1)[..., None] * draws).sum(1)
        result = values.clone()
        result[:, schema.modelled] = torch.where(self.noisy, means, values[:, schema.modelled])
        for j, column in zip(schema.modelled, schema.axes, strict=True):
            if not column.levels:
                result[:, j].clamp_(column.low, column.high)
        computed = torch.tensor([c.kind == "derived" and not c.levels for c in schema.columns])
        result = torch.where(computed, schema.with_derived(result), result)
        return result.masked_fill(values.isnan(), torch.nan)

    def _log_ratio(self, draws: Tensor) -> Tensor:
        x, log_weights = draws.clone(), -self.guide.log_prob(draws)
        for j, column in enumerate(self.schema.axes):
            if column.atoms:
                # An atom is a point, which no draw hits: those within a sliver of it stand for it.
                sliver = max(column.step, column.atom_width / 10)
                atoms = draws.new_tensor(column.atoms)
                gap, nearest = (draws[:, j, None] - atoms).abs().min(1)
                near = gap < sliver / 2
                x[:, j] = column.encode(torch.where(near, atoms[nearest], draws[:, j]), 0.0)
                log_weights += near * torch.tensor(column.atom_width / sliver).log()
        return log_weights + self.latent.log_density(x)
