"""ebm evaluate"""

import logging
from pathlib import Path

from ebm.checkpoint import BEST
from ebm.cli import objects
from ebm.cli.config import Settings
from ebm.cli.opening import open_checkpoint, original_splits
from ebm.errors import EBMError
from ebm.evaluation.results import closing_table, write_results
from ebm.evaluation.rivals import fit_rivals

log = logging.getLogger(__name__)


def run(settings: Settings) -> None:
    path, stored, density = open_checkpoint(settings)
    if "config" not in stored:
        raise EBMError(f"{path} was saved from Python, so it does not say where its data are.")
    config = stored["config"]
    splits = original_splits(stored, objects.stored_section(config, settings, "data"))
    # A run's own report describes its best checkpoint; any other gets a folder of its own.
    default = path.parent if path.name == BEST else path.with_name(f"{path.stem}-evaluation")
    folder = Path(settings["out"] or default).expanduser()
    rivals = fit_rivals(splits, density.latent.transform, config["seed"])
    metrics, _ = write_results(folder, density, splits, rivals, stored["history"], config["seed"])
    log.info("%s\nReport: %s", closing_table(metrics), folder / "report.html")
