"""Where a command's messages go."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def use_utf8() -> None:
    """Windows gives a redirected stream cp1252, which cannot spell σ or most column names."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


@contextmanager
def showing(name: str) -> Iterator[None]:
    """Print what the logger `name` says."""
    logger, handler = logging.getLogger(name), logging.StreamHandler(sys.stdout)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
