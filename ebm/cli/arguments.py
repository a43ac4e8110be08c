"""Read a command line, and spell paths and column names so that Hydra keeps them as typed."""

import argparse
import os
import re
from dataclasses import dataclass
from typing import NoReturn

from hydra.core.override_parser.types import Quote, QuotedString

from ebm.errors import EBMError

# Hydra's grammar would reject or reinterpret these: "a,b.csv", "Jitter(%)", "2026_01_01".
TEXT = re.compile(r"resume|checkpoint|input|mask|data\.(\w*path|root|group|sheet|target)")
UNSWEPT_TEXT = re.compile(r"out|data\.(separator|decimal)")
LISTS = re.compile(r"data\.(exclude|missing)")
BY_COLUMN = re.compile(r"(given|sigma|data\.types)\.(.+)")
LIST_ITEM = re.compile(
    r"""\s*("[^"]*"|'[^']*'|(?:[^,(\[]|\([^)]*\)|\[[^\]]*\]|[(\[])+)\s*(?:,|$)"""
)
# These take the arguments of a class that the configs cannot list.
OPEN = ("model.", "loss.", "noise.", "sampler.", "trainer.", "data._target_")
# Hydra's keys cannot be quoted, so a column name that is no identifier travels as hexadecimal.
HEX = "_hex_"


@dataclass(frozen=True)
class CommandLine:
    command: str
    pairs: list[tuple[str, str]]  # key=value, as typed
    multirun: bool
    cfg: str | None
    resolve: bool
    package: str | None
    info: str | None
    config_dir: str | None
    config_path: str | None
    config_name: str | None

    @property
    def keys(self) -> list[str]:
        return [key.lstrip("+") for key, _ in self.pairs]

    @property
    def overrides(self) -> list[str]:
        """The pairs in Hydra's grammar."""
        # Hydra cannot know the keys of data that a checkpoint, or each job of a sweep, chooses.
        swept = {key for key, value in self.pairs if "," in value}
        unknown_data = "resume" in self.keys or swept & {"data", "experiment"}
        open_keys = (*OPEN, "data.") if unknown_data else OPEN
        overrides = []
        for typed, value in self.pairs:
            key = typed.lstrip("+")
            if column := BY_COLUMN.fullmatch(key):
                typed = f"++{column[1]}.{_column_key(_unquoted(column[2]))}"
            elif key.startswith(open_keys):
                typed = f"++{key}"
            overrides.append(f"{typed}={_spelt(key, value, self.multirun)}")
        return overrides


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise EBMError(f"{message}; --help lists the options.")


def parse(command: str, arguments: list[str]) -> CommandLine:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--package", "-p")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    parser.add_argument("--info", "-i", nargs="?", const="all", choices=topics)
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-path", "-cp")
    parser.add_argument("--config-name", "-cn")
    options, rest = parser.parse_known_args(arguments)
    if (options.resolve or options.package) and not options.cfg:
        raise EBMError("--resolve and --package need --cfg job.")
    if options.multirun + bool(options.cfg) + bool(options.info) > 1:
        raise EBMError("Give only one of --multirun, --cfg and --info.")
    line = CommandLine(command, [_pair(argument) for argument in rest], **vars(options))
    for key in line.keys:
        if (column := BY_COLUMN.fullmatch(key)) and column[1] in line.keys:
            raise EBMError(f"Give either {column[1]}= or {column[1]}.COLUMN=, not both.")
    return line


def _pair(argument: str) -> tuple[str, str]:
    key, equals, value = argument.partition("=")
    if key.startswith("-"):
        raise EBMError(f"There is no option {key}; --help lists the options.")
    if key.startswith("~"):
        raise EBMError(f"{key} cannot be deleted; {key[1:]}=null gives it its default.")
    if not equals:
        raise EBMError(
            f"Expected key=value, not {argument!r}. Quote a value that holds spaces. "
            "A table goes in data=table data.path=FILE, and a trained run in checkpoint=RUN."
        )
    return key, value


def _spelt(key: str, value: str, multirun: bool) -> str:
    if LISTS.fullmatch(key) or (key == "data.target" and _is_bracketed(value)):
        lists = re.split(r"(?<=\]),(?=\[)", value) if multirun else [value]
        return ",".join(map(_list, lists))
    if UNSWEPT_TEXT.fullmatch(key):
        return _text(value)
    is_sweep = multirun and "," in value and not os.path.exists(os.path.expanduser(value))
    choices = _items(value) if is_sweep else [value]
    if TEXT.fullmatch(key):
        return ",".join(map(_text, choices))
    if BY_COLUMN.fullmatch(key):  # here "null" may be a category
        return ",".join(quoted(_unquoted(choice)) for choice in choices)
    return value


def _is_bracketed(text: str) -> bool:
    return text.startswith("[") and text.endswith("]")


def _items(text: str) -> list[str]:
    return [item.strip() for item in LIST_ITEM.findall(text)]


def _list(text: str) -> str:
    items = _items(text[1:-1] if _is_bracketed(text) else text)
    return f"[{','.join(quoted(_unquoted(item)) for item in items)}]"


def _text(text: str) -> str:
    return "null" if text in ("", "null") else quoted(_unquoted(text))


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def quoted(text: str) -> str:
    """`text` as a value that neither Hydra's grammar nor OmegaConf's interpolation changes."""
    escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return QuotedString(escaped, Quote.single).with_quotes()


def _column_key(name: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)
    return name if is_plain else HEX + os.fsencode(name).hex()


def column_name(key: str) -> str:
    """The name that `key` stood for in an override."""
    return re.sub(rf"{HEX}([0-9a-f]*)$", lambda found: os.fsdecode(bytes.fromhex(found[1])), key)
