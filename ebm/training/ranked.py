"""A table's run in which a contrastive term aids score matching."""

from typing import Any, cast

from torch import Tensor

from ebm.losses.ranking import Ranking
from ebm.nets import MLP
from ebm.tensors import generator_for
from ebm.training.recipe import reading_sigmas
from ebm.training.run import RunModule


class RankedRun(RunModule):
    """Half of each batch is also ranked, at the lowest σ at which the density may be read."""

    def __init__(self, *arguments: Any, contrastive_weight: float) -> None:
        super().__init__(*arguments)
        self.contrastive_weight = contrastive_weight

    def on_fit_start(self) -> None:
        mixture = self.problem.preprocessing.mixture.to(self.device)
        generator = generator_for(self.seed, "ranking", self.device)
        self.ranking = Ranking(mixture, reading_sigmas(self.noise, self.loss)[0], generator)
        super().on_fit_start()

    def terms(self, rows: Tensor, context: Tensor | None = None) -> dict[str, Tensor]:
        ranking = self.ranking(self.net, rows[len(rows) // 2 :], cast(MLP, self.net).members)
        return super().terms(rows) | {"contrastive": self.contrastive_weight * ranking}
