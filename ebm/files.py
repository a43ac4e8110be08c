"""Writing a file so that a failure never leaves half of it, or destroys the one before."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ebm.errors import EBMError


def check_replaceable(target: Path) -> None:
    """A rename asks only the folder's permission, so the file's own is checked here."""
    if not target.exists():
        return
    if not target.is_file():
        raise EBMError(f"{target} is a folder or a device, not a file; choose another name.")
    marked = not target.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)
    if marked or not os.access(target, os.W_OK):
        raise EBMError(f"{target} is read-only, so it is not replaced; choose another name.")


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path beside `target`, and move it into place once it is safely on disk."""
    check_replaceable(target)
    if target.is_symlink():  # the link stays a link
        target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{os.getpid()}.{target.name}")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():  # a private file stays private
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_text(target: Path, text: str) -> None:
    with replacing(target) as draft:
        draft.write_text(text, encoding="utf-8")
