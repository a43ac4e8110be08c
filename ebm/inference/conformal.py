"""p-values that hold for any score, from rows that served neither fitting nor selection."""

import math
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from ebm.errors import EBMError
from ebm.transforms.robust import fences

UNSEEN_PENALTY = 1000.0  # for each cell unlike any in training; ordinary rows score far less
# Equal rows must tie, though another machine or batch rounds their scores differently.
ROUNDING = 1e-6
STRANGE_SHARE = 0.12


@dataclass(frozen=True)
class Conformal:
    calibration: Tensor  # those rows' scores, sorted

    def p_values(self, scores: Tensor) -> Tensor:
        """The share of calibration rows, with this one, that score as high."""
        n = len(self.calibration)
        lower = torch.searchsorted(self.calibration + ROUNDING, scores.contiguous())
        return (n + 1 - lower).double() / (n + 1)

    def threshold(self, rate: float) -> float:
        """Scores above this have p ≤ `rate`."""
        allowed = math.floor(rate * (len(self.calibration) + 1) + 1e-9)
        return float(self.calibration[-allowed] + ROUNDING) if allowed else math.inf


def without_outliers(scores: Tensor) -> Tensor:
    """Sorted scores, with the few that are far above all others lowered to the highest of the rest.

    Such rows are outliers themselves. Left as they are, they would set a threshold that nothing
    passes; dropped, they could leave too few rows for any p-value to be small.
    """
    highest = fences(scores, max(2, int(STRANGE_SHARE * len(scores))))[1]
    return scores.clamp(max=highest).sort().values


Rule = TypeVar("Rule", bound=Conformal)


def calibrated(rule: Rule | None) -> Rule:
    if rule is None:
        raise EBMError(
            "Outlier scores need an OutlierDetector, the best.ckpt of a finished run, "
            "or to_model(rows, held_out=...)."
        )
    return rule
