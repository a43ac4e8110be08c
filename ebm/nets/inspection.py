"""Refuse, by name, the layers that make score matching silently wrong."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ebm.derivatives import by_autograd, derivatives, energy, has_sweeps
from ebm.errors import EBMError
from ebm.higher_order import unfused

SMOOTH = "Use SiLU, Softplus or Tanh, or loss=dsm."
KINKED = {
    "relu": "ReLU",
    "relu6": "ReLU6",
    "leaky_relu": "LeakyReLU",
    "prelu": "PReLU",
    "rrelu": "RReLU",
    "hardtanh": "Hardtanh or ReLU6",
}
WRONG_CURVATURE = {
    **{call: f"{name}, which has no curvature to train. {SMOOTH}" for call, name in KINKED.items()},
    "mish": f"Mish, whose second derivative overflows at large inputs. {SMOOTH}",
}


class _Calls(TorchFunctionMode):
    """Records torch calls, which finds `F.relu(x)` as surely as `nn.ReLU`."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(getattr(func, "__name__", "").rstrip("_"))
        return func(*args, **(kwargs or {}))


def check_network(
    net: nn.Module, x: Tensor, needs_curvature: bool, context: Tensor | None = None
) -> str:
    """Raise if `net` cannot be trained on rows like `x`; return the derivative path it takes."""
    name, net = type(net).__name__, copy.deepcopy(net).train()
    if not any(parameter.requires_grad for parameter in net.parameters()):
        raise EBMError(f"{name} has no parameters to train.")
    sigma = x.new_full((len(x),), 0.5)
    try:
        with unfused(), _Calls() as calls:
            energy(net, x, sigma, context)
    except RuntimeError as error:
        raise EBMError(f"{name} fails on rows of shape {tuple(x.shape)}: {error}") from error
    faults = WRONG_CURVATURE if needs_curvature else {}
    for call in sorted(calls.names & faults.keys()):
        raise EBMError(f"{name} uses {faults[call]}")
    if not has_sweeps(net):
        return "autograd"
    net, x, sigma = net.eval().double(), x[:4].double(), sigma[:4].double()
    directions = torch.stack([x.sin(), x.cos()])
    if context is not None:
        context = context[:4].double() if context.is_floating_point() else context[:4]
    with torch.no_grad():
        pair = [
            path(net, x, sigma, directions, False, context)[:3]
            for path in (derivatives, by_autograd)
        ]
    if not all(torch.allclose(a, b, atol=1e-6) for a, b in zip(*pair, strict=True)):
        raise EBMError(f"{name}.sweep disagrees with autograd on its forward.")
    return "sweeps"
