"""Energies: modules that map rows (B, *shape), and optionally σ (B,), to (B,)."""

from ebm.nets.building import make_network
from ebm.nets.mlp import MLP

# The only classes that a checkpoint may name. Each keeps its constructor's `arguments`.
BUILT_IN = {"mlp": MLP}

__all__ = ["BUILT_IN", "MLP", "make_network"]
