"""The package's own networks, losses and noises, by the names that the command line uses."""

import functools
import pkgutil
from pathlib import Path
from typing import Any

from ebm.errors import EBMError

# A wheel carries the folder inside the package; a checkout has it at the top.
_PACKAGE = Path(__file__).resolve().parent
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

# A class listed here counts as built in: checkpoints may name it, and its training step may be
# replayed as a CUDA graph. They are dotted names because their modules import this one.
TARGETS = {
    "model": {
        "conv": "ebm.nets.Conv",
        "gaussian": "ebm.nets.Gaussian",
        "mlp": "ebm.nets.MLP",
    },
    "loss": {
        "cd": "ebm.losses.ContrastiveDivergence",
        "cross_entropy": "ebm.losses.CrossEntropy",
        "dsm": "ebm.losses.DenoisingScoreMatching",
        "exact": "ebm.losses.ExactScoreMatching",
        "nce": "ebm.losses.NoiseContrastive",
        "nonnegative": "ebm.losses.NonNegativeScoreMatching",
        "ratio": "ebm.losses.RatioMatching",
        "ssm": "ebm.losses.SlicedScoreMatching",
    },
    "noise": {
        "fixed": "ebm.losses.FixedNoise",
        "ladder": "ebm.losses.NoiseLadder",
        "none": "ebm.losses.NoNoise",
    },
}
# All that a stored config may make us import. Runs on disk hold these names, so none may go.
TRUSTED = frozenset(
    {
        *(target for group in TARGETS.values() for target in group.values()),
        "ebm.data.images.digits",
        "ebm.data.images.folder",
        "ebm.data.images.public",
        "ebm.data.tables.table",
        "ebm.data.toys.toy",
        "ebm.training.recipe.Optimization",
    }
)


@functools.cache
def classes(group: str) -> dict[str, Any]:
    return {name: pkgutil.resolve_name(target) for name, target in TARGETS[group].items()}


def named(group: str, name: str) -> Any:
    if name not in classes(group):
        raise EBMError(f"Unknown {group} {name!r}; choose from auto, {', '.join(classes(group))}.")
    return classes(group)[name]


def name_of(group: str, instance: object) -> str | None:
    return next((name for name, kind in classes(group).items() if type(instance) is kind), None)
