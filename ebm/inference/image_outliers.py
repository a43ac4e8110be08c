"""How strange an image is.

Likelihood is the wrong measure for images: a plain one is likelier than any that the model was
trained on. So an image is described by how the network responds to it across the noise levels, and
scored by its Mahalanobis distance from ordinary images. Too plain then counts like too rough.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction
from ebm.inference.conformal import Conformal, without_outliers
from ebm.samplers.flow import denoised
from ebm.tensors import generator_for, normal_like

SIGMAS = (0.05, 0.15, 0.5, 1.5)
SHRINKAGE, MOST_FEATURES = 0.02, 600


def responses(net: EnergyFunction, y: Tensor, features: Callable[..., Tensor] | None) -> Tensor:
    """At each level, log errors of denoising the image as it is and under fixed noise.

    A network's hidden `features` are added, at a low level.
    """
    noise, found = normal_like(y[:1], generator_for(0, "strangers")), []
    for sigma in SIGMAS:
        for seen in (y, y + sigma * noise):
            error = (denoised(net, seen, sigma) - y).square().flatten(1).mean(1, keepdim=True)
            found.append((error + 1e-12).log())
    if features:
        found.append(features(y, y.new_full((len(y),), SIGMAS[1]))[:, :MOST_FEATURES])
    return torch.cat(found, 1).cpu().double()


@dataclass(frozen=True)
class ImageOutlierRule(Conformal):
    centre: Tensor
    whitening: Tensor

    @classmethod
    def fit(cls, ordinary: Tensor, untouched: Tensor) -> "ImageOutlierRule":
        """From the `responses` of two sets of images."""
        centre, spread = ordinary.mean(0), ordinary.std(0).clamp(min=1e-6)
        z = (ordinary - centre) / spread
        values, vectors = torch.linalg.eigh(z.T @ z / len(z))
        shrinkage = SHRINKAGE + (len(values) / len(z)) ** 2
        rule = cls(z[:0, 0], centre, vectors * (values + shrinkage).rsqrt() / spread[:, None])
        scores = without_outliers(rule.scores(untouched))
        usual = scores.median().clamp(min=1e-12)
        return cls(scores / usual, centre, rule.whitening / usual)

    def scores(self, found: Tensor) -> Tensor:
        return ((found - self.centre) @ self.whitening).square().mean(1).sqrt()
