"""A model as nested dictionaries, each of which names its type, and back."""

import dataclasses
from typing import Any

import numpy as np
from torch import Tensor, nn

from ebm.distributions.bernoulli import BitMixture
from ebm.distributions.binned import BinnedModel, Binning
from ebm.distributions.discrete import Classes, DiscreteNetwork
from ebm.distributions.mixture import Mixture
from ebm.errors import EBMError
from ebm.inference.conformal import Conformal
from ebm.inference.image_outliers import ImageOutlierRule
from ebm.inference.latent import BitLatent, Latent
from ebm.inference.outliers import CellRule, NumberRule, OutlierRule
from ebm.losses import FixedNoise, NoiseLadder, NoNoise
from ebm.models.conditional import ConditionalCategory, ConditionalDensity
from ebm.models.density import Density
from ebm.models.features import Features
from ebm.models.images import ImageModel
from ebm.models.targets import OneHot, Targets
from ebm.nets import built_in
from ebm.nets.network_energy import NetworkEnergy, Wall
from ebm.normalizer import LogZ
from ebm.tensors import seeded
from ebm.transforms.bins import Bins
from ebm.transforms.columns import Column, Part
from ebm.transforms.relief import Relief
from ebm.transforms.schema import Schema
from ebm.transforms.support import Chart, Support
from ebm.transforms.transform import Transform
from ebm.transforms.warp import Warp

Model = Density | ImageModel | ConditionalDensity | ConditionalCategory
TAG = "__type__"
# All that a file can make us build. The names, and the classes' field names, are the format.
TYPES: dict[str, type] = {
    "table": Density,
    "images": ImageModel,
    "regression": ConditionalDensity,
    "classification": ConditionalCategory,
    "features": Features,
    "targets": Targets,
    "one_hot": OneHot,
    "schema": Schema,
    "column": Column,
    "part": Part,
    "bins": Bins,
    "binning": Binning,
    "binned_model": BinnedModel,
    "classes": Classes,
    "discrete_network": DiscreteNetwork,
    "latent": Latent,
    "bit_latent": BitLatent,
    "network_energy": NetworkEnergy,
    "wall": Wall,
    "transform": Transform,
    "warp": Warp,
    "relief": Relief,
    "support": Support,
    "chart": Chart,
    "gaussian_mixture": Mixture,
    "bit_mixture": BitMixture,
    "log_z": LogZ,
    "conformal": Conformal,
    "energy_outliers": OutlierRule,
    "number_outliers": NumberRule,
    "cell_outliers": CellRule,
    "image_outliers": ImageOutlierRule,
    "no_noise": NoNoise,
    "fixed_noise": FixedNoise,
    "noise_ladder": NoiseLadder,
}
_NAMES = {kind: name for name, kind in TYPES.items()}


def plain(value: Any) -> Any:
    """With tensors copied, since a view would bring its whole storage."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, nn.Module):
        kind = type(value)
        name = next((name for name, known in built_in().items() if kind is known), None)
        return {
            TAG: "network",
            "built_in": name,
            "class": f"{kind.__module__}.{kind.__qualname__}",
            "arguments": plain(value.arguments) if name else None,
            "weights": plain(dict(value.state_dict())),
        }
    if type(value) in _NAMES:
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {TAG: _NAMES[type(value)]} | plain(fields)
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value


def decoded(value: Any, net: nn.Module | None = None) -> Any:
    """The inverse of `plain`. The energy's weights go into `net`, if that is given."""
    if isinstance(value, list):
        return [decoded(each, net) for each in value]
    if not isinstance(value, dict):
        return value
    if value.get(TAG) == "network":
        return _network(value, net)
    fields = {key: decoded(each, net) for key, each in value.items() if key != TAG}
    return TYPES[value[TAG]](**fields) if TAG in value else fields


def _network(stored: dict[str, Any], net: nn.Module | None) -> nn.Module:
    if net is None:
        if stored["built_in"] not in built_in():
            raise EBMError(
                f"This checkpoint was trained with your own network, {stored['class']}, and a "
                "checkpoint never imports code. Name it again: ebm.load(path, net=YourNet(...)), "
                f"or model._target_={stored['class']} on the command line."
            )
        with seeded(0):  # loading must not move the caller's random stream
            net = built_in()[stored["built_in"]](**stored["arguments"]).requires_grad_(False)
    try:
        net.load_state_dict(stored["weights"])
    except RuntimeError as error:
        raise EBMError(
            f"The weights of {stored['class']} do not fit this network: {error}"
        ) from error
    return net.eval()
