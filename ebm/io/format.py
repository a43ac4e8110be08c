"""What a user may state about a table file, and how much of one is held at a time."""

from dataclasses import dataclass, field

from ebm.errors import EBMError

CHUNK_ROWS, CHUNK_CELLS = 50_000, 2**20
HEAD_LINES = 200  # that settle a file's layout


def chunk_rows(columns: int) -> int:
    return max(1, min(CHUNK_ROWS, CHUNK_CELLS // max(1, columns)))


@dataclass(frozen=True)
class Format:
    """How a file is written. Whatever is omitted is worked out from the file."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    sheet: str | None = None  # of a workbook, or the array of an NPZ file
    missing: list[str] = field(default_factory=list)  # more spellings of an empty cell
    day_first: bool | None = None  # in dates such as 01/02/2024

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise EBMError(f"data.decimal must be '.' or ',', not {self.decimal!r}.")
        if self.day_first not in (None, True, False):
            raise EBMError(f"data.day_first must be true or false, not {self.day_first!r}.")
        if self.header not in (None, True, False):
            raise EBMError(f"data.header must be true or false, not {self.header!r}.")
        if not isinstance(self.skip_rows or 0, int) or (self.skip_rows or 0) < 0:
            raise EBMError(f"data.skip_rows must be a whole number, not {self.skip_rows!r}.")
