"""Build a network, built in or the user's own, for the shape of a row."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from ebm.errors import EBMError


def make_network(
    factory: Callable[..., nn.Module],
    shape: Sequence[int],
    arguments: Mapping[str, Any],
    context: int = 0,
) -> nn.Module:
    """Call `factory`, giving it whichever it names of a row's `shape`, `dim` and `context` size."""
    sizes, wanted = {"dim": math.prod(shape), "shape": list(shape)}, inspect.signature(factory)
    if context:
        sizes["context"] = context
    arguments = {name: size for name, size in sizes.items() if name in wanted.parameters} | {
        **arguments
    }
    try:
        net = factory(**arguments)
    except TypeError as error:
        raise EBMError(f"Cannot build the network: {error}") from error
    if not isinstance(net, nn.Module):
        raise EBMError(f"The model must be a torch.nn.Module, not {type(net).__name__}.")
    return net
