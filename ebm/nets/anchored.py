"""A network that starts from a Gaussian mixture. Only checkpoints of format 1 hold one."""

from typing import Any

import torch
from torch import Tensor, nn

from ebm.derivatives import Derivatives
from ebm.nets.mlp import MLP
from ebm.nets.sweeps import EPSILON

REACH = 20.0


class Anchored(nn.Module):
    """E(y, σ) = −log q_σ(y) + c · tanh(m(y, σ) / c), with c = 20 nats.

    q_σ is a fixed mixture blurred by σ, and m is an `MLP` less its quadratic, so m starts at zero.
    Bounding the correction keeps E integrable, and limits the holes that it can dig.
    """

    log_weights: Tensor
    means: Tensor
    variances: Tensor  # along each component's axes
    axes: Tensor

    def __init__(self, dim: int, components: int, width: int, depth: int, members: int) -> None:
        super().__init__()
        self.mlp = MLP(dim, width, depth, members)
        self.arguments = self.mlp.arguments | {"components": components}
        self.register_buffer("log_weights", torch.zeros(components))
        self.register_buffer("means", torch.zeros(components, dim))
        self.register_buffer("variances", torch.ones(components, dim))
        self.register_buffer("axes", torch.eye(dim).repeat(components, 1, 1))

    def _rotated(self, y: Tensor) -> Tensor:
        """(..., d) to (..., components, d), along each component's axes."""
        return (y @ self.axes.transpose(0, 1).flatten(1)).unflatten(-1, self.means.shape)

    def _terms(self, y: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each component's log joint, precisions and energy gradient, along its own axes."""
        precisions = 1 / (self.variances + sigma[:, None, None] ** 2)
        offsets = self._rotated(y) - self.means
        pulls = offsets * precisions
        return self.log_weights + (precisions.log() - offsets * pulls).sum(2) / 2, precisions, pulls

    def features(self, y: Tensor, sigma: Tensor) -> Tensor:
        return self.mlp.features(y, sigma)

    def forward(self, y: Tensor, sigma: Tensor) -> Tensor:
        quadratic = (1 + EPSILON) / (1 + sigma**2) * (y * y).sum(1) / 2
        correction = REACH * ((self.mlp(y, sigma) - quadratic) / REACH).tanh()
        return correction - self._terms(y, sigma)[0].logsumexp(1)

    def sweep(
        self, y: Tensor, sigma: Tensor | None, directions: Tensor | None, level: bool
    ) -> Derivatives:
        sigma = torch.zeros_like(y[:, 0]) if sigma is None else sigma
        base, extra = (
            part(y, sigma, directions, level) for part in (self._mixture, self._correction)
        )
        total: list[Any] = [
            a if a is None or b is None else a + b for a, b in zip(base, extra, strict=True)
        ]
        return Derivatives(*total)

    def _mixture(self, y: Tensor, sigma: Tensor, v: Tensor | None, level: bool) -> Derivatives:
        """The Hessian is the posterior mean of the precisions, less the covariance of the pulls."""
        joint, precisions, pulls = self._terms(y, sigma)
        posterior, curvature, by_level = joint.softmax(1), None, None
        gradient = (posterior[..., None] * pulls).flatten(1) @ self.axes.mT.flatten(0, 1)
        if v is not None:
            turned = self._rotated(v)
            along = torch.einsum("kbcd,bcd->kbc", turned, pulls)
            each = ((turned**2).sum(0) * precisions).sum(2) - (along**2).sum(0)
            curvature = (posterior * each).sum(1) + ((v * gradient).sum(2) ** 2).sum(0)
        if level:
            by_level = sigma**2 * (posterior * (precisions - pulls**2).sum(2)).sum(1)
        return Derivatives(-joint.logsumexp(1), gradient, curvature, by_level)

    def _correction(self, y: Tensor, sigma: Tensor, v: Tensor | None, level: bool) -> Derivatives:
        value, gradient, curvature, by_level = self.mlp.sweep(y, sigma, v, level)
        stiffness = (1 + EPSILON) / (1 + sigma**2)
        quadratic, rise = stiffness * (y * y).sum(1) / 2, gradient - stiffness[:, None] * y
        bounded = ((value - quadratic) / REACH).tanh()
        slope = 1 - bounded**2
        if v is not None and curvature is not None:
            bend = 2 * bounded / REACH * ((v * rise).sum(2) ** 2).sum(0)
            curvature = slope * (curvature - stiffness * (v * v).sum((0, 2)) - bend)
        if by_level is not None:
            by_level = slope * (by_level + 2 * quadratic * sigma**2 / (1 + sigma**2))
        return Derivatives(REACH * bounded, slope[:, None] * rise, curvature, by_level)
