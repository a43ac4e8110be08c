"""What `EnergyModule` learns from the rows before training: their units, and noise to suit."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ebm.arguments import wanted
from ebm.checkpoint import Model
from ebm.data.splits import Rows, Splits
from ebm.distributions.bernoulli import BitMixture
from ebm.distributions.fitting import fit_bit_mixture, fit_transformed_mixture
from ebm.distributions.mixture import Mixture
from ebm.errors import EBMError
from ebm.inference.completion import Preprocessing
from ebm.losses import NonNegativeScoreMatching
from ebm.losses.noise import FixedNoise, Noise, NoiseLadder, NoNoise
from ebm.losses.objective import Objective
from ebm.models.images import ImageModel
from ebm.nets import MLP, Conv
from ebm.tensors import generator_for
from ebm.training.batches import as_floats
from ebm.training.recipe import image_ladder, noise_floor, reading_sigmas, table_ladder
from ebm.training.tables import BinaryProblem, RealProblem
from ebm.transforms.recognition import categorical
from ebm.transforms.schema import Schema
from ebm.transforms.transform import Transform

MOST_MIXTURE_VALUES, USUAL_FLOOR, CONDITIONAL_FLOOR = 100, 0.02, 0.01
FIXED_SIGMA = 2.5  # times the ladder's floor
MOST_PIXELS_CALIBRATED = 2**22


@dataclass(frozen=True)
class Units:
    """The network sees (x − shift) / scale."""

    shift: Tensor  # shaped like a row, as is the scale
    scale: Tensor
    noise: Noise
    proposal: Mixture | BitMixture | None  # for a loss that draws from one
    batch_size: int

    def __call__(self, x: Tensor) -> Tensor:
        return (x - self.shift.to(x)) / self.scale.to(x)

    @classmethod
    def fit(
        cls, x: Tensor, net: nn.Module, loss: Objective, noise: Noise | None, batch_size: int
    ) -> "Units":
        if not x.isfinite().all():
            raise EBMError("The rows hold NaN or infinite values; DensityEstimator takes gaps.")
        x, images = x.double(), _are_images(x, net)
        shift, scale = torch.zeros_like(x[0]), torch.ones_like(x[0])
        if isinstance(net, MLP | Conv) and "real" in loss.suits:  # they start as a unit Gaussian
            shift = x.mean(0)
            scale = scale * (x - shift).square().mean().sqrt()
            if x.ndim == 2 and x.shape[1] <= MOST_MIXTURE_VALUES:
                scale = x.std(0, correction=0)
            if not scale.min() > 0:
                raise EBMError("A column is constant, so it has no density; leave it out.")
        y = ((x - shift) / scale).flatten(1)
        spread = float((y - y.mean(0)).square().mean().sqrt())
        proposal: Mixture | BitMixture | None = None
        if "binary" in loss.suits:
            proposal = fit_bit_mixture(y, y, 0)
        elif loss.samples or (y.shape[1] <= MOST_MIXTURE_VALUES and not images and len(y) > 9):
            transform, mixture = fit_transformed_mixture(
                y[len(y) // 5 :], y[: len(y) // 5], ["isotropic"], 0
            )
            proposal = mixture.mapped(transform.scale.diag(), transform.centre)
        floor = noise_floor(proposal, spread) if isinstance(proposal, Mixture) else USUAL_FLOOR
        floor = min(floor, CONDITIONAL_FLOOR) if wanted(net).context else floor
        if noise is None and not (loss.takes_noise and getattr(net, "takes_noise", True)):
            noise = NoNoise()
        noise = noise or (NoiseLadder() if wanted(net).sigma else FixedNoise())
        if not loss.takes_noise and not isinstance(noise, NoNoise):
            raise EBMError(f'{type(loss).__name__} trains on rows as they are; use noise="none".')
        if isinstance(noise, NoiseLadder):
            if not wanted(net).sigma:
                raise EBMError("A ladder of noise needs a network with forward(self, x, sigma).")
            sized = image_ladder(y.shape[1], spread) if images else table_ladder(floor, spread)
            noise = noise.filled(**sized)
        if isinstance(noise, FixedNoise) and noise.sigma is None:
            noise = FixedNoise(FIXED_SIGMA * floor * spread)
        return cls(shift, scale, noise, proposal if loss.samples else None, batch_size)

    def model(
        self, net: nn.Module, loss: Objective, rows: Any, held_out: Any, context: Tensor | None
    ) -> Model:
        x, shape = as_floats(rows).cpu(), self.shift.shape
        if x.shape[1:] != shape or len(x) < 10:
            raise EBMError(f"Expected ten or more rows of shape {tuple(shape)}: {tuple(x.shape)}.")
        held = None if held_out is None else as_floats(held_out).cpu()
        ladder = self.noise if isinstance(self.noise, NoiseLadder) else None
        context = None if context is None else torch.as_tensor(context).cpu()[None]
        if ladder and _are_images(x, net):
            if x.min() < 0 or x.max() > 1:
                raise EBMError("An image model needs pixels from 0 to 1; train without Normalize.")
            scale = float(self.scale.mean())
            images = ImageModel(net, self.shift.float().cpu(), scale, ladder.ends, context=context)
            if held is not None:
                images.calibrate(x[: MOST_PIXELS_CALIBRATED // shape.numel()], held)
            return images
        splits = _splits(x, held, "binary" in loss.suits)
        problem = self._problem(splits, loss, context)
        sigmas = reading_sigmas(self.noise, loss)
        sigma = ladder.ends[0] if ladder else sigmas[0]
        if ladder and context is None:  # the rows of other contexts cannot judge this one's
            sigma = problem.validator(sigmas, 0)(net, sigma).sigma
        problem.calibrate(model := problem.model(net, sigma, ladder))
        return model

    def _problem(
        self, splits: Splits, loss: Objective, context: Tensor | None
    ) -> RealProblem | BinaryProblem:
        if "binary" in loss.suits:
            return BinaryProblem(splits, BinaryProblem.preprocess(splits, loss, "none", 0))
        if isinstance(loss, NonNegativeScoreMatching):
            return RealProblem(splits, RealProblem.preprocess(splits, loss, "none", 0), context)
        transform = Transform.fit(splits.train.x, "none")
        if self.shift.any() or (self.scale != 1).any():
            centre, scale = self.shift.flatten().cpu(), self.scale.flatten().cpu()
            transform = replace(transform, kind="standardize", centre=centre, scale=scale)
        return RealProblem(
            splits,
            Preprocessing(*fit_transformed_mixture(splits.train.x, splits.val.x, [transform], 0)),
            context,
        )


def _are_images(x: Tensor, net: nn.Module) -> bool:
    return isinstance(net, Conv) or (x.ndim == 4 and x.shape[1] in (1, 3) and bool(x.min() >= 0))


def _splits(x: Tensor, held: Tensor | None, binary: bool) -> Splits:
    schema = Schema.of_shape(x.shape[1:])
    if binary:
        schema = replace(schema, columns=[categorical(name, [0.0, 1.0]) for name in schema.names])
    order = torch.randperm(len(x), generator=generator_for(0))
    parts = x[order[len(x) // 5 :]], x[order[: len(x) // 5]], x[:0] if held is None else held
    train, val, test = (Rows.exact(part.flatten(1).double()) for part in parts)
    return Splits(schema, train, val, test)
