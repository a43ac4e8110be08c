"""Run a command many times, through Hydra's sweeper and launcher."""

import logging
import re
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from ebm.cli import config, console, folders, unused
from ebm.cli.arguments import CommandLine, column_name, quoted
from ebm.cli.jobs import run
from ebm.errors import EBMError

log = logging.getLogger(__name__)

# A job does its own logging and writes its own config.yaml, into a folder that must be empty.
QUIET = ["hydra/hydra_logging=none", "hydra/job_logging=none", "hydra.output_subdir=null"]
LONGEST_LABEL = 80


@dataclass(frozen=True)
class Job:
    """The task function. A launcher may pickle it, and call it in another process."""

    command: str
    typed: list[str]
    known: set[str]  # the settings at the top, before a swept file has added any
    fixed: set[str]  # the keys whose overrides are the same for every job
    makes_run: bool
    is_repeatable: bool  # whether a process that is given the same command reaches the same jobs

    def __call__(self, task: DictConfig) -> float | None:
        hydra = cast(DictConfig, HydraConfig.get())
        overrides = OverridesParser.create().parse_overrides(list(hydra.overrides.task))
        varied = [each for each in overrides if each.key_or_group not in self.fixed]
        keys = [column_name(each.key_or_group) for each in varied]
        values, typed = config.resolved(task), [*self.typed, *keys]
        # Or Lightning would add Hydra overrides of its own to the processes that it starts.
        HydraConfig.instance().cfg = None
        unused.check_known(task, self.known)
        unused.check_task(values, typed, self.command)
        if self.command == "train" and not self.is_repeatable and _is_distributed(values):
            raise EBMError("A sweep with trainer=ddp needs out=, and takes no plugin.")
        if self.makes_run:
            values["out"] = str(_run_folder(hydra, varied))
        elif self.command != "train" and varied:
            values["out"] = _numbered(values, hydra.job.num, keys)
        try:
            score = run(self.command, config.Settings(values, typed))
        except EBMError as error:
            if isinstance(error.__cause__, KeyboardInterrupt):
                # Hydra goes on to the next job after any Exception.
                raise SystemExit(f"error: {error}") from error
            log.error("Job %d failed: %s", hydra.job.num, error)
            raise
        # A higher score is better, and sweepers minimise unless they are told otherwise.
        maximises = "maximize" in str(hydra.sweeper.get("direction"))
        return score if score is None or maximises else -score


def sweep(composed: config.Composed, line: CommandLine) -> None:
    hydra = composed.config.hydra
    makes_run = line.command == "train" and "resume" not in line.keys
    if line.command != "train" and hydra.runtime.choices["hydra/sweeper"] != "basic":
        raise EBMError(f"hydra/sweeper needs a score to optimise, and {line.command} has none.")
    params = [f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()]
    parser = OverridesParser.create(composed.hydra.config_loader)
    parsed = parser.parse_overrides([*params, *line.overrides])
    last = {each.key_or_group: each for each in parsed}
    fixed = {key for key, each in last.items() if not each.is_sweep_override()}
    plugins = {hydra.runtime.choices[f"hydra/{kind}"] for kind in ("launcher", "sweeper")}
    is_repeatable = plugins == {"basic"} and bool(composed.config.out or not makes_run)
    with ExitStack() as stack:
        if makes_run:
            folder = _sweep_folder(composed)
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        overrides = [*line.overrides, *QUIET, f"hydra.sweep.dir={quoted(str(folder))}"]
        if "hydra.sweep.subdir" not in composed.changed:
            overrides.append("hydra.sweep.subdir=''")  # the job names its folder
        for logger in ("hydra", "hydra_plugins"):
            stack.enter_context(console.showing(logger))
        known = set(map(str, composed.config))
        job = Job(line.command, composed.typed, known, fixed, makes_run, is_repeatable)
        composed.hydra.multirun(composed.name, job, overrides, with_log_configuration=False)


def _sweep_folder(composed: config.Composed) -> Path:
    out = composed.folder("hydra.sweep.dir")
    if out is None:
        return folders.new_folder()
    folders.check_free(str(Path(out) / "0"))
    return Path(out).expanduser()


def _is_distributed(values: dict[str, Any]) -> bool:
    trainer = values["trainer"]
    return trainer.get("strategy") == "ddp" or trainer["devices"] != 1


def _run_folder(hydra: DictConfig, varied: list[Override]) -> Path:
    """SWEEP/0_loss-exact, with SWEEP/0 as a link to it, for scripts that count."""
    if hydra.sweep.subdir:
        return Path(hydra.runtime.output_dir)
    numbered = Path(hydra.sweep.dir) / str(hydra.job.num)
    if not varied:
        return numbered
    folders.check_free(str(numbered))
    folder = numbered.with_name("_".join([numbered.name, *map(_label, varied)])[:LONGEST_LABEL])
    with suppress(OSError):  # Windows, and some file systems, allow no links
        numbered.unlink(missing_ok=True)  # left by a job that failed before it wrote anything
        numbered.symlink_to(folder.name, target_is_directory=True)
    return folder


def _label(override: Override) -> str:
    key, value = column_name(override.key_or_group), override.value()
    if isinstance(value, str):
        text = "-".join(Path(value).parts[-2:])  # the start of a long path tells little
    elif isinstance(value, float):
        text = f"{value:.4g}"
    else:
        text = override.get_value_element_as_str()
    return re.sub(r"[^\w.]+", "-", f"{key}-{text}").strip("-.")


def _numbered(values: dict[str, Any], number: int, varied: list[str]) -> str | None:
    """The `out` of one job of a command that writes a file."""
    if values["out"]:
        out = Path(values["out"])
        return str(out.with_stem(f"{out.stem}-{number}"))
    if varied != ["input" if "input" in values else "checkpoint"]:
        raise EBMError("Add out=FILE, or these jobs would all write the same file.")
    return None
