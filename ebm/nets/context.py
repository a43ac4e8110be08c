"""How the built-in networks read a context."""

import torch
from torch import Tensor, nn

from ebm.errors import EBMError
from ebm.tensors import is_count


class ContextEmbedding(nn.Module):
    """(B, size) numbers, or (B,) labels below `size`, to (B, width). A label of −1 means none."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        if not is_count(size):
            raise EBMError(f"context must be a positive integer, not {size!r}.")
        self.size = size
        self.layers = nn.Sequential(nn.Linear(size, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, context: Tensor | None, rows: int) -> Tensor:
        like = next(self.parameters())
        if context is None:
            context = like.new_zeros(rows, self.size)
        elif self.size > 1 and context.ndim == 1 and not context.is_floating_point():
            if context.is_cpu and context.max() >= self.size:
                raise EBMError(f"Labels must be below {self.size}, but one is {context.max()}.")
            context = context[:, None] == torch.arange(self.size, device=context.device)
        if context.numel() != rows * self.size:
            raise EBMError(
                f"Expected a context of shape ({rows}, {self.size}), got {tuple(context.shape)}."
            )
        embedded: Tensor = self.layers(context.reshape(rows, self.size).to(like))
        return embedded
