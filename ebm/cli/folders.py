"""A run's folder: one run to a folder, and one process writing to it."""

import itertools
import re
import time
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock, Timeout

from ebm.errors import EBMError

CONFIG, LOCK = "config.yaml", ".lock"
DRAFT = re.compile(r"\.\d+\.(\w+\.ckpt|config\.yaml|metrics\.json|report\.html)")


def _is_taken(folder: Path) -> bool:
    """What a run that was killed before it wrote anything leaves behind does not count."""
    if not folder.is_dir():
        return folder.exists()
    return any(path.name != LOCK and not DRAFT.fullmatch(path.name) for path in folder.iterdir())


def check_free(out: str | None) -> None:
    if out and _is_taken(Path(out).expanduser()):
        raise EBMError(
            f"{out} already exists. Choose another out=, or continue it with resume={out}."
        )


def hold(folder: Path, held: ExitStack) -> Path:
    """The system frees the lock when its process ends, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held.enter_context(FileLock(folder / LOCK, timeout=0))
    except Timeout as error:
        raise EBMError(f"Another run is using {folder}.") from error
    for path in folder.iterdir():
        if DRAFT.fullmatch(path.name):
            path.unlink()
    return folder


def claim(out: str | None, held: ExitStack) -> Path:
    if out:
        folder = hold(Path(out).expanduser(), held)
        check_free(out)
        return folder
    return hold(new_folder(), held)


def new_folder() -> Path:
    """Under runs/, named for the time, and never one that another process has made."""
    stamp = time.strftime("runs/%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count(1):
        folder = Path(stamp if attempt == 1 else f"{stamp}_{attempt}")
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return folder
