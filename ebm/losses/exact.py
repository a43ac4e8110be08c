"""Exact score matching (Hyvärinen 2005)."""

from torch import Tensor

from ebm.derivatives import Derivatives, EnergyFunction, laplacian
from ebm.losses.objective import Batch, Objective, dot


class ExactScoreMatching(Objective):
    """The mean of ½‖∇E‖² − ΔE, for p ∝ exp(−E). Its cost grows with the dimension."""

    takes_axes = True

    def rows(self, net: EnergyFunction, batch: Batch) -> tuple[Tensor, Derivatives]:
        found = laplacian(net, batch.y, batch.sigma, batch.level, batch.context)
        assert found.curvature is not None
        return dot(found.gradient, found.gradient) / 2 - found.curvature, found
