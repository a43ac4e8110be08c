"""Exact kernel density estimation: every pair of rows, a chunk at a time."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from ebm.baselines.kernels import LOG_KERNELS, RadialLaw
from ebm.distributions.tuning import finite_rows, tuning_split
from ebm.errors import EBMError
from ebm.tensors import UNDERFLOW, generator_for, in_chunks, normal_like

CHUNK_PAIRS = 2**19
TUNING_ROWS = 2000


class KDE:
    """p(x) = mean over rows xᵢ of K(‖x − xᵢ‖ / h) / (hᵈ ∫K).

    The bandwidth h is in the data's units, as in scikit-learn: the Gaussian's standard deviation,
    the radius of a compact kernel. If omitted, it is chosen by held-out likelihood.
    """

    def __init__(
        self, kernel: str = "gaussian", bandwidth: float | None = None, random_state: int | None = 0
    ) -> None:
        if kernel not in LOG_KERNELS:
            raise EBMError(f"Unknown kernel {kernel!r}; choose from {', '.join(LOG_KERNELS)}.")
        if bandwidth is not None and (isinstance(bandwidth, str) or not bandwidth > 0):
            raise EBMError(f"The bandwidth must be a positive number, not {bandwidth!r}.")
        self.kernel, self.bandwidth, self.random_state = kernel, bandwidth, random_state

    def fit(self, x: Any, validation: Any = None) -> Self:
        """Keep `x`. Tuning uses `validation`, or else holds out a fifth of `x`."""
        self.rows_ = finite_rows(x)
        self._law = RadialLaw(self.kernel, self.rows_.shape[1])
        self.bandwidth_ = self.bandwidth or self._tune(
            *tuning_split(self.rows_, validation, self.random_state)
        )
        return self

    def _tune(self, rows: Tensor, held: Tensor) -> float:
        held = held[:: math.ceil(len(held) / TUNING_ROWS)]

        def held_out_score(log_bandwidth: float) -> tuple[int, float]:
            # A compact kernel must first reach as many held-out rows as it can.
            scores = self._log_density(held, rows, math.exp(log_bandwidth))
            reached = scores.isfinite()
            return int(reached.sum()), float(scores[reached].sum())

        spread = float(rows.var(0, correction=0).mean().sqrt()) or 1.0
        best = math.log(spread / self._law.coordinate_std)
        best_score, step = held_out_score(best), -1.0
        lowest = best - 20  # tied rows would otherwise drive the bandwidth to zero
        while abs(step) > 0.02:
            for move in (step, -step):
                if best + move > lowest and (score := held_out_score(best + move)) > best_score:
                    best, best_score, step = best + move, score, move
                    break
            else:
                step /= 2
        return math.exp(best)

    def _log_density(self, x: Tensor, rows: Tensor, bandwidth: float) -> Tensor:
        centre = rows.median(0).values
        rows = (rows - centre) / bandwidth
        # ‖a − b‖² = (a, ‖a‖², 1) · (−2b, 1, ‖b‖²): one product gives every distance.
        ones = torch.ones_like(rows[:, :1])
        right = torch.cat([-2 * rows, ones, rows.square().sum(1, keepdim=True)], 1).T.contiguous()

        def log_sum(chunk: Tensor) -> Tensor:
            norms = chunk.square().sum(1, keepdim=True)
            squared = torch.cat([chunk, norms, torch.ones_like(norms)], 1) @ right
            log_kernel = LOG_KERNELS[self.kernel](squared.clamp_(min=0))
            peak = log_kernel.amax(1, keepdim=True)
            # After the shift float32 is exact enough.
            shares = (
                log_kernel.sub_(peak.nan_to_num(neginf=0)).float().clamp_(min=UNDERFLOW).softmax(1)
            )
            return peak[:, 0] - shares.amax(1).log()

        sums = in_chunks(log_sum, (x - centre) / bandwidth, CHUNK_PAIRS // len(rows))
        volume = self._law.log_integral + rows.shape[1] * math.log(bandwidth)
        return sums - math.log(len(rows)) - volume

    def score_samples(self, x: Any) -> Tensor:
        """log p(x) of each row; −∞ beyond the reach of a compact kernel."""
        return self._log_density(finite_rows(x, self.rows_.shape[1]), self.rows_, self.bandwidth_)

    def sample(self, n: int = 1, seed: int | None = None) -> Tensor:
        generator = generator_for(seed)
        centres = self.rows_[torch.randint(len(self.rows_), (n,), generator=generator)]
        directions = torch.nn.functional.normalize(normal_like(centres, generator))
        return centres + self.bandwidth_ * self._law.sample(n, generator)[:, None] * directions
