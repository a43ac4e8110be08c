"""Objectives, each called as `loss(net, x)`, and the noise that training adds."""

from ebm.losses.closed_form import solve_linear
from ebm.losses.conditional import CrossEntropy
from ebm.losses.contrastive import NoiseContrastive
from ebm.losses.denoising import DenoisingScoreMatching
from ebm.losses.exact import ExactScoreMatching
from ebm.losses.noise import FixedNoise, NoiseLadder, NoNoise
from ebm.losses.nonnegative import NonNegativeScoreMatching
from ebm.losses.persistent import ContrastiveDivergence
from ebm.losses.ratio import RatioMatching
from ebm.losses.sliced import SlicedScoreMatching

__all__ = [
    "ContrastiveDivergence",
    "CrossEntropy",
    "DenoisingScoreMatching",
    "ExactScoreMatching",
    "FixedNoise",
    "NoNoise",
    "NoiseContrastive",
    "NoiseLadder",
    "NonNegativeScoreMatching",
    "RatioMatching",
    "SlicedScoreMatching",
    "solve_linear",
]
