"""Build what a config names, and never import a name that only a checkpoint gave."""

import inspect
import os
import sys
from typing import Any

from hydra.utils import _locate

from ebm import catalog
from ebm.cli.config import Settings
from ebm.errors import EBMError


def find(section: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The callable that a section names, and its arguments. Null ones keep their defaults."""
    name = section["_target_"]
    if name is not None and not name.startswith("ebm.") and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # where users keep their own network
    try:
        target = name and _locate(name)
    except (ImportError, ValueError) as error:
        raise EBMError(
            f"Cannot import {name}: no such module, or no such name in it ({error.__cause__})"
        ) from error
    given = {
        key: value for key, value in section.items() if key != "_target_" and value is not None
    }
    nested = {key: build(v) for key, v in given.items() if isinstance(v, dict) and "_target_" in v}
    return target, given | nested


def build(section: dict[str, Any]) -> Any:
    """None for a section that is `auto`."""
    target, arguments = find(section)
    if target is None:
        return None
    try:
        bound = inspect.signature(target).bind(**arguments)
    except TypeError as error:
        raise EBMError(f"{section['_target_']}: {error}") from error
    for name, value in arguments.items():
        parameter = bound.signature.parameters.get(name)
        if parameter is not None and isinstance(value, str) and _is_number(parameter.annotation):
            raise EBMError(f"{name} must be a number, not {value!r}.")
    return target(**arguments)


def is_auto_with_settings(section: dict[str, Any]) -> bool:
    """Whether a section leaves its class to the data, and has arguments for that class."""
    return section["_target_"] is None and any(value is not None for value in section.values())


def _is_number(annotation: Any) -> bool:
    return annotation in (int, float, int | None, float | None)


def whole_number(settings: Settings, key: str) -> int:
    value = settings[key]
    if not isinstance(value, int) or not 0 <= value < 2**63:
        raise EBMError(f"{key} must be a whole number, not {value!r}.")
    return value


def share(settings: Settings, key: str) -> float:
    value = settings[key]
    if not isinstance(value, float) or not 0 < value < 1:
        raise EBMError(f"{key} must lie between 0 and 1, not {value!r}.")
    return value


def stored_section(stored: dict[str, Any], settings: Settings, name: str) -> dict[str, Any]:
    """A section of a checkpoint's config, under whatever the user has typed for it now."""
    section = dict(stored[name])
    typed = [key.split(".")[1] for key in settings.typed if key.startswith(f"{name}.")]
    _check_own({key: value for key, value in section.items() if key not in typed}, name)
    return section | {key: settings[name][key] for key in typed}


def _check_own(section: dict[str, Any], where: str) -> None:
    for key, value in section.items():
        if isinstance(value, dict):
            _check_own(value, f"{where}.{key}")
        elif key == "_target_" and value not in catalog.TRUSTED:
            raise EBMError(
                f"This run used your own code, {value}, and a checkpoint never imports code. "
                f"If you trust it, name it again: {where}._target_={value}"
            )
