"""ebm sample"""

import logging

from ebm.cli import objects
from ebm.cli.config import Settings
from ebm.cli.opening import open_checkpoint, output_path
from ebm.errors import EBMError
from ebm.io.writing import write_table

log = logging.getLogger(__name__)


def run(settings: Settings) -> None:
    path, stored, model = opened = open_checkpoint(settings, with_targets=True)
    out = output_path(
        settings, stored, path.with_name(f"samples.{'png' if opened.has_images else 'csv'}")
    )
    n, sampler = objects.whole_number(settings, "n"), None
    if settings["sampler"] != {"_target_": None}:
        sampler = objects.build(_sampler(settings, stored["kind"]))
    is_table = not (opened.has_images or opened.has_targets)
    if not isinstance(settings["gaps"], bool) or (settings["gaps"] and not is_table):
        raise EBMError(
            "gaps must be true or false, and only a model of a whole table can have them."
        )
    seed = None if settings["seed"] is None else objects.whole_number(settings, "seed")
    if settings["guidance"] is not None and not opened.has_images:
        raise EBMError("guidance applies only to images, with given.label=.")
    if opened.has_images:
        from ebm.cli.images import write_samples

        given, guidance = settings["given"], settings["guidance"]
        write_samples(out, model, n, seed=seed, sampler=sampler, given=given, guidance=guidance)
    elif opened.has_targets:
        from ebm.cli.predict import samples

        write_table(out, (samples(model, settings["given"], size, seed) for size in [n]))
    else:
        # A generator, so that a wrong file name is refused before any sampling.
        frames = (
            model.schema.frame(
                model.sample_values(size, seed, settings["given"], sampler, settings["gaps"])
            )
            for size in [n]
        )
        write_table(out, frames)
    log.info("Wrote %d samples to %s", n, out)


def _sampler(settings: Settings, kind: str) -> dict:
    default = {"real": "Ladder", "binary": "Gibbs", "images": "Flow"}.get(kind)
    section: dict = settings["sampler"]
    if default is None:
        raise EBMError("A model of targets has one sampler; leave out sampler=.")
    return section | {"_target_": section["_target_"] or f"ebm.samplers.{default}"}
