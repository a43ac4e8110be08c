"""Tables too large for memory: described from a seeded subsample, and trained on in pools."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ebm.data.interpreting import conform
from ebm.data.spelling import Speller
from ebm.io import parquet
from ebm.io.format import Format
from ebm.io.reading import count_cells, read_chunks
from ebm.transforms.schema import Schema

MOST_CELLS_IN_MEMORY, FEWEST_STREAMED_ROWS = 20_000_000, 100_000
SUBSAMPLE_CELLS, MOST_SUBSAMPLE_ROWS = 10_000_000, 200_000
POOL_CELLS, MOST_POOL_ROWS = 10_000_000, 1_000_000


@dataclass(frozen=True)
class LargeTable:
    path: Path
    form: Format
    rows: int
    columns: int

    @classmethod
    def at(cls, path: str, form: Format) -> "LargeTable | None":
        """None if the file is best read whole."""
        rows, columns = count_cells(path) or (0, 0)
        large = rows * columns > MOST_CELLS_IN_MEMORY and rows > FEWEST_STREAMED_ROWS
        return cls(Path(path).expanduser(), form, rows, columns) if large else None

    def draw(self, count: int, seed: list[int], rank: int = 0, ranks: int = 1) -> pd.DataFrame:
        """One random row from each of `count` stretches of a rank's shard, in one pass.

        So a sorted file is covered as evenly as a shuffled one. Rows are indexed as in the file.
        """
        shard = len(range(rank, self.rows, ranks))
        edges = np.linspace(0, shard, min(count, shard) + 1).astype(np.int64)
        wanted = np.random.default_rng(seed).integers(edges[:-1], edges[1:]) * ranks + rank
        parts = []
        for chunk in read_chunks(self.path, self.form):
            start, end = np.searchsorted(wanted, [chunk.index.start, chunk.index.stop])
            parts.append(chunk.take(wanted[start:end] - chunk.index.start))
        return pd.concat(parts)

    def subsample(self, seed: int) -> pd.DataFrame:
        return self.draw(min(MOST_SUBSAMPLE_ROWS, SUBSAMPLE_CELLS // self.columns), [seed])


def row_hashes(values: Tensor) -> np.ndarray:
    return pd.util.hash_pandas_object(pd.DataFrame(values.numpy()), index=False).to_numpy()


@dataclass(frozen=True)
class Pools:
    """Training rows from all of the file, without the held-out rows and their kin."""

    table: LargeTable
    schema: Schema
    is_held_out: Callable[[pd.DataFrame], np.ndarray]
    held_hashes: np.ndarray  # of rows whose copies must stay out too

    @property
    def size(self) -> int:
        return min(MOST_POOL_ROWS, POOL_CELLS // self.table.columns)

    @cached_property
    def digest(self) -> bytes:
        digests = []
        for path in parquet.parts(self.table.path) or [self.table.path]:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").digest())
        return b"".join(digests)

    def values(self, number: int, seed: int, rank: int, ranks: int) -> Tensor:
        cells = self.table.draw(self.size, [seed, number + 1, rank], rank, ranks)
        cells = cells[~self.is_held_out(cells)]
        values = self.schema.values(conform(cells, self.schema, Speller(cells, self.table.form)))
        if len(self.held_hashes):
            values = values[~torch.from_numpy(np.isin(row_hashes(values), self.held_hashes))]
        return values[~values.isnan().all(1)]
