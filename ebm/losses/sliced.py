"""Sliced score matching (Song, Garg, Shi and Ermon 2019)."""

import math

import torch
from torch import Tensor

from ebm.derivatives import Derivatives, EnergyFunction
from ebm.errors import EBMError
from ebm.losses.objective import Batch, Objective, dot
from ebm.tensors import is_count

KINDS = ("rademacher", "gaussian", "sphere")


class SlicedScoreMatching(Objective):
    """The mean of ½‖∇E‖² − vᵀHv over random v with E[vvᵀ] = I, drawn for each row.

    Without `variance_reduced`, ‖∇E‖² is sliced as well, to (v·∇E)².
    """

    def __init__(
        self, projections: int = 1, kind: str = "rademacher", variance_reduced: bool = True
    ) -> None:
        super().__init__()
        if kind not in KINDS:
            raise EBMError(f"Unknown kind of projection {kind!r}; choose from {', '.join(KINDS)}.")
        if not is_count(projections):
            raise EBMError(f"projections must be a positive integer, not {projections!r}.")
        self.projections, self.kind, self.variance_reduced = projections, kind, variance_reduced

    def directions(self, y: Tensor) -> Tensor:
        v = torch.randn(self.projections, len(y), y[0].numel(), dtype=y.dtype, device=y.device)
        if self.kind == "rademacher":
            v = v.sign()
        elif self.kind == "sphere":
            v = torch.nn.functional.normalize(v, dim=2) * math.sqrt(v.shape[2])
        return v.view(-1, *y.shape)

    def rows(self, net: EnergyFunction, batch: Batch) -> tuple[Tensor, Derivatives]:
        v = self.directions(batch.y)
        found = batch.differentiate(net, v)
        assert found.curvature is not None
        if self.variance_reduced:
            squared = dot(found.gradient, found.gradient)
        else:
            squared = torch.stack([dot(found.gradient, each) for each in v]).square().mean(0)
        return squared / 2 - found.curvature / self.projections, found
