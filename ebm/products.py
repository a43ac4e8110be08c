"""Matrix products, with a leading axis of ensemble members.

torch sends float32 products on the CPU to MKL. That is the faster library on Intel's processors,
but runs at under half of oneDNN's rate on AMD's, so there large single products go to oneDNN. The
choice rests on shapes and processor features, never on timing, so that a seed repeats.
"""

import torch
from torch import Tensor

from ebm.tensors import is_transformed

_IS_AMD = torch.cpu.get_capabilities().get("sse4a", False)  # Intel never took up these instructions
PREFERS_ONEDNN = _IS_AMD and torch.backends.mkldnn.is_available()
# Multiplications below which oneDNN's cost per call outweighs its rate, without and with autograd.
SMALLEST_PRODUCT, SMALLEST_RECORDED_PRODUCT = 2**19 + 2**18, 2**24


def _suits_onednn(x: Tensor, columns: int, smallest: int) -> bool:
    large = PREFERS_ONEDNN and x.numel() * columns >= smallest and x.shape[0] == 1
    return large and x.is_cpu and x.dtype == torch.float32 and not is_transformed()


def _recording() -> bool:
    return torch.is_grad_enabled() or torch.compiler.is_compiling()


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x Wᵀ + b, with no gradient. It copies an `x` that is not contiguous, but not a Wᵀ."""
    # For a slice of a matrix, oneDNN falls back to a loop that is a hundred times slower.
    whole = weight if weight.is_contiguous() or weight.T.is_contiguous() else weight.contiguous()
    found: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, whole, bias, "none", [], "")
    return found


def product(a: Tensor, b: Tensor, plus: Tensor | None = None) -> Tensor:
    """a b + plus, for a (M, n, k) and b (M, k, m). It is quickest where `a` is contiguous."""
    if _recording():
        if _suits_onednn(a, b.shape[2], SMALLEST_RECORDED_PRODUCT):
            recorded: Tensor = _recorded_product(a, b)
            return recorded if plus is None else recorded + plus
    elif _suits_onednn(a, b.shape[2], SMALLEST_PRODUCT):
        found = _by_onednn(a, b[0].T)
        return found if plus is None else found.add_(plus)
    return torch.bmm(a, b) if plus is None else torch.baddbmm(plus, a, b)


def transposed(weight: Tensor) -> Tensor:
    """Wᵀ as the first factor of several products, each of which might otherwise copy it."""
    return weight.mT.contiguous() if _suits_onednn(weight, 1, 0) else weight.mT


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x Wᵀ + b, for x (M, rows, in), W (M, out, in) and b (M, 1, out).

    While autograd records, it is torch's own product, which every kind of derivative supports.
    """
    if not _recording() and _suits_onednn(x, weight.shape[1], SMALLEST_PRODUCT):
        return _by_onednn(x, weight[0], None if bias is None else bias[0, 0])
    return torch.bmm(x, weight.mT) if bias is None else torch.baddbmm(bias, x, weight.mT)


def dense(x: Tensor, weight: Tensor) -> Tensor:
    """x W, for x (..., in) and W (in, out), with a gradient at oneDNN's rate too.

    torch sends a 1×1 convolution there, if it has 16 images or more.
    """
    rows = x.numel() // len(weight)
    if rows % 16 or not _suits_onednn(x[None], weight.shape[1], SMALLEST_RECORDED_PRODUCT):
        return x @ weight
    images = x.reshape(16, -1, 1, len(weight)).permute(0, 3, 1, 2)
    filtered = torch.nn.functional.conv2d(images, weight.T[..., None, None])
    return filtered.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


# As an operator of its own, it has a gradient, and the compiler cannot send it to MKL.
@torch.library.custom_op("ebm::product", mutates_args=())
def _recorded_product(a: Tensor, b: Tensor) -> Tensor:
    return _by_onednn(a, b[0].T)


_recorded_product.register_fake(lambda a, b: a.new_empty(*a.shape[:2], b.shape[2]))
_recorded_product.register_autograd(
    lambda ctx, g: (
        _recorded_product(g, ctx.saved_tensors[1].mT),
        _recorded_product(ctx.saved_tensors[0].mT, g),
    ),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

# glibc gives freed memory back to the kernel after every step, and faulting it in again can cost as
# much as the arithmetic. Once it has seen a block this large freed, it keeps that much at hand.
torch.empty(31 * 2**20, dtype=torch.uint8)
