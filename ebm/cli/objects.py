"""Build what a config names, and never import a name that only a checkpoint gave."""

import copy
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
    if "_target_" not in section:
        raise EBMError(f"The config with {', '.join(section)} needs a _target_ to give them to.")
    name = section["_target_"]
    if name is not None and not name.startswith("ebm.") and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # where users keep their own network
    try:
        target = name and _locate(name)
    except (ImportError, ValueError) as error:
        raise EBMError(
            f"Cannot import {name}: no such module, or no such name in it ({error.__cause__})"
        ) from error
    given = {key: value for key, value in section.items() if key != "_target_"}
    return target, {key: instantiate(value) for key, value in given.items() if value is not None}


def instantiate(value: Any) -> Any:
    """`value`, with every mapping in it that has a `_target_` built, at any depth."""
    if isinstance(value, list):
        return [instantiate(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "_target_" in value:
        return build(value)
    return {key: instantiate(item) for key, item in value.items()}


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
    typed = [key for key in settings.typed if key.startswith(f"{name}.")]
    _check_own(stored[name], name, typed)
    section: dict[str, Any] = copy.deepcopy(stored[name])
    for key in typed:
        *parents, last = key.split(".")[1:]
        old, new = section, settings[name]
        for parent in parents:
            if not isinstance(old.get(parent), dict):
                old[parent] = {}
            old, new = old[parent], new[parent]
        old[last] = new[last]
    return section


def _check_own(value: Any, key: str, typed: list[str]) -> None:
    """Refuse a stored `_target_` that is not the package's, unless what is typed replaces it."""
    if key in typed:
        return
    if isinstance(value, dict):
        for inner, item in value.items():
            _check_own(item, f"{key}.{inner}", typed)
    elif isinstance(value, list) and not key.endswith("._target_"):
        for item in value:
            _check_own(item, f"{key}[]", [])
    elif key.endswith("._target_") and value is not None and str(value) not in catalog.TRUSTED:
        whole_list, in_list, _ = key.partition("[]")
        again = f"{whole_list}=[...]" if in_list else f"{key}={value}"
        raise EBMError(
            f"This run used your own code, {value}, and a checkpoint never imports code. "
            f"If you trust it, name it again: {again}"
        )
