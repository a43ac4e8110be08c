"""The data as a network meets it: transformed, with a mixture that roughly fits it."""

from dataclasses import dataclass

from torch import Tensor, nn

from ebm.baselines.mixture import Mixture
from ebm.baselines.rough import rough_fit
from ebm.data.splits import Splits
from ebm.density import Density
from ebm.inference.latent import Latent
from ebm.nets.level import Level, Wall
from ebm.transforms.transform import Transform

CANDIDATES = ("whiten", "warp", "fine")


@dataclass(frozen=True)
class Problem:
    splits: Splits
    transform: Transform
    guide: Mixture
    y: Tensor  # the training rows
    wall: Wall

    @classmethod
    def prepare(cls, splits: Splits, kind: str, seed: int) -> "Problem":
        """Kind "auto" is the transform behind which a mixture fits validation rows best."""
        kinds = CANDIDATES if kind == "auto" else (kind,)
        train, val = splits.train, splits.val
        return cls.around(
            splits, *rough_fit(train.x, val.x, kinds, seed, train.weights, val.weights)
        )

    @classmethod
    def around(cls, splits: Splits, transform: Transform, guide: Mixture) -> "Problem":
        y = transform.forward(splits.train.x)[0].float()
        return cls(splits, transform, guide, y, Wall.around(y))

    def level(self, net: nn.Module, sigma: float) -> Level:
        return Level(net, sigma, self.transform.kind != "none", self.wall)

    def density(self, net: nn.Module, sigma: float, top_sigma: float | None) -> Density:
        latent = Latent(self.transform, self.level(net, sigma), self.guide, top_sigma)
        return Density(self.splits.schema, latent, len(self.y))
