"""Baselines for images, as flat float64 rows: a mixture on principal components, and a KDE."""

import math
from typing import Self

import torch
from torch import Tensor

from ebm.baselines.kde import KDE
from ebm.distributions.gmm import GMM
from ebm.distributions.mixture import Mixture
from ebm.tensors import in_chunks, seeded

MOST_AXES, ROWS_AN_AXIS, MOST_COMPONENTS = 50, 20, 64


class PrincipalGMM:
    """A tuned GMM on the leading principal components, and one Gaussian variance for the rest."""

    def __init__(self, random_state: int = 0) -> None:
        self.random_state = random_state

    def fit(self, x: Tensor, validation: Tensor) -> Self:
        d, self.mean = x.shape[1], x.mean(0)
        count = max(1, min(MOST_AXES, d // 2, len(x) // ROWS_AN_AXIS))
        with seeded(self.random_state):
            axes = torch.svd_lowrank((x - self.mean).float(), min(2 * count, d), niter=4)[2]
        self.axes = torch.linalg.qr(axes[:, :count].double()).Q
        held, rest = self._split(validation)
        self.variance = max(float(rest.square().sum(1).mean()) / (d - count), 1e-8)
        self.gmm = GMM(
            None, "full", None, 1, MOST_COMPONENTS, tol=0.02, random_state=self.random_state
        )
        self.gmm.fit(self._split(x)[0], held)
        return self

    @property
    def setting(self) -> str:
        return f"{self.gmm.n_components_} components on {self.axes.shape[1]} principal axes"

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        along = (x - self.mean) @ self.axes
        return along, x - self.mean - along @ self.axes.T

    def score_samples(self, x: Tensor) -> Tensor:
        (along, rest), (d, count) = self._split(x), self.axes.shape
        volume = (d - count) * math.log(2 * math.pi * self.variance)
        return self.gmm.score_samples(along) - (rest.square().sum(1) / self.variance + volume) / 2

    def sample(self, n: int, seed: int) -> Tensor:
        """Without the remaining variance, which would only add speckle."""
        return self.mean + self.gmm.sample(n, seed) @ self.axes.T

    def denoise(self, y: Tensor, sigma: float) -> Tensor:
        (along, rest), clean = self._split(y), self.gmm.mixture_
        blur = sigma**2 * torch.eye(clean.dim)
        noisy = Mixture(clean.weights, clean.means, clean.covariances + blur)
        pulls = noisy.standardised(along) * noisy.log_joint(along).softmax(1)[:, None]
        along = along - sigma**2 * noisy.unstandardised(pulls)
        return self.mean + along @ self.axes.T + rest * self.variance / (self.variance + sigma**2)


class PixelKDE(KDE):
    @property
    def setting(self) -> str:
        return f"bandwidth {self.bandwidth_:.2g} on {len(self.rows_)} images"

    def denoise(self, y: Tensor, sigma: float) -> Tensor:
        variance = self.bandwidth_**2 + sigma**2

        def centres(rows: Tensor) -> Tensor:
            return (torch.cdist(rows, self.rows_).square() / (-2 * variance)).softmax(
                1
            ) @ self.rows_

        return y.lerp(in_chunks(centres, y, 256), sigma**2 / variance)
