"""The invertible map from a table's coordinates x to the network's y, in float64."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from ebm.errors import EBMError
from ebm.tensors import in_chunks
from ebm.transforms.bins import Bins
from ebm.transforms.relief import Relief
from ebm.transforms.robust import pooled_quantile
from ebm.transforms.support import Chart, Support
from ebm.transforms.warp import Warp

KINDS = ("none", "isotropic", "standardize", "whiten", "warp", "fine")
SHRINKAGES = (1e-10, 1e-6, 1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 1.0)
CHUNK_VALUES = 2**16


@dataclass(frozen=True)
class Transform:
    """y = (w(x) − mean) @ matrix, where w maps each column on its own.

    w unfolds the `support` or maps columns through their `ranks`, standardises, then applies `warp`
    and `relief` if they are there. `kind` names the stages.
    """

    kind: str
    centre: Tensor
    scale: Tensor
    warp: Warp | None
    relief: Relief | None
    mean: Tensor
    matrix: Tensor
    support: Support | None = None
    ranks: dict[int, Bins] = field(default_factory=dict)  # by axis

    @property
    def dim(self) -> int:
        return len(self.centre)

    @cached_property
    def inverse_matrix(self) -> Tensor:
        inverse: Tensor = torch.linalg.inv(self.matrix)
        return inverse

    def _stages(self) -> list[Warp | Relief]:
        return [stage for stage in (self.warp, self.relief) if stage is not None]

    def columnwise(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """w(x) − mean, and log w′ of each cell. An empty (NaN) cell stays empty."""

        def chunk(rows: Tensor) -> Tensor:
            rows, log_slope = self.support.forward(rows) if self.support else (rows, rows * 0)
            rows, log_slope = _ranked(self.ranks, rows) if self.ranks else (rows, log_slope)
            w, log_slope = (rows - self.centre) / self.scale, log_slope - self.scale.log()
            for stage in self._stages():
                w, more = stage.forward(w)
                log_slope = log_slope + more
            return torch.stack([w - self.mean, log_slope], 1)

        w, log_slope = in_chunks(chunk, x, CHUNK_VALUES // self.dim).unbind(1)
        return w, log_slope

    def columnwise_inverse(self, w: Tensor, refined: bool = True) -> Tensor:
        """Unless `refined`, it is good to about four digits, which is plenty for random draws."""

        def chunk(rows: Tensor) -> Tensor:
            rows = self.relief.inverse(rows) if self.relief else rows
            rows = self.warp.inverse(rows, 2 if refined else 0) if self.warp else rows
            rows = rows * self.scale + self.centre
            if self.ranks:
                columns = enumerate(rows.T)
                rows = torch.stack(
                    [self.ranks[j].from_normal(w) if j in self.ranks else w for j, w in columns], 1
                )
            return self.support.inverse(rows) if self.support else rows

        return in_chunks(chunk, w + self.mean, 4 * CHUNK_VALUES // self.dim)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """y, and log |det ∂y/∂x| of each row."""
        w, log_slope = self.columnwise(x)
        return w @ self.matrix, log_slope.sum(1) + self.matrix.slogdet().logabsdet

    def inverse(self, y: Tensor) -> Tensor:
        return self.columnwise_inverse(y.double() @ self.inverse_matrix)

    @property
    def chart(self) -> Chart | None:
        if self.support is None:
            return None
        shift = self.mean * self.scale + self.centre
        return Chart(self.support, self.inverse_matrix * self.scale, shift)

    @classmethod
    def fit(
        cls, x: Tensor, kind: str, ranks: dict[int, Bins] | None = None, known: Warp | None = None
    ) -> "Transform":
        """Only the kinds that warp use `ranks`, and a warp already `known` for the same rows."""
        if kind not in KINDS:
            raise EBMError(f"Unknown transform {kind!r}; choose from auto, {', '.join(KINDS)}.")
        d = x.shape[1]
        zeros, identity = x.new_zeros(d), torch.eye(d, dtype=x.dtype)
        if kind == "none":
            return cls(kind, zeros, zeros + 1, None, None, zeros, identity)
        if kind == "isotropic":
            shift, size = isotropic_moments(x)
            return cls(kind, zeros + shift, zeros + size, None, None, zeros, identity)
        ranks = ranks if ranks and kind in ("warp", "fine") else {}
        x = _ranked(ranks, x)[0] if ranks else x
        ordered = x.sort(0).values
        centre, spread = pooled_quantile(ordered, 0.5), x.std(0, correction=0)
        scale = (pooled_quantile(ordered, 0.9) - pooled_quantile(ordered, 0.1)) / 2.56
        scale = torch.where(scale > 0, scale, torch.where(spread > 0, spread, 1.0))
        w, warp, relief = (x - centre) / scale, None, None
        if kind in ("warp", "fine"):
            # Ranks already have power tails; a warp on top would give them no finite mean.
            warp = known or Warp.fit(w).sparing(list(ranks))
            w = warp.forward(w)[0]
        if kind == "fine" and (relief := Relief.fit(w.unique(dim=0))):
            w = relief.forward(w)[0]
        mean, std = w.mean(0), w.std(0).clamp(min=1e-12)
        matrix = identity if kind == "standardize" else _decorrelation((w - mean) / std)
        return cls(kind, centre, scale, warp, relief, mean, matrix / std[:, None], None, ranks)


def _ranked(ranks: dict[int, Bins], x: Tensor) -> tuple[Tensor, Tensor]:
    parts = [
        ranks[j].to_normal(each) if j in ranks else (each, each * 0) for j, each in enumerate(x.T)
    ]
    return torch.stack([w for w, _ in parts], 1), torch.stack([slope for _, slope in parts], 1)


def isotropic_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """One shift and one scale for all values, which commute with permutations and rotations.

    Even a common shift would move the centre of rotation, so only data far from zero get one.
    """
    shift = torch.where(x.mean().abs() > 2 * x.std(), x.mean(), 0.0)
    return shift, (x - shift).square().mean().sqrt().clamp(min=1e-30)


def _decorrelation(z: Tensor) -> Tensor:
    """The symmetric inverse root of the correlation matrix, which moves each column least.

    With few rows a column, small eigenvalues are mostly sampling error. So the matrix is shrunk
    toward the identity, as far as raises a Gaussian's cross-validated likelihood.
    """
    shrinkages = z.new_tensor(SHRINKAGES)[:, None]
    folds, total, cost = min(5, len(z)), z.T @ z, torch.zeros_like(shrinkages[:, 0])
    for fold in range(folds):
        held = z[fold::folds]
        values, vectors = torch.linalg.eigh((total - held.T @ held) / (len(z) - len(held)))
        variances = values.clamp(min=0) * (1 - shrinkages) + shrinkages
        cost += (variances.log() + (held @ vectors).square().mean(0) / variances).sum(1)
    shrinkage = SHRINKAGES[int(cost.argmin())]
    values, vectors = torch.linalg.eigh(total / (len(z) - 1))
    variances = values.clamp(min=0) * (1 - shrinkage) + shrinkage
    matrix: Tensor = vectors * variances.rsqrt() @ vectors.T
    return matrix
