"""ebm evaluate"""

import logging
from pathlib import Path

from ebm.checkpoint import BEST, preprocessing_from
from ebm.cli import objects
from ebm.cli.config import Settings
from ebm.cli.opening import open_checkpoint, original_splits
from ebm.errors import EBMError
from ebm.evaluation.tables import evaluator_for

log = logging.getLogger(__name__)


def run(settings: Settings) -> None:
    path, stored, model = open_checkpoint(settings, with_targets=True)
    if "config" not in stored:
        raise EBMError(f"{path} was saved from Python, so it does not say where its data are.")
    config = stored["config"]
    splits = original_splits(stored, objects.stored_section(config, settings, "data"))
    # A run's own report describes its best checkpoint; any other gets a folder of its own.
    default = path.parent if path.name == BEST else path.with_name(f"{path.stem}-evaluation")
    folder = Path(settings["out"] or default).expanduser()
    evaluator = evaluator_for(splits, preprocessing_from(stored), config["seed"])
    results = evaluator.results(model, stored["history"])
    results.write(folder)
    log.info("%s\nReport: %s", results.closing, folder / "report.html")
