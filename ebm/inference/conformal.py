"""p-values that hold for any score, from rows that served neither fitting nor selection."""

import math
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from ebm.errors import EBMError

UNSEEN_PENALTY = 1000.0  # for each cell unlike any in training; ordinary rows score far less
# Equal rows must tie, though another machine or batch rounds their scores differently.
ROUNDING = 1e-6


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


Rule = TypeVar("Rule", bound=Conformal)


def calibrated(rule: Rule | None) -> Rule:
    if rule is None:
        raise EBMError(
            "Outlier scores need an OutlierDetector, or the best.ckpt of a finished run."
        )
    return rule
