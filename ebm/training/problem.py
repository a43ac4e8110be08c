"""The data as a network meets it. Each kind has a problem, and training knows only this face."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor, nn

from ebm.checkpoint import Model
from ebm.losses.noise import NoiseLadder
from ebm.losses.objective import Objective
from ebm.training.feeds import Feed
from ebm.training.processes import ProcessGroup
from ebm.training.recipe import Recipe


class Validation(NamedTuple):
    """`value` is a likelihood in the data's units, or a PSNR; `merit` is what selection goes by."""

    merit: float
    value: float
    sigma: float


# From a network, and the σ that served last time.
Validator = Callable[[nn.Module, float], Validation]


class Problem(Protocol):
    splits: Any
    preprocessing: Any  # what was fitted to the rows before any network
    measure: str  # what a validation's value is

    @property
    def probe(self) -> Tensor:
        """A few rows, as the network sees them."""

    @property
    def recipe(self) -> Recipe: ...

    def fitted_loss(self, loss: Objective, batch_size: int) -> Objective:
        """`loss`, a private copy, made ready for these rows."""

    def ladder(self, noise: NoiseLadder) -> NoiseLadder: ...

    def feed(self, like: Tensor, seed: int, processes: ProcessGroup) -> Feed: ...

    def validator(self, sigmas: list[float], seed: int) -> Validator:
        """`sigmas` are the levels at which the network may be read."""

    def model(self, net: nn.Module, sigma: float, ladder: NoiseLadder | None) -> Model: ...

    def calibrate(self, model: Any) -> None:
        """Set up its outlier scores, with p-values from the test rows."""


@runtime_checkable
class Conditioned(Protocol):
    """A problem whose rows may come with a context."""

    @property
    def context_size(self) -> int:
        """How many numbers, or classes of a label; 0 for no context."""

    @property
    def probe_context(self) -> Tensor | None:
        """That of the rows of `probe`."""

    def sizes(self, model: Any) -> dict[str, int]:
        """Default arguments for a network, other than the MLP, that suit these rows."""
