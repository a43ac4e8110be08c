"""Write metrics.json and report.html for a trained density."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ebm.data.splits import Splits
from ebm.density import Density
from ebm.evaluation import figures, report, summary
from ebm.evaluation.comparison import compare
from ebm.evaluation.rivals import Rival, distinct
from ebm.files import write_text


def _for_json(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _for_json(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def validation_likelihoods(splits: Splits, rivals: dict[str, Rival]) -> dict[str, float]:
    return {
        name: rival.mean_log_prob(splits, splits.val) for name, rival in distinct(rivals).items()
    }


def write_results(
    folder: Path,
    density: Density,
    splits: Splits,
    rivals: dict[str, Rival],
    history: Sequence[Sequence[float]],
    seed: int,
) -> tuple[dict[str, Any], dict[str, Figure]]:
    comparison = compare(density, splits, rivals, seed)
    write_text(folder / "metrics.json", json.dumps(_for_json(comparison.metrics), indent=2) + "\n")
    drawn = report.pictures(splits, comparison)
    drawn["Training"] = figures.learning_curve(history, validation_likelihoods(splits, rivals))
    write_text(folder / "report.html", report.render(splits, comparison, drawn))
    return comparison.metrics, drawn


def closing_table(metrics: dict[str, Any]) -> str:
    table = summary.as_text(summary.likelihood_table(metrics))
    return "\n".join(["", table, summary.log_z_line(metrics), "", summary.verdict(metrics)[1]])
