"""ebm denoise"""

from collections.abc import Callable

from ebm.cli.config import Settings
from ebm.cli.rowwise import Chunk, stream
from ebm.density import Density
from ebm.inference.denoise import denoise, noise_scales


def run(settings: Settings) -> None:
    sigma = settings.required("sigma", "SIZE (or sigma.COLUMN=SIZE)")

    def job(density: Density) -> Callable[[Chunk], None]:
        scales = noise_scales(density.schema, sigma)

        def work(chunk: Chunk) -> None:
            values = density.schema.values(chunk.rows)
            clean = denoise(density.latent, density.schema, values, scales)
            chunk.put(clean, (clean != values) & ~values.isnan())

        return work

    stream(settings, "denoised", job)
