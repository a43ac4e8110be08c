"""ebm denoise"""

from collections.abc import Callable

from ebm.cli.config import Settings
from ebm.cli.rowwise import Chunk, stream
from ebm.density import Density


def run(settings: Settings) -> None:
    sigma = settings.required("sigma", "SIZE (or sigma.COLUMN=SIZE)")

    def job(density: Density) -> Callable[[Chunk], None]:
        denoiser = density.denoiser(sigma)

        def work(chunk: Chunk) -> None:
            values = density.schema.values(chunk.rows)
            clean = denoiser(values)
            chunk.put(clean, (clean != values) & ~values.isnan())

        return work

    stream(settings, "denoised", job)
