"""A command's settings, composed by Hydra."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from hydra.version import setbase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ebm.catalog import CONFIGS
from ebm.cli import primary, unused
from ebm.cli.arguments import CommandLine, column_name, parse
from ebm.errors import EBMError

MEANT = {
    **{key: f"data.{key}" for key in ("path", "target", "exclude")},
    **{key: f"optim.{key}" for key in ("lr", "batch_size", "weight_decay")},
    **dict.fromkeys(("max_steps", "steps", "epochs", "max_epochs"), "trainer.max_steps"),
    "output": "out",
}


@dataclass(frozen=True)
class Settings:
    values: dict[str, Any]
    typed: list[str]  # the keys that the user set

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def required(self, key: str, example: str) -> Any:
        if self.values[key] is None:
            raise EBMError(f"Add {key}={example} to the command.")
        return self.values[key]


@dataclass(frozen=True)
class Composed:
    """What a command line comes to. In a sweep, the swept keys still have their defaults."""

    hydra: Hydra
    name: str  # of the primary config
    config: DictConfig  # with its `hydra` node
    typed: list[str]
    changed: list[str]  # the keys that differ from the command's own config, if Hydra's may

    def settings(self) -> Settings:
        """Those of a single run."""
        values = resolved(self.config) | {"out": self.folder("hydra.run.dir")}
        unused.check_task(values, self.typed, self.config.hydra.job.name)
        return Settings(values, self.typed)

    def folder(self, key: str) -> str | None:
        """`out`, or Hydra's `key`, which means the same."""
        out: str | None = self.config.out
        if key not in self.changed:
            return out
        if out or self.config.get("resume"):
            raise EBMError(f"Give only one of {key}, out and resume.")
        return str(OmegaConf.select(self.config, key))


@contextmanager
def composing(line: CommandLine) -> Iterator[Composed]:
    """Hydra is set up until the block ends, and its errors become one line each."""
    try:
        hydra, name = _start(line), primary.name(line)
        # Whether swept values are allowed is known only now: a config may set hydra.mode.
        config = hydra.compose_config(name, line.overrides, RunMode.MULTIRUN)
        if not line.multirun and config.hydra.mode != RunMode.MULTIRUN:
            _refuse_sweeps(line)
        changed = []
        # Hydra checks plain overrides itself, and a second composition would slow every start.
        if line.config_dir or line.config_name or unused.may_be_among(line):
            usual = hydra.compose_config(line.command, [], RunMode.RUN)
            unused.check(config, usual, line)
            changed = unused.changed(config, usual)
        keys = [*line.keys, *map(column_name, changed)] if line.config_name else line.keys
        typed = [key for key in keys if not key.startswith(("hydra.", "hydra/"))]
        HydraConfig.instance().set_config(config)  # for ${hydra:...}
        yield Composed(hydra, name, config, typed, changed)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise EBMError(_explain(error, line.command)) from error
    finally:
        HydraConfig.instance().cfg = None
        GlobalHydra.instance().clear()


def _refuse_sweeps(line: CommandLine) -> None:
    parsed = OverridesParser.create().parse_overrides(line.overrides)
    for (key, value), override in zip(line.pairs, parsed, strict=True):
        if override.is_sweep_override():
            raise EBMError(f"{key}={value} is a sweep; add -m, or write a list as [a,b].")


def _start(line: CommandLine) -> Hydra:
    setbase("1.3")
    search_path = create_config_search_path(str(CONFIGS))
    for option, folder in (("--config-dir", line.config_dir), ("--config-path", line.config_path)):
        if folder is not None:
            path = Path(folder).expanduser().resolve()
            if not path.is_dir():
                raise EBMError(f"{option} needs a folder, and there is none at {folder}.")
            search_path.prepend(option, f"file://{path}", SearchPathQuery(provider="schema"))
            primary.check_unshadowed(path)
    return Hydra.create_main_hydra2(line.command, search_path)


def resolved(config: DictConfig) -> dict[str, Any]:
    """Plain values, without Hydra's own."""
    values: dict[str, Any] = _plain(config, resolve=True)
    return values


def _plain(config: DictConfig, resolve: bool) -> Any:
    keys = [str(key) for key in config if key != "hydra"]
    task = OmegaConf.masked_copy(config, keys)
    return _with_column_names(OmegaConf.to_container(task, resolve=resolve))


def _with_column_names(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {column_name(str(key)): _with_column_names(item) for key, item in value.items()}


def single(command: str, arguments: list[str]) -> Settings:
    """The settings of a command line that is no sweep."""
    with composing(parse(command, arguments)) as composed:
        return composed.settings()


def show(composed: Composed, line: CommandLine) -> None:
    """What --cfg prints."""
    shown = {} if line.cfg == "hydra" else _plain(composed.config, line.resolve)
    if line.cfg != "job":
        if line.resolve:
            raise EBMError("--resolve needs --cfg job, since Hydra's own values come with a job.")
        node = composed.hydra.get_sanitized_hydra_cfg(composed.config).hydra
        shown["hydra"] = OmegaConf.to_container(node, enum_to_str=True)
    if line.package not in (None, "_global_"):
        for key in str(line.package).split("."):
            if not isinstance(shown, dict) or key not in shown:
                raise EBMError(f"There is no setting {line.package!r} here.")
            shown = shown[key]
        if isinstance(shown, dict):
            print(f"# @package {line.package}")
    text = yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)
    print(text.removesuffix("...\n"), end="")


def _explain(error: Exception, command: str) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        options = ", ".join(error.options)
        is_data = str(error.missing_cfg_file).startswith("data/")
        hint = " For a file, write data=table data.path=FILE." if is_data else ""
        return f"There is no config {error.missing_cfg_file!r}; choose from {options}.{hint}"
    if isinstance(error, yaml.YAMLError):
        return f"Cannot read the settings: {' '.join(str(error).split())}"
    first, _, _ = (str(error) or str(error.__cause__)).strip().partition("\n")
    if unknown := re.match(r"Could not override '([^']*)'", first):
        if command != "train" and unknown[1] in ("data.path", "path", "file"):
            hint = "A model goes in checkpoint=, and the rows to work on in input=."
        elif re.fullmatch(r"data\.(\w*path|exclude|group|target)", unknown[1]):
            hint = "Did you forget data=table or data=images?"
        elif unknown[1] in MEANT:
            hint = f"Did you mean {MEANT[unknown[1]]}?"
        else:
            hint = "--help lists the settings."
        return f"There is no setting {unknown[1]!r} here. {hint}"
    return f"Cannot read the settings: {first}"
