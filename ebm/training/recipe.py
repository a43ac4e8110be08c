"""The defaults, as functions of the data's shape. docs/recipe.md shows what each part earns."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from ebm.distributions.mixture import Mixture
from ebm.errors import EBMError
from ebm.losses.noise import FixedNoise, Noise, NoiseLadder
from ebm.losses.objective import Objective
from ebm.tensors import is_count

# The ladder is read at one of these multiples of its lowest σ: more blur regularises a small table.
READING_LEVELS = (0.5, 1.0, 1.6, 2.5, 4.0, 6.3, 10.0, 16.0, 25.0, 40.0)
MANY_ROWS, MOST_NARROW_AXES = 8000, 40


@dataclass(frozen=True)
class Optimization:
    """Whatever is omitted follows from the data."""

    lr: float | None = None
    weight_decay: float | None = None
    batch_size: int | None = None  # rows a step, over all members

    def __post_init__(self) -> None:
        if not (self.lr is None or self.lr > 0) or (self.weight_decay or 0) < 0:
            raise EBMError("optim.lr must be positive, and optim.weight_decay not negative.")
        if self.batch_size is not None and not is_count(self.batch_size, 2):
            raise EBMError(f"optim.batch_size must be an integer above 1, not {self.batch_size}.")


@dataclass(frozen=True)
class Recipe:
    mlp: dict[str, int]
    member_batch: int
    steps: int
    weight_decay: float
    most_slow_steps: float = math.inf  # on a CPU without bfloat16
    validations: int = 16
    lr: float = 4e-3
    soap: bool = False  # in place of AdamW, for matrices
    ranking: float = 0.0  # the weight of the contrastive term

    def rough(self) -> "Recipe":
        """Enough to rank rows, which takes less than a likelihood does."""
        mlp = self.mlp | {"members": min(4, self.mlp["members"])}
        return replace(self, mlp=mlp, steps=min(self.steps, 1500 if self.soap else 3000))

    @classmethod
    def for_table(cls, rows: int, dim: int, blends: bool = False) -> "Recipe":
        # A lone member learns soonest, but leaves stray wells, which only a blend closes. On fewer
        # rows, SOAP and the contrastive term just overfit sooner.
        if blends and rows >= MANY_ROWS and dim <= MOST_NARROW_AXES:
            aids: dict[str, Any] = {"validations": 8, "soap": True, "ranking": 2.0}
            if dim <= 2:
                return cls(_mlp(64, 6, 1), 576, 1600, 0.0, lr=0.01, **aids)
            return cls(_mlp(96, 6, 1), 704, 3000, 0.01, lr=0.013, **aids)
        # Every batch fills a layer with over 2¹⁵ values: up to there, torch uses one thread.
        if dim <= 2:
            return cls(_mlp(64, 6, 1), 768, min(4000, 300 + 2 * rows), 0.0)
        if dim > MOST_NARROW_AXES:  # a network narrower than its input cannot correct all of it
            width, most_steps = (128, 7000) if dim <= 128 else (256, 4000)
            mlp, steps = _mlp(width, 4, 2), min(most_steps, 300 + 4 * rows)
            # Each validation there has to anneal, which takes as long as hundreds of steps.
            return cls(mlp, 136, steps, 0.03, validations=16 if dim <= 64 else 4)
        if rows < MANY_ROWS:
            members = 4 if rows < 2000 else 6
            return cls(_mlp(64, 6, members), 136, min(8000, 300 + 4 * rows), 0.03)
        return cls(_mlp(64, 8, 2), 272, 11000, 0.03)

    @classmethod
    def for_bits(cls, rows: int, dim: int) -> "Recipe":
        return cls(_mlp(64, 3, 1), 128, min(2500, 300 + rows // 2), 0.03)

    @classmethod
    def for_images(cls, rows: int, shape: tuple[int, ...]) -> "Recipe":
        """At most about ten minutes on two cores, whatever the size of the images."""
        slower = max(1.0, math.prod(shape) / 784) ** 0.25
        steps = min(round(7500 / slower), 300 + 2 * rows)
        return cls(_mlp(256, 4, 1), 64, steps, 0.0, 3600 / slower)


def _mlp(width: int, depth: int, members: int) -> dict[str, int]:
    return {"width": width, "depth": depth, "members": members}


def noise_floor(mixture: Mixture, spread: float = 1.0) -> float:
    """A fraction of the thinnest direction of a typical component, so the blur costs little."""
    thinnest, order = torch.linalg.eigvalsh(mixture.covariances)[:, 0].sqrt().sort()
    typical = float(thinnest[torch.searchsorted(mixture.weights[order].cumsum(0), 0.5)])
    return min(max(typical / spread / 4, 0.005), 0.04)


def table_ladder(floor: float, spread: float = 1.0) -> dict[str, float]:
    sizes = {"sigma_min": floor * spread, "sigma_max": 5.0 * spread, "knee": 0.5 * spread}
    return sizes | {"level_weight": 5.0, "focus": 0.0}


def image_ladder(values: int, spread: float = 1.0) -> dict[str, float]:
    # No direction of the data is wider than √d, so the top level drowns them all.
    sizes = {"sigma_min": 0.02 * spread, "sigma_max": 1.5 * math.sqrt(values) * spread}
    return sizes | {"knee": 0.0, "level_weight": 0.0, "focus": 1.0}


def reading_sigmas(noise: Noise, loss: Objective) -> list[float]:
    """The noise levels at which a trained network's density may be read."""
    if isinstance(noise, NoiseLadder):
        low, high = noise.ends
        return [low * multiple for multiple in READING_LEVELS if low * multiple < high]
    return [getattr(noise if isinstance(noise, FixedNoise) else loss, "sigma", 0.0)]
