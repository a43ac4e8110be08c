"""Image files in and out. Pixels are uint8, shaped (channels, height, width)."""

import io
import math
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ebm.errors import EBMError
from ebm.files import replacing

# Named here so that a stray PDF or EPS, which Pillow would hand to another program, is passed over.
SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
SUFFIXES |= {".pgm", ".ppm", ".pbm"}
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
GRID_MARGIN = 2
SENSOR_BITS = (8, 10, 12, 14, 16)  # how many of a 16-bit file's bits a camera or scanner fills


class UnreadableImage(EBMError):
    """One file is corrupt; the others may well be fine."""


def printable(path: Path) -> str:
    """A name that is not UTF-8 cannot be written to a table or a page as it is."""
    return os.fsencode(path.as_posix()).decode(errors="backslashreplace")


def list_images(folder: str | Path) -> list[Path]:
    """Every image at or below `folder`, in order of name, without hidden files and folders."""
    folder = Path(folder).expanduser()
    if not folder.exists():
        raise EBMError(f"There is no folder or file {folder}.")
    files = _walk(folder, frozenset()) if folder.is_dir() else [folder]
    found = sorted(path for path in files if path.suffix.lower() in SUFFIXES)
    if not found:
        raise EBMError(f"{folder} holds no images ({', '.join(sorted(SUFFIXES))}).")
    return found


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Links are followed, except back into a folder on the way here."""
    if (real := folder.resolve()) in above or not os.access(folder, os.R_OK):
        return
    for path in folder.iterdir():
        if not path.name.startswith((".", "__MACOSX")):
            yield from _walk(path, above | {real}) if path.is_dir() else [path]


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as image:
            yield image
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        reason = "not a known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UnreadableImage(f"Cannot read the image {printable(path)}: {reason}.") from error


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def white_of(image: Image.Image, bits: int) -> int:
    """The value of white in a grey image of more than 8 bits, if 16-bit files use only `bits`."""
    if image.mode == "F":
        return 1
    return 2**bits - 1 if image.mode.startswith("I;16") else 2**16 - 1  # PNM states its own


def bits_used(files: list[Path]) -> int | None:
    """The depth that holds the brightest pixel of all the 16-bit files; None without any."""
    brightest = None
    for file in files:
        with suppress(UnreadableImage), _opened(file) as image:
            if image.mode.startswith("I;16"):
                brightest = max(brightest or 0, int(np.asarray(image).max()))
    return None if brightest is None else next(bits for bits in SENSOR_BITS if brightest < 2**bits)


def open_deep(path: Path) -> Image.Image | None:
    """Upright and as stored, if it is grey and of more than 8 bits."""
    with _opened(path) as stored:
        return ImageOps.exif_transpose(stored) if _is_deep(stored) else None


def check_rewritable(path: Path) -> None:
    """Refuse an image of which a copy would lose pages or bits."""
    with _opened(path) as stored:
        # Pillow opens 16-bit colour as 8-bit; only its decoder's arguments tell.
        decoding = " ".join(str(tile.args) for tile in getattr(stored, "tile", []))
        deep = r", (?!255\))\d{3,}\)" if stored.format == "PPM" else r";16[BLN]"
        loses_bits = re.search(deep, decoding) and not _is_deep(stored)
        # A camera's JPEG may hold a preview as a second frame.
        pages = 1 if stored.format == "MPO" else getattr(stored, "n_frames", 1)
    if pages > 1:
        raise UnreadableImage(f"{printable(path)} has {pages} pages; save each as its own file.")
    if loses_bits:
        raise UnreadableImage(
            f"{printable(path)} has colour or transparency of more than 8 bits, which cannot be "
            "kept; save it as 8-bit, or as 16-bit grey."
        )


def open_image(path: Path, at_least: int | None = None, bits: int = 16) -> Image.Image:
    """Upright, in RGBA. A large JPEG is decoded at a reduced size, of `at_least` pixels a side."""
    with _opened(path) as stored:
        if at_least:
            stored.draft(None, (2 * at_least, 2 * at_least))
        image = ImageOps.exif_transpose(stored)
        if _is_deep(image):  # Pillow would clip these to 255 rather than scale
            if image.mode == "I" and stored.format != "PPM":
                raise ValueError("32-bit integers do not say which value is white")
            values, top = np.asarray(image, np.float32), white_of(image, bits)
            if not ((values >= 0) & (values <= top)).all():
                raise ValueError(f"its pixels do not run from 0 to {top}")
            image = Image.fromarray((values * (255 / top)).round().astype(np.uint8))
        return image.convert("RGBA")


def to_pixels(image: Image.Image, shape: tuple[int, ...], crop: bool = True) -> np.ndarray:
    """On white, at the given shape: cut to the centre or, without `crop`, squeezed."""
    channels, height, width = shape
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    flat = flat.convert("L" if channels == 1 else "RGB")
    sized = ImageOps.fit(flat, (width, height)) if crop else flat.resize((width, height))
    return np.atleast_3d(np.asarray(sized)).transpose(2, 0, 1)


def to_image(x: np.ndarray) -> Image.Image:
    """From pixels of 0 to 1."""
    pixels = (x.transpose(1, 2, 0) * 255).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if len(x) == 1 else pixels)


def tiled(x: np.ndarray, across: int | None = None) -> np.ndarray:
    """Images (n, channels, height, width) as one, row by row, on a grey ground."""
    across = across or math.ceil(math.sqrt(len(x)))
    edges = ((0, -len(x) % across), (0, 0), *[(GRID_MARGIN // 2,) * 2] * 2)
    cells = np.pad(x, edges, constant_values=0.5)
    rows = cells.reshape(-1, across, *cells.shape[1:]).transpose(2, 0, 3, 1, 4)
    return rows.reshape(x.shape[1], -1, across * cells.shape[3])


def write_png(path: Path, image: Image.Image) -> None:
    write_image(path, image, "PNG")


def write_image(path: Path, image: Image.Image, kind: str) -> None:
    image.save(contents := io.BytesIO(), kind)
    with replacing(path) as draft:
        draft.write_bytes(contents.getbuffer())
