"""Which of σ and a context a network wants. Both are found by the names of its arguments."""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from ebm.errors import EBMError

SIGMA_NAMES = ("sigma", "sigmas", "σ", "noise", "noise_level")


class Wanted(NamedTuple):
    sigma: str | None  # the argument's name
    context: bool
    needs_context: bool


@functools.lru_cache(maxsize=256)
def _wanted_by(function: Callable[..., object], skipped: int) -> Wanted:
    try:
        parameters = dict(list(inspect.signature(function).parameters.items())[skipped:])
    except ValueError:  # one of torch's own functions, which have no signature
        return Wanted(None, False, False)
    sigma = next((name for name in parameters if name in SIGMA_NAMES), None)
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [n for n, p in parameters.items() if p.default is p.empty and p.kind not in variadic]
    if unknown := [name for name in required if name not in (sigma, "context")]:
        raise EBMError(
            f"{getattr(function, '__qualname__', 'The energy')} has an argument {unknown[0]!r}. "
            "Call it `sigma` if it is the noise level, or `context` if it is what rows depend on."
        )
    return Wanted(sigma, "context" in parameters, "context" in required)


def wanted(net: Callable[..., Tensor]) -> Wanted:
    """A network that names a context, but was built without one, sets `takes_context` false."""
    net = getattr(net, "_orig_mod", net)  # torch.compile hides the signature
    if isinstance(net, nn.Module):
        call = net.forward
    else:
        plain = inspect.isroutine(net) or isinstance(net, functools.partial)
        call = net if plain else net.__call__  # type: ignore[operator]
    found = _wanted_by(call.__func__, 2) if inspect.ismethod(call) else _wanted_by(call, 1)
    if (built_with := getattr(net, "takes_context", None)) is None:
        return found
    return Wanted(found.sigma, built_with, built_with and found.needs_context)


def context_for(net: Callable[..., Tensor], x: Tensor, context: Tensor | None) -> dict[str, Tensor]:
    """The keyword, if the network wants it, with the context's rows repeated to match `x`."""
    if context is None or not wanted(net).context:
        return {}
    if len(x) % len(context):
        raise EBMError(f"There are {len(x)} rows, but {len(context)} contexts.")
    repeats = len(x) // len(context)
    return {
        "context": context.repeat(repeats, *[1] * (context.ndim - 1)) if repeats > 1 else context
    }
