"""The data as a network meets it: transformed, with a mixture that roughly fits it."""

import math
from dataclasses import dataclass

from torch import Tensor, nn

from ebm.baselines.gmm import GMM
from ebm.baselines.mixture import Mixture
from ebm.data.splits import Splits
from ebm.density import Density
from ebm.inference.latent import Latent
from ebm.nets.level import Level, Wall
from ebm.transforms.transform import Transform

CANDIDATES = ("whiten", "warp", "fine")
GUIDE_VALUES = 2**22  # rows × d²: the guide need only be rough, so it sees no more than this


@dataclass(frozen=True)
class Problem:
    splits: Splits
    transform: Transform
    guide: Mixture
    y: Tensor  # the training rows
    wall: Wall

    @classmethod
    def prepare(cls, splits: Splits, kind: str, seed: int) -> "Problem":
        """With `kind="auto"`, take the transform behind which a mixture fits validation rows best."""
        kinds = CANDIDATES if kind == "auto" else (kind,)
        transforms = [Transform.fit(splits.train.x, each) for each in kinds]
        if len(transforms) > 1 and transforms[-1].relief is None:
            transforms.pop()
        guides = [_guide(splits, transform, seed) for transform in transforms]
        best = max(range(len(guides)), key=lambda i: guides[i][1])
        return cls.around(splits, transforms[best], guides[best][0])

    @classmethod
    def around(cls, splits: Splits, transform: Transform, guide: Mixture) -> "Problem":
        y = transform.forward(splits.train.x)[0].float()
        return cls(splits, transform, guide, y, Wall.around(y))

    def level(self, net: nn.Module, sigma: float) -> Level:
        return Level(net, sigma, self.transform.kind != "none", self.wall)

    def density(self, net: nn.Module, sigma: float, top_sigma: float | None) -> Density:
        latent = Latent(self.transform, self.level(net, sigma), self.guide, top_sigma)
        return Density(self.splits.schema, latent, len(self.y))


def _guide(splits: Splits, transform: Transform, seed: int) -> tuple[Mixture, float]:
    train = splits.train.take(slice(min(20_000, max(3000, GUIDE_VALUES // transform.dim**2))))
    held, log_det = transform.forward(splits.val.x)
    gmm = GMM(restarts=1, max_components=48, tol=4e-3, random_state=seed)
    gmm.fit(transform.forward(train.x)[0], held, train.weights)
    score = splits.val.mean(gmm.score_samples(held) + log_det)
    return gmm.mixture_, -math.inf if math.isnan(score) else score
