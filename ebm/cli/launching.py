"""Do what a command line asks: print its settings, run once, or sweep."""

from dataclasses import replace

from hydra.types import RunMode

from ebm.cli import config, jobs
from ebm.cli.arguments import CommandLine


def launch(line: CommandLine) -> None:
    with config.composing(line) as composed:
        if line.cfg:
            return config.show(composed, line)
        if line.info:
            return composed.hydra.show_info(line.info, composed.name, line.overrides)
        if line.multirun or composed.config.hydra.mode == RunMode.MULTIRUN:
            from ebm.cli.sweeps import sweep  # a single run does without its imports

            return sweep(composed, replace(line, multirun=True))
        settings = composed.settings()
    # Not by Hydra's run_job, which would make a folder before the settings have been checked.
    jobs.run(line.command, settings)
