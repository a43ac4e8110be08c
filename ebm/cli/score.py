"""ebm score"""

import logging
import math
from collections.abc import Callable

import numpy as np
import torch

from ebm.cli.config import Settings
from ebm.cli.rowwise import Chunk, share, stream
from ebm.density import Density

log = logging.getLogger(__name__)

MOST_BLAMED, SMALLEST_SHARE_OF_BLAME = 3, 0.25


def _most_responsible(blame: np.ndarray, names: list[str]) -> np.ndarray:
    order = np.argsort(-blame, axis=1, kind="stable")[:, :MOST_BLAMED]
    top, labels = np.take_along_axis(blame, order, 1), np.array(names, dtype=object)[order]
    text = labels[:, 0]
    for k in range(1, order.shape[1]):
        matters = (top[:, k] > 0) & (top[:, k] >= SMALLEST_SHARE_OF_BLAME * top[:, 0])
        text = np.where(matters, text + "; " + labels[:, k], text)
    return text


def run(settings: Settings) -> None:
    rate = share(settings, "false_alarm_rate")

    def job(density: Density) -> Callable[[Chunk], None]:
        rule = density.outlier_rule
        if math.isinf(rule.threshold(rate)):
            count = len(rule.calibration)
            log.warning("No row can be flagged at %g with only %d calibration rows.", rate, count)
        if not density.log_z.converged:
            log.warning("log_density is left empty, since %s.", density.log_z.failure)

        def work(chunk: Chunk) -> None:
            scores = density.outlier_score(chunk.rows)
            p_values = rule.p_values(torch.from_numpy(scores)).numpy()
            flagged, blamed = p_values <= rate, np.full(len(scores), "", dtype=object)
            if flagged.any():
                blamed[flagged] = _most_responsible(
                    density.blame(chunk.rows[flagged]), density.columns
                )
            chunk.add(
                {
                    "log_density": density.log_prob(chunk.rows)
                    if density.log_z.converged
                    else np.nan,
                    "outlier_score": scores,
                    "p_value": p_values,
                    "is_outlier": flagged,
                    "responsible_columns": blamed,
                }
            )

        return work

    stream(settings, "scores", job)
