"""Run one command on one set of settings."""

import importlib

from ebm.cli import console
from ebm.cli.config import Settings


def run(command: str, settings: Settings) -> float | None:
    """The validation score, if the command has one."""
    console.use_utf8()  # a launcher's worker process has streams of its own
    with console.showing("ebm"):
        score: float | None = importlib.import_module(f"ebm.cli.{command}").run(settings)
    return score
