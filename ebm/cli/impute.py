"""ebm impute"""

import pandas as pd

from ebm.cli.config import Settings
from ebm.cli.rowwise import Chunk, share, stream
from ebm.density import Density
from ebm.inference.impute import impute


def run(settings: Settings) -> None:
    coverage = share(settings, "coverage")

    def work(density: Density, chunk: Chunk) -> None:
        schema = density.schema
        values = schema.values(chunk.rows)
        imputed = impute(density.latent, schema, values, coverage)
        chunk.put(imputed.values, values.isnan())
        ends = {"lower": schema.series(imputed.lower), "upper": schema.series(imputed.upper)}
        chunk.add(
            {
                f"{column.name}_{side}": pd.Series(
                    end[column.name], chunk.cells.index, float
                ).where(empty)
                for column, empty in zip(schema.columns, values.isnan().T.numpy(), strict=True)
                for side, end in ends.items()
                if not column.is_text
            }
        )

    stream(settings, "imputed", lambda density: lambda chunk: work(density, chunk))
