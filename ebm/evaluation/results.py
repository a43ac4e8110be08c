"""What the evaluation of a trained model ends in: metrics.json and report.html."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from matplotlib.figure import Figure

from ebm.files import write_text


@dataclass(frozen=True)
class Results:
    metrics: dict[str, Any]
    drawn: dict[str, Figure]
    page: str
    closing: str  # for the terminal

    def write(self, folder: Path) -> None:
        write_text(folder / "metrics.json", json.dumps(_for_json(self.metrics), indent=2) + "\n")
        write_text(folder / "report.html", self.page)


class Evaluator(Protocol):
    """One kind of data's baselines, pictures and measures."""

    validation_scores: dict[str, float]  # of the baselines

    def progress_pictures(self, model: Any) -> dict[str, Figure]: ...

    def results(self, model: Any, history: Sequence[Sequence[float]]) -> Results: ...


def _for_json(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _for_json(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
