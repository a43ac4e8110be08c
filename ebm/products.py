"""Matrix products for the sweeps, with a leading axis of ensemble members.

torch sends float32 products on the CPU to MKL. That is the faster library on Intel's processors,
but runs at under half of oneDNN's rate on AMD's, so there large single products go to oneDNN. The
choice rests on shapes and processor features, never on timing, so that a seed repeats.
"""

import torch
from torch import Tensor

_IS_AMD = torch.cpu.get_capabilities().get("sse4a", False)  # Intel never took up these instructions
PREFERS_ONEDNN = _IS_AMD and torch.backends.mkldnn.is_available()
# Multiplications a member below which oneDNN's cost per call outweighs its rate.
SMALLEST_PRODUCT = 2**21
SMALLEST_OUTER_SUM = 2**24


def _suits_onednn(x: Tensor, columns: int, smallest: int) -> bool:
    large = PREFERS_ONEDNN and len(x) == 1 and x.numel() * columns >= smallest
    return large and x.is_cpu and x.dtype == torch.float32


def _dense(weight: Tensor) -> Tensor:
    """For a slice of a matrix, oneDNN falls back to a loop that is a hundred times slower."""
    return weight if weight.T.is_contiguous() else weight.contiguous()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x Wᵀ + b, for x (M, ..., in), W (M, out, in) and b (M, 1, out)."""
    if torch.compiler.is_compiling():
        if _suits_onednn(x, weight.shape[1], SMALLEST_OUTER_SUM):
            opaque: Tensor = _product(x, weight)
            return opaque if bias is None else opaque + bias
    # oneDNN's operators record no gradient, so they serve only where none is wanted.
    elif not torch.is_grad_enabled() and _suits_onednn(x, weight.shape[1], SMALLEST_PRODUCT):
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            x, _dense(weight[0]), None if bias is None else bias[0, 0], "none", [], ""
        )
        return product
    if bias is not None:
        return torch.baddbmm(bias, x, weight.mT)
    if x.ndim == 3:
        return torch.bmm(x, weight.mT)
    return torch.bmm(x.flatten(1, -2), weight.mT).view(*x.shape[:-1], -1)


def trainable_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`linear`, by oneDNN where that is faster even while autograd records."""
    if torch.is_grad_enabled() and _suits_onednn(x, weight.shape[1], SMALLEST_OUTER_SUM):
        product: Tensor = _product(x, weight)
        return product + bias
    return linear(x, weight, bias)


def add_outer_sum(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += Σ left ⊗ right over all middle axes: a share of a weight's gradient."""
    if _suits_onednn(left, right.shape[-1], SMALLEST_OUTER_SUM):
        # The weight gradient of a 1×1 convolution is this product, without a transposed copy.
        images = [t.reshape(1, -1, 1, t.shape[-1]).permute(0, 3, 1, 2) for t in (left, right)]
        _, product, _ = torch.ops.aten.convolution_backward(
            *images, total[0, :, :, None, None], None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1,
            [False, True, False],
        )  # fmt: skip
        total += product[:, :, 0, 0]
    else:
        total.baddbmm_(left.flatten(1, -2).mT, right.flatten(1, -2))


# The compiler would send every product to MKL, so it gets the large ones as operators of their own.
@torch.library.custom_op("ebm::product", mutates_args=())
def _product(x: Tensor, weight: Tensor) -> Tensor:
    with torch.no_grad():
        return linear(x.contiguous(), weight)


@torch.library.custom_op("ebm::outer_sum", mutates_args=())
def _outer_sum(left: Tensor, right: Tensor) -> Tensor:
    total = left.new_zeros(len(left), left.shape[-1], right.shape[-1])
    add_outer_sum(total, left, right)
    return total


_product.register_fake(lambda x, weight: x.new_empty(*x.shape[:-1], weight.shape[1]))
_outer_sum.register_fake(lambda a, b: a.new_empty(len(a), a.shape[-1], b.shape[-1]))
_product.register_autograd(
    lambda ctx, g: (_product(g, ctx.saved_tensors[1].mT), _outer_sum(g, ctx.saved_tensors[0])),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

# glibc gives freed memory back to the kernel after every step, and faulting it in again can cost as
# much as the arithmetic. Once it has seen a block this large freed, it keeps that much at hand.
torch.empty(31 * 2**20, dtype=torch.uint8)
