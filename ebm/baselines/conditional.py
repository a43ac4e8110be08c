"""p(y | x) from a GMM or a KDE of the joint rows (x, y). Either gives a mixture for each x."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ebm.distributions.gmm import GMM
from ebm.distributions.mixture import Mixture
from ebm.nets.mixtures import RowMixtures
from ebm.parallel import side_by_side

MOST_COMPONENTS, MOST_AXES = 32, 40
SIZES, RIDGES, ROWS_A_COMPONENT = (1, 2, 4, 8, 16), (1e-3, 0.03), 20
MOST_TUNING_ROWS, MOST_KERNELS = 500, 10_000
BANDWIDTHS = tuple(2.0 ** (power / 2) for power in range(-14, 5))


class ConditionalGMM:
    """Tuned on p(y | x) of validation rows. A wide x is cut to its principal axes."""

    def __init__(self, x: Tensor, y: Tensor, held_x: Tensor, held_y: Tensor, seed: int) -> None:
        self.axes = torch.eye(x.shape[1], dtype=x.dtype)
        if x.shape[1] > MOST_AXES:
            self.axes = torch.linalg.eigh(x.T.cov())[1][:, -MOST_AXES:]
        train, held = (torch.cat([a @ self.axes, b], 1) for a, b in ((x, y), (held_x, held_y)))
        size = self.axes.shape[1]

        def fit(setting: tuple[int | None, float | None]) -> tuple[float, Mixture]:
            components, ridge = setting
            gmm = GMM(components, "full", ridge, 1, MOST_COMPONENTS, tol=2e-3, random_state=seed)
            joint = gmm.fit(train, held).mixture_
            of_x = joint.split(torch.arange(joint.dim) < size)[0].log_prob(held[:, :size])
            return float((joint.log_prob(held) - of_x).mean()), joint

        # The joint likelihood alone would reward collapsing onto the categories in x.
        sizes = [each for each in SIZES if each == 1 or ROWS_A_COMPONENT * each <= len(x)]
        settings = [(None, None), *itertools.product(sizes, RIDGES)]
        joint = max(side_by_side(fit, settings), key=lambda found: found[0])[1]
        self.marginal, self.slopes, covariances = joint.split(torch.arange(joint.dim) < size)
        self.means, self.components = joint.means[:, size:], len(joint.weights)
        factors = torch.linalg.cholesky(covariances)
        self.scales = factors.diagonal(dim1=1, dim2=2)
        self.shears = (self.scales[..., None] * factors.inverse()).tril(-1)
        self.setting = f"{self.components} components"

    def given(self, x: Tensor) -> RowMixtures:
        x = x @ self.axes
        offsets = x[:, None] - self.marginal.means
        means = self.means.T + torch.einsum("bkx,kxy->byk", offsets, self.slopes)
        return RowMixtures(
            self.marginal.log_joint(x).log_softmax(1),
            means,
            self.scales.T.square().expand_as(means),
            self.shears.permute(1, 2, 0).expand(len(x), -1, -1, -1),
        )


@dataclass(frozen=True)
class ConditionalKDE:
    """Gaussian kernels on the training rows, with one bandwidth for x and one for y."""

    x: Tensor
    y: Tensor
    x_bandwidth: float
    y_bandwidth: float

    @classmethod
    def fit(cls, x: Tensor, y: Tensor, held_x: Tensor, held_y: Tensor) -> "ConditionalKDE":
        """The bandwidths that give validation rows the highest conditional likelihood."""
        x, y = x[:MOST_KERNELS], y[:MOST_KERNELS]
        across, along = (
            torch.cdist(held[:MOST_TUNING_ROWS], rows).square().float() / -2
            for held, rows in ((held_x, x), (held_y, y))
        )

        def likelihood(pair: tuple[float, float]) -> float:
            joint = (across / pair[0] ** 2).log_softmax(1).add_(along, alpha=pair[1] ** -2)
            return float(joint.logsumexp(1).mean()) - y.shape[1] * math.log(pair[1])

        best = (1.0, 0.25)
        for _ in range(2):  # each in turn
            best = max(itertools.product(BANDWIDTHS[4:], best[1:]), key=likelihood)
            best = max(itertools.product(best[:1], BANDWIDTHS[:-4]), key=likelihood)
        return cls(x, y, *best)

    @property
    def components(self) -> int:
        return len(self.x)

    @property
    def setting(self) -> str:
        return (
            f"bandwidths {self.x_bandwidth:.2g} and {self.y_bandwidth:.2g} sd, {len(self.x)} rows"
        )

    def given(self, x: Tensor) -> RowMixtures:
        log_weights = (torch.cdist(x, self.x) / self.x_bandwidth).square().div(-2).log_softmax(1)
        means = self.y.T.expand(len(x), -1, -1)
        return RowMixtures(log_weights, means, x.new_tensor(self.y_bandwidth**2).expand_as(means))
