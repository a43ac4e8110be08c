"""A table's run in which a contrastive term aids score matching."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from ebm.losses.ranking import Ranking
from ebm.nets import MLP
from ebm.parallel import second_thread
from ebm.tensors import generator_for
from ebm.training.recipe import reading_sigmas
from ebm.training.run import RunModule


class RankedRun(RunModule):
    """Half of each batch is also ranked, at the lowest σ at which the density may be read."""

    def __init__(self, *arguments: Any, contrastive_weight: float) -> None:
        super().__init__(*arguments)
        self.contrastive_weight = contrastive_weight
        self._aside: Callable[..., Any] | None = None

    def on_fit_start(self) -> None:
        mixture = self.problem.preprocessing.mixture.to(self.device)
        generator = generator_for(self.seed, "ranking", self.device)
        self.ranking = Ranking(mixture, reading_sigmas(self.noise, self.loss)[0], generator)
        super().on_fit_start()

    @contextmanager
    def threads(self, device: torch.device) -> Iterator[None]:
        """On a CPU the two terms take a thread each, which beats sharing each small product."""
        if self.path.compile or device.type != "cpu":
            yield
            return
        try:
            with second_thread() as self._aside:
                yield
        finally:
            self._aside = None

    def _contrast(self, rows: Tensor) -> Callable[[], Tensor]:
        """The term, still to be computed. Its random numbers are drawn now, on this thread."""
        ranked, members = rows[len(rows) // 2 :], cast(MLP, self.net).members
        picks = self.ranking.picks(ranked)
        return lambda: self.contrastive_weight * self.ranking(self.net, ranked, picks, members)

    def terms(self, rows: Tensor, context: Tensor | None = None) -> dict[str, Tensor]:
        if self._aside:
            return super().terms(rows)
        contrast = self._contrast(rows)
        return super().terms(rows) | {"contrastive": contrast()}

    def _differentiate(self, rows: Tensor, *context: Tensor) -> dict[str, Tensor]:
        if not self._aside:
            return super()._differentiate(rows)
        contrast = self._contrast(rows)

        def with_gradient() -> tuple[Tensor, Tensor]:
            term = contrast()
            parts = torch.autograd.grad(term, self.optimizer.parameters, materialize_grads=True)
            return term.detach(), torch.cat([part.flatten() for part in parts])

        wait = self._aside(with_gradient)
        terms = super()._differentiate(rows)
        terms["contrastive"], gradient = wait()
        self.optimizer.gradient += gradient
        return terms
