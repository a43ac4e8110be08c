"""ebm impute"""

import math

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
        for j, column in enumerate(schema.columns):
            if not column.is_text:
                for side, end in (("lower", imputed.lower), ("upper", imputed.upper)):
                    cells = end[:, j]
                    if column.levels:
                        cells = cells.new_tensor(column.levels)[cells.long()]
                    chunk.add(
                        {
                            f"{column.name}_{side}": cells.where(
                                values[:, j].isnan(), math.nan
                            ).numpy()
                        }
                    )

    stream(settings, "imputed", lambda density: lambda chunk: work(density, chunk))
