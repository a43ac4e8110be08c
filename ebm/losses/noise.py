"""How training rows are blurred before a loss sees them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ebm.derivatives import Energy
from ebm.errors import EBMError
from ebm.losses.objective import Batch, Objective, dot


def blur(x: Tensor, sigma: Tensor, paired: bool, level: bool = False) -> Batch:
    """y = x + σz. If `paired`, half of the rows are used twice, with ±z."""
    if paired:
        half = (len(x) + 1) // 2
        z = torch.randn_like(x[:half])
        x, sigma, z = torch.cat([x[:half]] * 2), torch.cat([sigma[::2]] * 2), torch.cat([z, -z])
    else:
        z = torch.randn_like(x)
    return Batch(torch.addcmul(x, sigma.view(-1, *[1] * (x.ndim - 1)), z), sigma, z, level)


@dataclass(frozen=True)
class NoNoise:
    """The textbook objective, on the rows as they are."""

    def terms(self, loss: Objective, net: Energy, x: Tensor) -> dict[str, Tensor]:
        return {"score": loss(net, x)}


@dataclass(frozen=True)
class FixedNoise:
    """The objective on y = x + σz. An omitted σ is chosen on validation rows."""

    sigma: float | None = None

    def __post_init__(self) -> None:
        if self.sigma is not None and not self.sigma > 0:
            raise EBMError(f"noise.sigma must be positive, not {self.sigma}.")

    def terms(self, loss: Objective, net: Energy, x: Tensor) -> dict[str, Tensor]:
        assert self.sigma is not None
        batch = blur(x, x.new_full((len(x),), self.sigma), loss.paired)
        return {"score": loss.rows(net, batch)[0].mean()}


@dataclass(frozen=True)
class NoiseLadder:
    """One network E(y, σ) for every σ, with log σ uniform between `sigma_min` and `sigma_max`:

        (σ² + knee²) · loss  +  level_weight / d · (∂E/∂log σ − d + ‖z‖²)².

    Scores cannot see how much mass separate modes hold. The level term (Guth, Kadkhodaie and
    Simoncelli 2025) ties each σ to the larger ones, at which the modes overlap. `knee` keeps weight
    on the lowest levels, where the density is read. An omitted `sigma_min` follows from the data.
    """

    sigma_min: float | None = None
    sigma_max: float = 5.0
    knee: float = 0.5
    level_weight: float = 5.0

    def __post_init__(self) -> None:
        if (
            not 0
            < (self.sigma_max / 2 if self.sigma_min is None else self.sigma_min)
            < self.sigma_max
        ):
            raise EBMError("The noise ladder needs 0 < noise.sigma_min < noise.sigma_max.")

    def terms(self, loss: Objective, net: Energy, x: Tensor) -> dict[str, Tensor]:
        assert self.sigma_min is not None
        # One σ from each stratum of the ladder.
        rungs = torch.arange(len(x), dtype=x.dtype, device=x.device)
        rungs = (rungs + torch.rand_like(rungs)) / len(x)
        sigma = self.sigma_min * (self.sigma_max / self.sigma_min) ** rungs
        batch = blur(x, sigma, loss.paired, level=True)
        rows, found = loss.rows(net, batch)
        assert batch.sigma is not None and batch.z is not None and found.level is not None
        d = x[0].numel()
        misfit = found.level + (dot(batch.z, batch.z) - d)
        return {
            "score": (rows * (batch.sigma.square() + self.knee**2)).mean(),
            "level": misfit.square().mean() * (self.level_weight / d),
        }


Noise = NoNoise | FixedNoise | NoiseLadder
