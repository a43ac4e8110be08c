"""sample, score, denoise and impute, for a model of images. Folders are read a chunk at a time."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ebm.cli.config import Settings
from ebm.cli.opening import Opened, output_path
from ebm.errors import EBMError
from ebm.io import pictures
from ebm.models.images import ImageModel

log = logging.getLogger(__name__)

CHUNK_FILES, CHUNK_PIXELS, MOST_GRID_PIXELS = 256, 2**25, 2**26
Read = dict[Path, Image.Image]


def _check_new_folder(out: Path) -> None:
    if out.suffix.lower() in (*pictures.SUFFIXES, ".csv", ".tsv", ".parquet", ".xlsx", ".npy"):
        raise EBMError(f"Images go to a folder, or samples also to one .png; not to {out.name!r}.")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise EBMError(f"{out} already holds files; choose another out=.")


def write_samples(out: Path, model: ImageModel, n: int, **options: Any) -> None:
    """`options` are those of `ImageModel.sample`."""
    if out.suffix.lower() == ".png":
        if n * model.mean[0].numel() > MOST_GRID_PIXELS:
            raise EBMError(f"{n} images are too many for one grid; give out= a folder.")
        grid = pictures.tiled(model.sample(n, **options))
        return pictures.write_png(out, pictures.to_image(grid))
    _check_new_folder(out)
    for number, x in enumerate(model.sample(n, **options)):
        pictures.write_png(out / f"{number:0{len(str(n))}}.png", pictures.to_image(x))


def _bits(opened: Opened) -> int:
    """That 16-bit files use, as in training."""
    return opened.stored.get("config", {}).get("data", {}).get("bits") or 16


def _chunks(
    files: list[Path], open_one: Callable[[Path], Image.Image]
) -> Iterator[tuple[Read, dict[Path, str]]]:
    """The images that could be read, and why each of the others could not."""
    read: Read = {}
    faults: dict[Path, str] = {}
    for file in files:
        try:
            read[file] = open_one(file)
        except pictures.UnreadableImage as error:
            log.warning("%s", error)
            faults[file] = str(error)
        pixels = sum(image.width * image.height for image in read.values())
        if len(read) == CHUNK_FILES or pixels > CHUNK_PIXELS or file is files[-1]:
            yield read, faults
            read, faults = {}, {}


def _listed(settings: Settings) -> tuple[Path, list[Path], Callable[[Path], Path]]:
    source = Path(settings.required("input", "FOLDER")).expanduser().absolute()
    root = source if source.is_dir() else source.parent
    return source.resolve(), pictures.list_images(source), lambda file: file.relative_to(root)


def score(settings: Settings, opened: Opened, rate: float) -> None:
    import pandas as pd

    from ebm.io.writing import write_table

    (source, files, name), model = _listed(settings), opened.model
    out = output_path(settings, opened.stored, source.with_name(f"{source.stem}-scores.csv"))
    rule = model.outlier_rule
    open_one = partial(pictures.open_image, at_least=max(model.shape), bits=_bits(opened))

    def frames() -> Iterator[pd.DataFrame]:
        for read, faults in _chunks(files, open_one):
            columns = dict.fromkeys(("log_density", "outlier_score", "p_value"), np.empty(0))
            if read:
                x = np.stack([pictures.to_pixels(image, model.shape) for image in read.values()])
                scores = model.outlier_score(x)
                p_values = rule.p_values(torch.from_numpy(scores)).numpy()
                densities = model.log_prob(x) if settings["log_density"] else scores * math.nan
                columns = dict(zip(columns, (densities, scores, p_values), strict=True))
            frame = pd.DataFrame(columns, list(read)).reindex(sorted([*read, *faults]))
            frame.insert(0, "file", [pictures.printable(name(file)) for file in frame.index])
            frame["is_outlier"] = frame["p_value"].astype("Float64") <= rate
            frame["error"] = [faults.get(file, "") for file in frame.index]
            yield frame

    write_table(out, frames())
    log.info("Wrote %d rows to %s", len(files), out)


def _restore(
    settings: Settings,
    opened: Opened,
    suffix: str,
    work: Callable[[Read, Callable[[Path], Path]], list[Image.Image]],
    open_one: Callable[[Path], Image.Image],
) -> None:
    source, files, name = _listed(settings)
    out = output_path(settings, opened.stored, source.with_name(f"{source.stem}-{suffix}"))
    _check_new_folder(out)
    stems, unread = Counter(str(name(file).with_suffix("")).lower() for file in files), []
    for read, faults in _chunks(files, open_one):
        unread += list(faults.values())
        for file, image in zip(read, work(read, name) if read else [], strict=True):
            stem = name(file).with_suffix("")  # a.jpg beside a.png keeps its whole name
            stem = name(file) if stems[str(stem).lower()] > 1 else stem
            ending, kind = ("tif", "TIFF") if image.mode == "F" else ("png", "PNG")
            pictures.write_image(out / f"{stem}.{ending}", image, kind)
    log.info("Wrote %d images to %s", len(files) - len(unread), out)
    if unread:
        raise EBMError(f"{len(unread)} image(s) could not be read whole: {' '.join(unread[:5])}")


def _squeezed(read: Read, model: ImageModel) -> np.ndarray:
    return np.stack([pictures.to_pixels(image, model.shape, crop=False) for image in read.values()])


def denoise(settings: Settings, opened: Opened) -> None:
    sigma, model = settings.required("sigma", "SIZE"), opened.model
    model.noise_levels(sigma, 1)

    def work(read: Read, _: object) -> list[Image.Image]:
        # Shrinking an image to the model's size averages its noise down.
        sides = np.array([image.size[::-1] for image in read.values()])
        kept = np.sqrt(np.minimum(1, model.shape[1:] / sides).prod(1))
        clean = model.denoise(_squeezed(read, model), sigma * kept)
        return [pictures.to_image(x) for x in clean]

    _restore(settings, opened, "denoised", work, partial(pictures.open_image, bits=_bits(opened)))


def impute(settings: Settings, opened: Opened) -> None:
    model, given = opened.model, settings["mask"] and Path(settings["mask"]).expanduser()
    bits = _bits(opened)
    masks = {file.with_suffix(""): file for file in pictures.list_images(given)} if given else {}

    def holes(name: Path, image: Image.Image) -> Image.Image:
        """White where pixels are missing, at the image's own size."""
        if not given:
            return image.getchannel("A").point(lambda alpha: 255 * (alpha < 128))
        file = given if given.is_file() else masks.get(given / name.with_suffix(""))
        if file is None:
            raise EBMError(f"{given} has no mask for {name}.")
        mask = pictures.open_image(file).resize(image.size, Image.Resampling.NEAREST)
        white = np.asarray(grey := mask.convert("L")).max()  # so that a mask of 0 and 1 works too
        return grey.point(lambda value: 255 * int(value > white / 2))

    def work(read: Read, name: Callable[[Path], Path]) -> list[Image.Image]:
        gaps = [holes(name(file), image) for file, image in read.items()]
        if not any(gap.getbbox() for gap in gaps):
            log.warning("Nothing to fill: no pixel is white in mask= or, without one, transparent.")
        # A small pixel that a hole touches has been mixed with it, so it counts as missing.
        small = np.stack([np.asarray(gap.convert("F").resize(model.shape[:0:-1])) for gap in gaps])
        x = np.where(np.abs(small[:, None]) > 1, np.nan, _squeezed(read, model) / 255)
        parts = zip(read.items(), gaps, model.impute(x), strict=True)
        return [_patched(file, image, gap, filled, bits) for (file, image), gap, filled in parts]

    def open_one(file: Path) -> Image.Image:
        pictures.check_rewritable(file)
        return pictures.open_image(file, bits=bits)

    _restore(settings, opened, "imputed", work, open_one)


def _patched(
    file: Path, image: Image.Image, gap: Image.Image, filled: np.ndarray, bits: int
) -> Image.Image:
    """The file's own pixels, at their own depth, with those of `filled` in the gap."""
    if (deep := pictures.open_deep(file)) is not None:
        grey = Image.fromarray(filled.mean(0).astype(np.float32))
        patch = np.asarray(grey.resize(deep.size)).clip(0, 1)
        if deep.mode != "F":
            patch = (patch * pictures.white_of(deep, bits)).round().astype(np.uint16)
        pixels = np.where(np.asarray(gap), patch, np.asarray(deep))
        return Image.fromarray(pixels.astype(patch.dtype))
    whole = Image.composite(
        pictures.to_image(filled).resize(image.size).convert("RGBA"), image, gap
    )
    pixels = np.asarray(whole)
    mode = "RGB" if np.ptp(pixels[..., :3], axis=2).any() or len(filled) == 3 else "L"
    return whole if pixels[..., 3].min() < 255 else whole.convert(mode)
