"""A trained model of images, as users call it."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ebm.derivatives import EnergyFunction
from ebm.energy import Energy
from ebm.errors import EBMError
from ebm.inference.conformal import calibrated
from ebm.inference.image_outliers import ImageOutlierRule, responses
from ebm.inference.priors import ImagePrior
from ebm.inference.restoration import inpainted, unclipped
from ebm.normalizer.flow import STEPS, flow_log_density
from ebm.operations import Bound, Sum
from ebm.samplers.flow import Flow, denoised
from ebm.tensors import as_rows, generator_for, in_chunks, normal_like, sample_count

CHUNK_VALUES = {"cpu": 2**16}  # small chunks stay in cache
ACCELERATOR_CHUNK_VALUES = 2**20
LARGEST_SIGMA, MEAN_SLACK = 2, 0.25
GUIDANCE = 1.5


@dataclass(repr=False)
class ImageModel:
    """Methods take and give arrays (n, channels, height, width) of pixels from 0 to 1.

    They also take uint8 pixels, a single image, and channels last or left out.
    """

    net: nn.Module
    mean: Tensor  # the mean image; the network sees (x − mean) / scale
    scale: float
    ends: tuple[float, float]  # of the noise ladder
    outliers: ImageOutlierRule | None = None
    context: Tensor | None = None  # the one row that a conditional network is read at
    classes: list[str] = field(default_factory=list)  # the names of the labels it can be given
    kind = "images"

    def with_label(self, label: Any) -> "ImageModel":
        """The model of p(x | label), with the same network. Its outlier scores are not set up."""
        if not self.classes:
            raise EBMError("This model has no labels; train one with data.conditional=true.")
        if str(label) not in self.classes:
            raise EBMError(f"There is no label {label!r}; choose from {', '.join(self.classes)}.")
        return replace(self, context=torch.tensor([self.classes.index(str(label))]), outliers=None)

    def _guided(self, given: Mapping[str, Any], guidance: float) -> EnergyFunction:
        if set(given) != {"label"}:
            raise EBMError(
                "Images can be given only a label, as in given.label=3, which guidance needs too. "
                "To complete images, use ebm impute."
            )
        if not (isinstance(guidance, Real) and 0 <= guidance < math.inf):
            raise EBMError(f"guidance must be a number of 0 or more, not {guidance!r}.")
        labelled = self.with_label(given["label"])._energy
        unlabelled = replace(self, context=torch.tensor([-1]))._energy
        return Sum([(guidance, labelled), (1 - guidance, unlabelled)])

    @property
    def _energy(self) -> EnergyFunction:
        if self.context is None:
            return self.net
        return Bound(self.net, context=self.context.to(next(self.net.parameters()).device))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.mean.shape)

    def to(self, device: torch.device | str) -> "ImageModel":
        self.net.to(device)
        return self

    def pixels(self, x: Any, gaps: bool = False) -> Tensor:
        try:
            x = x.detach().cpu() if isinstance(x, Tensor) else torch.from_numpy(np.array(x))
        except (TypeError, ValueError) as error:
            raise EBMError(f"Expected an array of pixels, not {type(x).__name__}.") from error
        x, (channels, *size) = x / 255 if x.dtype == torch.uint8 else x.float(), self.shape
        if x.shape[-3:] != self.shape and x.shape[-3:] == (*size, channels):
            x = x.movedim(-1, -3)
        elif x.shape[-3:] != self.shape and (channels != 1 or x.shape[-2:] != tuple(size)):
            raise EBMError(f"Expected images of shape {self.shape}, got {tuple(x.shape)}.")
        if x.isinf().any() or (x.isnan().any() and not gaps):
            raise EBMError("The images hold NaN or infinite pixels.")
        if (x.nanmean() - 0.5).abs() > 0.5 + MEAN_SLACK:  # single pixels may be noisy
            raise EBMError("Pixels must run from 0 to 1, or be uint8; rescale these.")
        return x.reshape(-1, *self.shape)

    @torch.no_grad()
    def _each(self, work: Callable[..., Tensor], x: Tensor, *more: Tensor) -> Tensor:
        """`work` on standardised images, a chunk at a time on the network's device."""
        like = next(self.net.parameters())
        values = CHUNK_VALUES.get(like.device.type, ACCELERATOR_CHUNK_VALUES)
        if not len(x):
            raise EBMError("There are no images to work on.")

        def chunk(picks: Tensor) -> Tensor:
            inputs = (x[picks] - self.mean) / self.scale, *(each[picks] for each in more)
            return work(*(each.to(like) for each in inputs)).cpu()

        return in_chunks(chunk, torch.arange(len(x)), max(8, values // x[0].numel()))

    def _shown(self, y: Tensor) -> np.ndarray:
        if not y.isfinite().all():
            raise EBMError("The network gave pixels that are not finite; the model is broken.")
        return (y.float() * self.scale + self.mean).clamp(0, 1).numpy()

    def sample(
        self,
        n: int = 1,
        seed: int | None = None,
        sampler: Any = None,
        given: Mapping[str, Any] | None = None,
        guidance: float | None = None,
    ) -> np.ndarray:
        """n images. With `given={"label": name}` they follow w E(x | label) + (1 − w) E(x).

        w is `guidance`: 1 is p(x | label) itself, and more trades variety for a clearer label.
        The default is 1.5.
        """
        energy = self._energy
        if given or guidance is not None:
            energy = self._guided(given or {}, GUIDANCE if guidance is None else guidance)
        flow, generator = sampler or Flow(), generator_for(seed)
        if not isinstance(flow, Flow):
            raise EBMError("Images are sampled by sampler=flow, or ebm.samplers.Flow().")
        blanks = self.mean.expand(sample_count(n), *self.shape)
        return self._shown(
            self._each(lambda like: flow.descend(energy, like, self.ends, generator), blanks)
        )

    def as_energy(self) -> Energy:
        """The unnormalised energy at the lowest noise level, over pixels from 0 to 1."""
        prior = ImagePrior(self.net, self.mean, self.scale, self.ends, self.context)
        return Energy(prior, self.shape).to(next(self.net.parameters()).device)

    def noise_levels(self, sigma: Any, count: int) -> Tensor:
        """`sigma` in the network's units, for each of `count` images."""
        sigmas = as_rows(sigma).flatten().float()
        if len(sigmas) not in (1, count):
            raise EBMError(f"Give one sigma, or one for each of {count} images, not {len(sigmas)}.")
        if not ((sigmas > 0) & (sigmas <= LARGEST_SIGMA)).all():
            raise EBMError(
                f"sigma must be positive and at most {LARGEST_SIGMA}, not {sigma}. Pixels run "
                "from 0 to 1, so divide a number of grey levels by 255."
            )
        return (sigmas / self.scale).expand(count)

    def denoise(self, x: Any, sigma: Any) -> np.ndarray:
        """The posterior mean, under Gaussian noise of `sigma`: one number, or one for each image.

        In an image that keeps within 0 and 1, pixels at either end are taken to have been clipped.
        """
        x = self.pixels(x)
        sigmas = self.noise_levels(sigma, len(x))
        within = ((x >= 0) & (x <= 1)).flatten(1).all(1).view(-1, 1, 1, 1)
        sides = ((x == 1).float() - (x == 0).float()) * within

        def work(y: Tensor, sigmas: Tensor, side: Tensor) -> Tensor:
            # Below the ladder, the lowest level's score stands in for the true one.
            level = sigmas.clamp(min=self.ends[0])
            clean, cut = denoised(self._energy, y, level), side.flatten(1).any(1).bool()
            if cut.any():
                clean[cut] = unclipped(
                    self._energy, y[cut], level[cut], side[cut], generator_for(0)
                )
            return y.lerp(clean, (sigmas / level).square().view(-1, 1, 1, 1))

        return self._shown(self._each(work, x, sigmas, sides))

    def impute(self, x: Any, seed: int = 0) -> np.ndarray:
        """`x` with a plausible filling of its NaN pixels. The others come back untouched."""
        x = self.pixels(x, gaps=True)
        filled = self._each(lambda y: inpainted(self._energy, y, self.ends, generator_for(seed)), x)
        return np.where(x.isnan(), self._shown(filled), x)

    def log_prob(self, x: Any, steps: int = STEPS) -> np.ndarray:
        """log p of each image in nats, by the probability-flow ODE: a noisy, unbiased estimate."""

        def work(y: Tensor) -> Tensor:
            # Seeded by the image, so that its result is its own and errors average out over many.
            streams = [generator_for(zlib.crc32(each.numpy().tobytes())) for each in y.cpu()]

            def probe(rows: Tensor) -> Tensor:
                return torch.stack(
                    [normal_like(self.mean, streams[i]).sign() for i in rows.tolist()]
                )

            return flow_log_density(self._energy, y, self.ends, probe, steps)

        return self._each(work, self.pixels(x)).numpy() - self.mean.numel() * math.log(self.scale)

    def _responses(self, x: Any) -> Tensor:
        features = getattr(self.net, "features", None)
        return self._each(lambda y: responses(self._energy, y, features), self.pixels(x))

    def calibrate(self, ordinary: Any, untouched: Any) -> None:
        self.outliers = ImageOutlierRule.fit(self._responses(ordinary), self._responses(untouched))

    @property
    def outlier_rule(self) -> ImageOutlierRule:
        return calibrated(self.outliers)

    def outlier_score(self, x: Any) -> np.ndarray:
        """Higher is stranger; about 1 is ordinary."""
        return self.outlier_rule.scores(self._responses(x)).numpy()

    def p_value(self, x: Any) -> np.ndarray:
        """For an image like the training data, P(p ≤ α) ≤ α."""
        return self.outlier_rule.p_values(torch.from_numpy(self.outlier_score(x))).numpy()
