"""ebm impute"""

import numpy as np

from ebm.cli.config import Settings
from ebm.cli.objects import share
from ebm.cli.opening import open_checkpoint
from ebm.cli.rowwise import Chunk, stream
from ebm.transforms.conversion import labels_of


def run(settings: Settings) -> None:
    coverage, opened = share(settings, "coverage"), open_checkpoint(settings)
    if opened.has_images:
        from ebm.cli import images

        return images.impute(settings, opened)

    def work(chunk: Chunk) -> None:
        values = chunk.schema.values(chunk.rows)
        imputed, empty = opened.model.impute_values(values, coverage), values.isnan()
        chunk.put(imputed.values, empty)
        ends = {}
        for j, column in enumerate(chunk.schema.columns):
            if not column.is_text:
                for side, end in (("lower", imputed.lower), ("upper", imputed.upper)):
                    cells = np.where(empty[:, j], labels_of(column, end[:, j]), np.nan)
                    if chunk.schema.temporal(j):
                        cells = chunk.dates_like(j, cells)
                    ends[f"{column.name}_{side}"] = cells
        chunk.add(ends)

    stream(settings, opened, "imputed", work)
