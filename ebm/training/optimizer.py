"""One update from one flat gradient, with nothing that waits for the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from ebm.training.soap import Bases

WARM_UP_STEPS, DECAY_SHARE = 100, 0.7
BETAS, LARGEST_GRADIENT = (0.9, 0.99), 1.0
# Muon (Jordan et al. 2024), scaled so that its updates are as large as Adam's (Liu et al. 2025).
NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS, MUON_SIZE = (3.4445, -4.775, 2.0315), 5, 0.2


def rate_factor(step: int, steps: float) -> float:
    """A short warm-up, a plateau, and a straight fall to zero at `steps`."""
    warming = (step + 1) / min(WARM_UP_STEPS, steps / 10 + 1)
    return min(1.0, warming) * min(1.0, max(0.0, 1 - step / steps) / DECAY_SHARE)


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular values all brought near 1."""
    x, (a, b, c) = matrix / matrix.norm().clamp(min=1e-12), NEWTON_SCHULZ
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Optimizer(torch.optim.Optimizer):
    """AdamW on clipped gradients; Muon for a network's `kernels()`; with `soap`, SOAP for others.

    A gradient that is not finite counts as zero, so one bad batch costs one step. torch's own Muon
    takes only matrices, and works in bfloat16 even where that is emulated.
    """

    def __init__(
        self,
        net: nn.Module,
        loss: nn.Module,
        lr: float,
        weight_decay: float,
        largest_gradient: float = LARGEST_GRADIENT,
        soap: bool = False,
    ) -> None:
        named = [*net.named_parameters(), *loss.named_parameters()]
        kernels: list[Tensor] = getattr(net, "kernels", list)()
        # The fused kernel for GPUs refuses an empty tensor, as a shallow MLP's hidden layers are.
        trained = {p: name for name, p in named if p.requires_grad and p.numel()}
        rest = {p: name for p, name in trained.items() if p not in {*kernels}}
        matrices = [p for p, name in rest.items() if p.ndim > 1 and "bias" not in name]
        self.parameters = [*kernels, *matrices, *(p for p in rest if p not in {*matrices})]
        super().__init__(self.parameters, {"lr": lr})
        self.kernels, self.weight_decay, self.largest_gradient = (
            kernels,
            weight_decay,
            largest_gradient,
        )
        end = len(kernels) + len(matrices)
        self.matrices, self.vectors = slice(len(kernels), end), slice(end, None)
        self.bases, self.steps = [Bases(matrix) for matrix in matrices if soap], 0
        for parameter in self.parameters:  # the fused kernel needs its tensors laid out alike
            parameter.data = parameter.data.contiguous().view(-1).view_as(parameter)
        like, self.sizes = self.parameters[0], [p.numel() for p in self.parameters]
        self.gradient, self.mean, self.square = like.new_zeros(3, sum(self.sizes))
        self.counts = like.new_zeros(len(self.sizes), dtype=torch.float32)
        self.norm, self.skipped = like.new_zeros(()), like.new_zeros(())
        self._views = [self._by_parameter(flat) for flat in (self.gradient, self.mean, self.square)]
        self._counts = list(self.counts)

    def _by_parameter(self, flat: Tensor) -> list[Tensor]:
        return [v.view_as(p) for v, p in zip(flat.split(self.sizes), self.parameters, strict=True)]

    def differentiate(self, loss: Tensor) -> None:
        found = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        torch._foreach_copy_(self._views[0], found)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """From each parameter's `grad`, as any optimiser does."""
        loss = closure and closure()
        found = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        torch._foreach_copy_(self._views[0], found)
        self.update()
        return loss

    @torch.no_grad()
    def update(self) -> None:
        """From the flat `gradient`."""
        (gradients, means, _), rate = self._views, self.param_groups[0]["lr"]
        torch.linalg.vector_norm(self.gradient, out=self.norm)
        self.skipped += (self.norm * 0).nan_to_num_(nan=1.0)
        self.gradient.div_((self.norm / self.largest_gradient).clamp(min=1)).nan_to_num_(nan=0.0)
        self._adam(self.vectors, self.parameters[self.vectors], gradients[self.vectors], 0.0)
        matrices = self.parameters[self.matrices]
        if self.bases:
            self._soap(matrices, gradients[self.matrices], means[self.matrices])
        else:
            self._adam(self.matrices, matrices, gradients[self.matrices], self.weight_decay)
        for kernel, gradient, mean in zip(self.kernels, gradients, means, strict=False):
            ahead = gradient.lerp(mean.lerp_(gradient, 1 - BETAS[0]), BETAS[0]).flatten(1)
            size = rate * MUON_SIZE * max(ahead.shape) ** 0.5
            kernel.mul_(1 - rate * self.weight_decay)
            kernel.sub_(orthogonalised(ahead).view_as(kernel), alpha=size)

    def _adam(self, group: slice, moved: list[Tensor], by: list[Tensor], decay: float) -> None:
        _, means, squares = self._views
        adamw(
            moved, by, means[group], squares[group], [], self._counts[group], fused=True,
            amsgrad=False, beta1=BETAS[0], beta2=BETAS[1], lr=self.param_groups[0]["lr"],
            weight_decay=decay, eps=1e-8, maximize=False,
        )  # fmt: skip

    def _soap(self, matrices: list[Tensor], gradients: list[Tensor], means: list[Tensor]) -> None:
        rotated = []
        for bases, gradient, mean in zip(self.bases, gradients, means, strict=True):
            bases.follow(gradient, mean, self.steps)
            rotated.append(bases.into(gradient))
        moves = [torch.zeros_like(each) for each in rotated]
        self._adam(self.matrices, moves, rotated, 0.0)
        kept = 1 - self.param_groups[0]["lr"] * self.weight_decay
        for bases, matrix, move in zip(self.bases, matrices, moves, strict=True):
            matrix.mul_(kept).add_(bases.out_of(move))
        self.steps += 1

    def _moments(self) -> dict[str, Tensor]:
        own = {name: getattr(self, name) for name in ("mean", "square", "counts", "skipped")}
        of_bases = [tensor for bases in self.bases for tensor in bases.state]
        return own | {f"bases.{i}": tensor for i, tensor in enumerate(of_bases)}

    def state_dict(self) -> dict[str, Any]:
        return self._moments() | {"lr": self.param_groups[0]["lr"]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.param_groups[0]["lr"] = state_dict["lr"]
        for name, tensor in self._moments().items():
            tensor.copy_(state_dict[name])
        self.steps = int(self.counts.max())

    def reset(self) -> None:
        torch._foreach_zero_([*self._moments().values()])
        self.steps = 0
