"""ebm sample"""

import logging

from ebm.cli import objects
from ebm.cli.config import Settings
from ebm.cli.opening import open_checkpoint, output_path
from ebm.data.writing import write_table

log = logging.getLogger(__name__)


def run(settings: Settings) -> None:
    path, stored, density = open_checkpoint(settings)
    out = output_path(settings, stored, path.with_name("samples.csv"))
    n, sampler = objects.whole_number(settings, "n"), objects.build(settings["sampler"])
    seed = None if settings["seed"] is None else objects.whole_number(settings, "seed")
    # A generator, so that a wrong file name is refused before any sampling.
    frames = (
        density.schema.frame(density.sample_values(size, seed, settings["given"], sampler))
        for size in [n]
    )
    write_table(out, frames)
    log.info("Wrote %d samples to %s", n, out)
