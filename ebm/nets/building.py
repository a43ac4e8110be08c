"""Build a network, built in or the user's own, for a number of columns."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ebm.errors import EBMError


def make_network(
    factory: Callable[..., nn.Module], dim: int, arguments: Mapping[str, Any]
) -> nn.Module:
    """Call `factory`, giving it the number of columns if it has a parameter called `dim`."""
    if "dim" in inspect.signature(factory).parameters:
        arguments = {"dim": dim, **arguments}
    try:
        net = factory(**arguments)
    except TypeError as error:
        raise EBMError(f"Cannot build the network: {error}") from error
    if not isinstance(net, nn.Module):
        raise EBMError(f"The model must be a torch.nn.Module, not {type(net).__name__}.")
    return net
