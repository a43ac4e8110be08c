"""ebm denoise"""

from ebm.cli.config import Settings
from ebm.cli.opening import open_checkpoint
from ebm.cli.rowwise import Chunk, stream


def run(settings: Settings) -> None:
    sigma = settings.required("sigma", "SIZE (or sigma.COLUMN=SIZE)")
    opened = open_checkpoint(settings)
    if opened.has_images:
        from ebm.cli import images

        return images.denoise(settings, opened)

    def work(chunk: Chunk) -> None:
        chunk.put(*opened.model.denoise_values(chunk.schema.values(chunk.rows), sigma))

    stream(settings, opened, "denoised", work)
