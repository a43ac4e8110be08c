"""Energies: modules that map rows (B, *shape), and optionally σ (B,), to (B,)."""

from torch import nn

from ebm import catalog
from ebm.nets.anchored import Anchored
from ebm.nets.building import make_network
from ebm.nets.conditional import Logits, MixtureEnergy
from ebm.nets.conv import Conv
from ebm.nets.gaussian import Gaussian
from ebm.nets.mlp import MLP


def built_in() -> dict[str, type[nn.Module]]:
    """The only classes that a checkpoint may name. Each keeps its constructor's `arguments`."""
    chosen_by_training = {"anchored": Anchored, "mixture": MixtureEnergy, "logits": Logits}
    return catalog.classes("model") | chosen_by_training


__all__ = ["MLP", "Conv", "Gaussian", "Logits", "MixtureEnergy", "built_in", "make_network"]
