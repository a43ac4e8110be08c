"""Energies: modules that map rows (B, *shape), and optionally σ (B,), to (B,)."""

from torch import nn

from ebm.nets.anchored import Anchored
from ebm.nets.building import make_network
from ebm.nets.mlp import MLP

# The only classes that a checkpoint may name. Each keeps its constructor's `arguments`.
BUILT_IN: dict[str, type[nn.Module]] = {"mlp": MLP, "anchored": Anchored}

__all__ = ["BUILT_IN", "MLP", "make_network"]
