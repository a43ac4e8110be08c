"""Images as a problem: less their mean, over one scale, and judged by denoising."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ebm.data.images import ImageSplits
from ebm.errors import EBMError
from ebm.losses.noise import NoiseLadder
from ebm.losses.objective import Objective
from ebm.models.images import ImageModel
from ebm.operations import Bound
from ebm.samplers.flow import denoised
from ebm.tensors import generator_for, moved, normal_like
from ebm.training.feeds import Feed, Pixels
from ebm.training.problem import Validation, Validator
from ebm.training.processes import ProcessGroup
from ebm.training.recipe import Recipe, image_ladder

SURVEYED_VALUES, JUDGED_IMAGES, MOST_ORDINARY, MOST_CALIBRATING = 2**25, 1024, 3000, 1999
CHUNK_VALUES = 2**17


@dataclass
class ImageProblem:
    splits: ImageSplits
    preprocessing: tuple[Tensor, float]
    measure = "denoising_psnr"

    @staticmethod
    def preprocess(
        splits: ImageSplits, loss: Objective, kind: str, seed: int
    ) -> tuple[Tensor, float]:
        x = splits.take(splits.train[: SURVEYED_VALUES // math.prod(splits.shape)])
        if not (scale := float((x - x.mean(0)).std())) > 1e-4:
            raise EBMError("The training images are all alike, so there is no density to fit.")
        return x.mean(0), scale

    def _standardised(self, indices: Tensor) -> Tensor:
        return (self.splits.take(indices) - self.preprocessing[0]) / self.preprocessing[1]

    @property
    def probe(self) -> Tensor:
        return self._standardised(self.splits.train[:4])

    @property
    def context_size(self) -> int:
        return len(self.splits.classes)

    @property
    def probe_context(self) -> Tensor | None:
        """No label, which is also how the network is validated and, by default, read."""
        return torch.tensor([-1]) if self.splits.classes else None

    def sizes(self, model: object) -> dict[str, int]:
        return {}

    @property
    def recipe(self) -> Recipe:
        return Recipe.for_images(len(self.splits.train), self.splits.shape)

    def fitted_loss(self, loss: Objective, batch_size: int) -> Objective:
        return loss

    def ladder(self, noise: NoiseLadder) -> NoiseLadder:
        return noise.filled(**image_ladder(math.prod(self.splits.shape)))

    def feed(self, like: Tensor, seed: int, processes: ProcessGroup) -> Feed:
        return Pixels(self.splits, self.preprocessing[0].to(like), self.preprocessing[1])

    def validator(self, sigmas: list[float], seed: int) -> Validator:
        """Mean PSNR of fixed noisy validation images, spread over the middle of the ladder."""
        val, values = self.splits.val, math.prod(self.splits.shape)
        count = max(32, min(JUDGED_IMAGES, 2**20 // values))
        x = self._standardised(val[torch.arange(count) % len(val)])
        sigma = torch.logspace(-1, 1, count)
        y = x + sigma.view(-1, 1, 1, 1) * normal_like(x, generator_for(seed, "validation"))

        @torch.no_grad()
        def validation(net: nn.Module, near: float) -> Validation:
            like, size = next(net.parameters()), max(8, CHUNK_VALUES // values)
            chunks = zip(y.split(size), sigma.split(size), strict=True)
            read = Bound(net, context=moved(self.probe_context, like.device))
            clean = torch.cat([denoised(read, rows.to(like), each).cpu() for rows, each in chunks])
            errors = ((clean - x) * self.preprocessing[1]).square().flatten(1).mean(1)
            psnr = float(-10 * errors.log10().mean())
            return Validation(psnr if math.isfinite(psnr) else -math.inf, psnr, 0.0)

        return validation

    def model(self, net: nn.Module, sigma: float, ladder: NoiseLadder | None) -> ImageModel:
        assert ladder is not None
        context, classes = self.probe_context, self.splits.classes
        return ImageModel(net, *self.preprocessing, ladder.ends, context=context, classes=classes)

    def calibrate(self, model: ImageModel) -> None:
        splits = self.splits
        ordinary = torch.cat([splits.val, splits.train])[:MOST_ORDINARY]
        model.calibrate(splits.take(ordinary), splits.take(splits.test[:MOST_CALIBRATING]))
