"""How training rows are blurred before a loss sees them."""

import itertools
import math
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction
from ebm.errors import EBMError
from ebm.losses.objective import Batch, Objective, dot


def blur(
    x: Tensor, sigma: Tensor, paired: bool, context: Tensor | None, level: bool = False
) -> Batch:
    """y = x + σz. If `paired`, half of the rows are used twice, with ±z."""
    if paired:
        half = (len(x) + 1) // 2
        z = torch.randn_like(x[:half])
        x, sigma, z = torch.cat([x[:half]] * 2), torch.cat([sigma[::2]] * 2), torch.cat([z, -z])
        context = None if context is None else context[:half]
    else:
        z = torch.randn_like(x)
    return Batch(torch.addcmul(x, sigma.view(-1, *[1] * (x.ndim - 1)), z), sigma, z, level, context)


@dataclass(frozen=True)
class NoNoise:
    """The textbook objective, on the rows as they are."""

    def terms(
        self, loss: Objective, net: EnergyFunction, x: Tensor, context: Tensor | None = None
    ) -> dict[str, Tensor]:
        return {"score": loss(net, x) if context is None else loss(net, x, context=context)}


@dataclass(frozen=True)
class FixedNoise:
    """The objective on y = x + σz. An omitted σ is chosen on validation rows."""

    sigma: float | None = None

    def __post_init__(self) -> None:
        if self.sigma is not None and not self.sigma > 0:
            raise EBMError(f"noise.sigma must be positive, not {self.sigma}.")

    def terms(
        self, loss: Objective, net: EnergyFunction, x: Tensor, context: Tensor | None = None
    ) -> dict[str, Tensor]:
        assert self.sigma is not None
        batch = blur(x, x.new_full((len(x),), self.sigma), loss.paired, context)
        return {"score": loss.rows(net, batch)[0].mean()}


@dataclass(frozen=True)
class NoiseLadder:
    """One network E(y, σ) for every σ between `sigma_min` and `sigma_max`:

        (σ² + knee²) (1 + σ²)^(focus/2) · loss  +  level_weight / d · (∂E/∂log σ − d + ‖z‖²)².

    Scores cannot see how much mass separate modes hold. The level term (Guth, Kadkhodaie and
    Simoncelli 2025) ties each σ to the larger ones, at which the modes overlap. `knee` keeps weight
    on the lowest levels, where a table's density is read. log σ is uniform; `focus`, from 0 to 1,
    moves it toward a bell over the middle levels, where an image takes shape.

    Training fills in whatever is omitted from the data.
    """

    sigma_min: float | None = None
    sigma_max: float | None = None
    knee: float | None = None
    level_weight: float | None = None
    focus: float | None = None

    def __post_init__(self) -> None:
        ends = [sigma for sigma in (self.sigma_min, self.sigma_max) if sigma is not None]
        if not all(low < high for low, high in itertools.pairwise([0, *ends])):
            raise EBMError("The noise ladder needs 0 < noise.sigma_min < noise.sigma_max.")
        if not 0 <= (self.focus or 0) <= 1 or (self.level_weight or 0) < 0:
            raise EBMError("noise.focus must lie from 0 to 1, and noise.level_weight above 0.")

    def filled(self, **defaults: float) -> "NoiseLadder":
        given = {name: value for name, value in asdict(self).items() if value is not None}
        defaults["sigma_min"] = min(defaults["sigma_min"], (defaults | given)["sigma_max"] / 2)
        return NoiseLadder(**defaults | given)

    @property
    def ends(self) -> tuple[float, float]:
        assert self.sigma_min is not None and self.sigma_max is not None
        return self.sigma_min, self.sigma_max

    def terms(
        self, loss: Objective, net: EnergyFunction, x: Tensor, context: Tensor | None = None
    ) -> dict[str, Tensor]:
        # One σ from each stratum of the ladder.
        rungs = torch.arange(len(x), dtype=x.dtype, device=x.device)
        rungs = (rungs + torch.rand_like(rungs)) / len(x)
        if self.focus:
            rungs = rungs.lerp((2 * rungs - 1).asin() / math.pi + 0.5, self.focus)
        low, high = self.ends
        # A bell has few low levels, where pairs help, and pairs halve the rows seen.
        paired = loss.paired and not self.focus
        batch = blur(x, low * (high / low) ** rungs, paired, context, level=bool(self.level_weight))
        rows, found = loss.rows(net, batch)
        assert batch.sigma is not None and batch.z is not None
        variance, d = batch.sigma.square(), x[0].numel()
        weight = variance + (self.knee or 0) ** 2
        terms = {
            "score": (
                rows * (weight * (1 + variance) ** (self.focus / 2) if self.focus else weight)
            ).mean()
        }
        if self.level_weight and found.level is not None:
            misfit = found.level + (dot(batch.z, batch.z) - d)
            terms["level"] = misfit.square().mean() * (self.level_weight / d)
        return terms


Noise = NoNoise | FixedNoise | NoiseLadder
