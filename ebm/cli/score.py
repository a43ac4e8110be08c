"""ebm score"""

import logging
import math

import numpy as np
import torch

from ebm.cli.config import Settings
from ebm.cli.objects import share
from ebm.cli.opening import open_checkpoint
from ebm.cli.rowwise import Chunk, stream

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
    rate, opened = share(settings, "false_alarm_rate"), open_checkpoint(settings)
    model, rule = opened.model, opened.model.outlier_rule
    if math.isinf(rule.threshold(rate)):
        count = len(rule.calibration)
        log.warning("Nothing can be flagged at %g with only %d held-out cases.", rate, count)
    if opened.has_images:
        from ebm.cli import images

        return images.score(settings, opened, rate)
    if not model.log_z.converged:
        log.warning("log_density is left empty, since %s.", model.log_z.failure)
    wanted = model.log_z.converged and settings["log_density"]

    flags: list[int] = []

    def work(chunk: Chunk) -> None:
        scores = model.outlier_score(chunk.rows)
        p_values = rule.p_values(torch.from_numpy(scores)).numpy()
        flagged, blamed = p_values <= rate, np.full(len(scores), "", dtype=object)
        flags.append(int(flagged.sum()))
        if flagged.any():
            blamed[flagged] = _most_responsible(model.blame(chunk.rows[flagged]), model.columns)
        chunk.add(
            {
                "log_density": model.log_prob(chunk.rows) if wanted else np.nan,
                "outlier_score": scores,
                "p_value": p_values,
                "is_outlier": flagged,
                "responsible_columns": blamed,
            }
        )

    stream(settings, opened, "scores", work)
    count = len(rule.calibration)
    log.info("Flagged %d at a false-alarm rate of %g, set on %d rows.", sum(flags), rate, count)
