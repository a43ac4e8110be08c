"""Make torch's fused layers safe to differentiate three times, as score matching does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ebm.errors import EBMError


def _normalised(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    centred = x - x.mean(tuple(axes), keepdim=True)
    return centred * (centred.square().mean(tuple(axes), keepdim=True) + eps).rsqrt()


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: object,
) -> Tensor:
    result = _normalised(input, range(-len(normalized_shape), 0), eps)
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


REFUSED = {
    "batch_norm": "BatchNorm, which makes a row's energy depend on other rows",
    "instance_norm": "InstanceNorm, whose higher derivatives are wrong",
}


class _Unfused(TorchFunctionMode):
    """The third derivative of torch's LayerNorm is silently wrong; that of its parts is right."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.layer_norm, torch.layer_norm):
            func = _layer_norm
        # A frozen BatchNorm, as in a pretrained classifier, is only an affine map.
        frozen = func is functional.batch_norm and not kwargs["training"]
        if (fault := REFUSED.get(getattr(func, "__name__", ""))) and not frozen:
            raise EBMError(f"The network uses {fault}. Use LayerNorm, GroupNorm or RMSNorm.")
        return func(*args, **(kwargs or {}))


@contextmanager
def unfused() -> Iterator[None]:
    """Within this, LayerNorm and attention run as elementary operations."""
    with _Unfused(), sdpa_kernel(SDPBackend.MATH):
        yield
