"""Score-matching objectives, each called as `loss(net, x)`, and the noise that training adds."""

from ebm.losses.denoising import DenoisingScoreMatching
from ebm.losses.exact import ExactScoreMatching
from ebm.losses.noise import FixedNoise, NoiseLadder, NoNoise
from ebm.losses.sliced import SlicedScoreMatching

LOSSES = {"exact": ExactScoreMatching, "ssm": SlicedScoreMatching, "dsm": DenoisingScoreMatching}
NOISES = {"ladder": NoiseLadder, "fixed": FixedNoise, "none": NoNoise}

__all__ = [
    "LOSSES",
    "NOISES",
    "DenoisingScoreMatching",
    "ExactScoreMatching",
    "FixedNoise",
    "NoNoise",
    "NoiseLadder",
    "SlicedScoreMatching",
]
