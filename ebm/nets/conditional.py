"""The default energies of a target given other columns.

Nearly all of the work depends on the context alone. It is done once a row, by `encode`, so that the
many targets which a contrastive term or a quadrature tries cost only the small `head`.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ebm.errors import EBMError
from ebm.nets.mixtures import RowMixtures
from ebm.products import product
from ebm.tensors import is_count

CORRECTION_WIDTH, LARGEST_CORRECTION = 32, 3.0
OUTPUT_GAIN = 0.4  # at 1, the jitter of Adam's steps blurs a sharp density
BROAD_SHARE = 5e-4  # of a unit Gaussian, which bounds what one surprising outcome can cost


class Encoded(nn.Module):
    """E(y, σ, context) = head(y, σ, encode(context)), for an ensemble of residual encoders.

    In training mode row i is encoded by member i mod `members` alone, so one loss trains them all.
    Otherwise every member encodes every row, and `head` blends their densities.
    """

    def __init__(self, outputs: int, **arguments: Any) -> None:
        super().__init__()
        for name, size in arguments.items():
            if not is_count(size):
                raise EBMError(f"The network's {name} must be a positive integer, not {size!r}.")
        self.arguments, self.members = arguments, arguments["members"]
        context, width = arguments["context"], arguments["width"]
        shapes = [(width, context), *[(width, width)] * (arguments["depth"] - 1)]
        self.weights = nn.ParameterList(
            torch.randn(self.members, *shape) / math.sqrt(shape[1]) for shape in shapes
        )
        self.biases = nn.Parameter(torch.empty(len(shapes), self.members, 1, width).uniform_(-1, 1))
        self.last = nn.Parameter(torch.randn(self.members, outputs, width) / width)
        self.last_bias = nn.Parameter(torch.zeros(self.members, 1, outputs))

    def encode(self, context: Tensor) -> Tensor:
        """(B, context) to (B, m, outputs), where m is 1 if the rows were dealt to the members."""
        dealt = self.training and len(context) % self.members == 0
        a = context.to(self.last)
        if dealt:
            a = a.unflatten(0, (-1, self.members)).transpose(0, 1)
        else:
            a = a.expand(self.members, *a.shape)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            unit = nn.functional.silu(product(a, weight.mT, bias))
            a = a + unit if layer else unit
        code = product(a, self.last.mT * OUTPUT_GAIN, self.last_bias).transpose(0, 1)
        return code.flatten(0, 1)[:, None] if dealt else code

    def head(self, y: Tensor, sigma: Tensor, context: Tensor) -> Tensor:
        """Targets (..., B, dim), σ (B,) and an encoded context, to energies (..., B)."""
        raise NotImplementedError


def _blended(log_densities: Tensor) -> Tensor:
    """The energy of the members' mean density."""
    if (members := log_densities.shape[-1]) == 1:
        return -log_densities.squeeze(-1)
    return math.log(members) - log_densities.logsumexp(-1)


class MixtureEnergy(Encoded):
    """E(y, σ | x) = −log q(y | x; σ) + r(y, σ, x), for `dim` numbers given `context` numbers.

    q is a mixture of `components` Gaussians, widened by σ, and r a small network that gives the
    density any shape. |r| < 3, so exp(−E) is integrable, and q is a proposal with bounded weights.
    `widening` scales every component about its own mean. It is set after training.
    """

    below_diagonal: Tensor
    widening: Tensor

    def __init__(
        self,
        dim: int,
        context: int,
        width: int = 128,
        depth: int = 3,
        members: int = 1,
        components: int = 8,
    ) -> None:
        self.parts = [1, dim, dim, dim * dim if dim > 1 else 0]  # weight, mean, scale and shear
        outputs = CORRECTION_WIDTH + sum(self.parts) * (components if is_count(components) else 0)
        sizes = {"width": width, "depth": depth, "members": members, "components": components}
        super().__init__(outputs, dim=dim, context=context, **sizes)
        starts = self.last_bias.data[..., CORRECTION_WIDTH:].unflatten(-1, (-1, components))
        starts[:, :, 1 : 1 + dim].normal_(std=0.5)  # alike, the components would stay alike
        self.entry = nn.Linear(2 * dim + 1, CORRECTION_WIDTH)
        self.middle = nn.Linear(CORRECTION_WIDTH, CORRECTION_WIDTH)
        self.exit = nn.Linear(CORRECTION_WIDTH, 1)
        self.exit.weight.data /= 10
        self.register_buffer("widening", torch.ones(()))
        self.register_buffer("below_diagonal", torch.ones(dim, dim).tril(-1)[..., None], False)

    def encode(self, context: Tensor) -> Tensor:
        """For each member: r's bias, q's centre and spread, and q's parts with the broad one."""
        code = super().encode(context)
        bias, raw = code[..., :CORRECTION_WIDTH], code[..., CORRECTION_WIDTH:]
        logits, means, scales, shears = raw.unflatten(-1, (sum(self.parts), -1)).split(
            self.parts, 2
        )
        log_weights = logits.log_softmax(-1) + math.log1p(-BROAD_SHARE)
        variances = (self.widening * nn.functional.softplus(scales)).square() + 1e-8
        with torch.no_grad():
            weights = log_weights.exp()
            centre = (weights * means).sum(-1, keepdim=True)
            spread = (weights * (variances + (means - centre).square())).sum(-1)
        broad = ((log_weights, math.log(BROAD_SHARE)), (means, 0), (variances, 1), (shears, 0))
        parts = torch.cat([nn.functional.pad(part, (0, 1), value=v) for part, v in broad], 2)
        return torch.cat([bias, centre[..., 0], spread, parts.flatten(2)], 2)

    def mixtures(self, sigma: Tensor, code: Tensor) -> RowMixtures:
        """q, for rows (B, m)."""
        d, blur = self.arguments["dim"], sigma.square().view(-1, 1, 1, 1)
        parts = code[..., CORRECTION_WIDTH + 2 * d :].unflatten(-1, (sum(self.parts), -1))
        log_weights, means, variances, shears = parts.split(self.parts, 2)
        if d == 1:
            return RowMixtures(log_weights.squeeze(2), means, variances + blur)
        shears = shears.unflatten(2, (d, d)) * self.below_diagonal
        variances = variances + blur * (1 + shears.square().sum(3))
        return RowMixtures(log_weights.squeeze(2), means, variances, shears)

    def correction(self, y: Tensor, sigma: Tensor, code: Tensor) -> Tensor:
        """r: (..., B, m). It sees y both as it is and in units of the row's own spread."""
        d, y, blur = y.shape[-1], y.unsqueeze(-2), sigma.square().view(-1, 1, 1)
        centre, spread = code[..., CORRECTION_WIDTH:][..., : 2 * d].detach().chunk(2, -1)
        near = (y - centre) * (spread + blur).rsqrt()
        level = (blur / (spread[..., :1] + blur)).expand_as(near[..., :1])
        inputs = torch.cat([near, y.expand_as(near), level], -1)
        a = nn.functional.silu(self.entry(inputs) + code[..., :CORRECTION_WIDTH])
        a = nn.functional.silu(self.middle(a))
        return LARGEST_CORRECTION * (self.exit(a).squeeze(-1) / LARGEST_CORRECTION).tanh()

    def head(self, y: Tensor, sigma: Tensor, context: Tensor) -> Tensor:
        log_q = self.mixtures(sigma, context).log_prob(y.unsqueeze(-2))
        return _blended(log_q - self.correction(y, sigma, context))

    def forward(self, y: Tensor, sigma: Tensor, context: Tensor) -> Tensor:
        """(B, dim), (B,) and (B, context) to (B,)."""
        return self.head(y, sigma, self.encode(context))


class Logits(Encoded):
    """E(y | x) = −log softmax(f(x)) · y, for a one-hot y of `dim` categories."""

    def __init__(
        self, dim: int, context: int, width: int = 128, depth: int = 3, members: int = 1
    ) -> None:
        super().__init__(dim, dim=dim, context=context, width=width, depth=depth, members=members)

    def log_probs(self, code: Tensor) -> Tensor:
        """Of every category: (B, dim)."""
        return -_blended(code.log_softmax(-1).mT)

    def head(self, y: Tensor, sigma: Tensor | None, context: Tensor) -> Tensor:
        return -(y * self.log_probs(context)).sum(-1)

    def forward(self, y: Tensor, context: Tensor) -> Tensor:
        """(B, dim) and (B, context) to (B,)."""
        return self.head(y, None, self.encode(context))
