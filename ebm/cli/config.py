"""Compose a command's settings with Hydra, keeping paths and column names exactly as typed."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ebm.catalog import CONFIGS
from ebm.errors import EBMError

# Hydra's grammar would reject or reinterpret these: "a,b.csv", "Jitter(%)", "2026_01_01".
TEXT = re.compile(
    r"out|resume|checkpoint|input|mask|data\.(\w*path|root|group|separator|decimal|sheet)"
)
LISTS = re.compile(r"data\.(exclude|missing)")
BY_COLUMN = re.compile(r"(given|sigma|data\.types)\.(.+)")
LIST_ITEM = re.compile(
    r"""\s*("[^"]*"|'[^']*'|(?:[^,(\[]|\([^)]*\)|\[[^\]]*\]|[(\[])+)\s*(?:,|$)"""
)
# These take the arguments of a class that the configs cannot list.
OPEN = ("model.", "loss.", "noise.", "sampler.", "trainer.")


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


def help_text(command: str) -> str:
    """The command's config, comments and all, with each group's choices and its default."""
    head, _, body = _text(command).rpartition("\n\n")
    parts = [body]
    for name, package, default in re.findall(r"- (?!_self_)(\w+)(?:@(\w+))?(?:: (\w+))?", head):
        if default:
            choices = "|".join(sorted(path.stem for path in (CONFIGS / name).glob("*.yaml")))
            parts.append(f"{name}={choices} (default {default})")
            name, package = f"{name}/{default}", name
        if default != "null":
            parts[-1] += "\n" + _settings_text(name, package)
        if default == "auto":
            for path in sorted((CONFIGS / package).glob("*.yaml")):
                if path.stem != "auto" and (
                    text := _settings_text(f"{package}/{path.stem}", package)
                ):
                    parts.append(f"With {package}={path.stem}:\n{text}")
    if command == "train":
        table = _text("data/table").split("table\n")[-1] + _text("_format")
        parts += [
            f"With data={n}:\n{_settings_text(f'data/{n}', 'data')}" for n in ("images", "mnist")
        ]
        parts.append(f"With data=table:\ndata:\n{textwrap.indent(table, '  ')}")
    return "\n".join(parts)


def _settings_text(name: str, package: str) -> str:
    text = re.sub(r"(?m)^_target_: (ebm.*\n|null )", "", _text(name))
    return f"{package}:\n{textwrap.indent(text, '  ')}" if package and text else text


def _text(name: str) -> str:
    return (CONFIGS / f"{name}.yaml").read_text(encoding="utf-8")


def jobs(command: str, arguments: list[str]) -> Iterator[Settings]:
    """One job, or with -m one for each combination of the comma-separated values."""
    overrides = [each for each in arguments if each not in ("-m", "--multirun")]
    if stray := [each for each in overrides if "=" not in each]:
        raise EBMError(f"Expected key=value, not {stray[0]!r}. Quote a value that holds spaces.")
    pairs = [(key.lstrip("+"), value) for key, value in (each.split("=", 1) for each in overrides)]
    keys, literal, for_hydra = [key for key, _ in pairs], {}, []
    for (key, value), override in zip(pairs, overrides, strict=True):
        if any(pattern.fullmatch(key) for pattern in (TEXT, LISTS, BY_COLUMN)):
            literal[key] = value
        else:
            for_hydra.append(f"++{key}={value}" if key.startswith(OPEN) else override)
    if "resume" in literal and any(key.startswith("data.") for key in literal):
        # Only to give the keys a place: they say where the files are now.
        for_hydra.append("data=mnist" if "data.root" in literal else "data=table")
    try:
        sweep = [for_hydra]
        if len(overrides) < len(arguments):
            parsed = OverridesParser.create().parse_overrides(for_hydra)
            sweep = BasicSweeper.split_arguments(parsed, None)[0]
        with initialize_config_dir(str(CONFIGS), version_base="1.3"):
            composed: list[Any] = [
                OmegaConf.to_container(compose(command, job), resolve=True) for job in sweep
            ]
    except (HydraException, OmegaConfBaseException) as error:
        raise EBMError(_explain(error)) from error
    for number, values in enumerate(composed):
        for key, value in literal.items():
            _set(values, key, value)
        if len(composed) > 1 and values["out"]:
            out = Path(values["out"])
            values["out"] = str(
                out / str(number) if command == "train" else out.with_stem(f"{out.stem}-{number}")
            )
        yield Settings(values, keys)


def _explain(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        options = ", ".join(error.options)
        return f"There is no config {error.missing_cfg_file!r}; choose from {options}."
    first = str(error).strip().splitlines()[0]
    if unknown := re.match(r"Could not override '([^']*)'", first):
        return f"There is no setting {unknown[1]!r} here; --help lists the settings."
    return f"Cannot read the settings: {first}"


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _set(values: dict[str, Any], key: str, text: str) -> None:
    by_column = BY_COLUMN.fullmatch(key)
    *sections, last = (by_column[1] if by_column else key).split(".")
    for section in sections:
        values = values.get(section, {})
    if last not in values:
        hint = " Did you forget data=table or data=images?" if "_target_" in values else ""
        raise EBMError(f"There is no setting {key!r} here.{hint}")
    if by_column:
        if not isinstance(values[last] or {}, dict):
            raise EBMError(f"Give either {last}= or {last}.COLUMN=, not both.")
        values[last] = (values[last] or {}) | {_unquoted(by_column[2]): _unquoted(text)}
    elif LISTS.fullmatch(key):
        text = text[1:-1] if text.startswith("[") and text.endswith("]") else text
        values[last] = [_unquoted(item.strip()) for item in LIST_ITEM.findall(text)]
    else:
        values[last] = None if text in ("", "null") else _unquoted(text)
