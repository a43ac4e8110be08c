"""Deep energy-based models, trained by score matching."""

import importlib
import logging
from typing import Any

# Imported at first use, so that the command line starts quickly and `load` never needs Lightning.
_NAMES = {
    "load": "checkpoint",
    "save": "checkpoint",
    "Density": "models.density",
    "BinaryDensity": "models.density",
    "ImageModel": "models.images",
    "ConditionalDensity": "models.conditional",
    "ConditionalCategory": "models.conditional",
    "DensityEstimator": "estimators",
    "Imputer": "estimators",
    "OutlierDetector": "estimators",
    "Regressor": "regressor",
    "Energy": "energy",
    "EnergyModule": "training.module",
    "EBMError": "errors",
}
_MODULES = ("baselines", "losses", "nets", "normalizer", "samplers", "training")
__all__ = [*_NAMES, *_MODULES]
# Without a handler, Python would print the warnings of a fit to stderr.
logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name in _NAMES:
        return getattr(importlib.import_module(f"ebm.{_NAMES[name]}"), name)
    if name in _MODULES:
        return importlib.import_module(f"ebm.{name}")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("ebm")
    raise AttributeError(f"module 'ebm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
