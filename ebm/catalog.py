"""The package's own networks, losses and noises, by the names of their files in configs/."""

import functools
import importlib
import re
from pathlib import Path
from typing import Any

from ebm.errors import EBMError

# A wheel carries the folder inside the package; a checkout has it at the top.
_PACKAGE = Path(__file__).resolve().parent
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def targets(path: Path) -> list[str]:
    return re.findall(r"_target_: (ebm\.\S+)", path.read_text(encoding="utf-8"))


@functools.cache
def classes(group: str) -> dict[str, Any]:
    found = {}
    for path in sorted((CONFIGS / group).glob("*.yaml")):
        for module, _, name in (target.rpartition(".") for target in targets(path)[:1]):
            found[path.stem] = getattr(importlib.import_module(module), name)
    return found


def named(group: str, name: str) -> Any:
    if name not in classes(group):
        raise EBMError(f"Unknown {group} {name!r}; choose from auto, {', '.join(classes(group))}.")
    return classes(group)[name]


def name_of(group: str, instance: object) -> str | None:
    return next((name for name, kind in classes(group).items() if type(instance) is kind), None)
