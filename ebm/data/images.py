"""Sets of images, split: the public ones, and a user's folder."""

import contextlib
import gzip
import hashlib
import http.client
import io
import statistics
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ebm.data.splits import calibration_rows, deal, held_out_rows
from ebm.errors import EBMError
from ebm.files import replacing
from ebm.io.pictures import UnreadableImage, bits_used, list_images, open_image, to_pixels
from ebm.tensors import generator_for

PUBLIC = ("MNIST", "FashionMNIST", "CIFAR10")
FEWEST_IMAGES, HELD_OUT_SHARE, MOST_HELD_OUT = 10, 0.1, 5000
SMALLEST_SIDE, LARGEST_DEFAULT_SIDE, LARGEST_SIDE = 4, 64, 256
SURVEYED_FILES, CHUNK_FILES = 500, 256


@dataclass(frozen=True)
class ImageSplits:
    pixels: np.ndarray  # uint8 (n, channels, height, width); a folder's are mapped from disk
    train: Tensor  # indices, in random order, as are the next two
    val: Tensor
    test: Tensor
    labels: Tensor | None  # they train the network that judges samples, and a conditional energy
    notes: list[str] = field(default_factory=list)
    bits: int | None = None  # that a folder's 16-bit files use
    classes: list[str] = field(default_factory=list)  # the labels' names, if the run is conditional
    kind = "images"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pixels.shape[1:]

    def take(self, indices: Tensor) -> Tensor:
        """Pixels from 0 to 1."""
        return torch.from_numpy(self.pixels[indices.numpy()]) / 255

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.pixels.data)
        digest.update(self.train.numpy().tobytes())
        if self.classes and self.labels is not None:
            digest.update(self.labels.numpy().tobytes())
        return digest.hexdigest()

    def summary(self) -> str:
        channels, height, width = self.shape
        counts = f"{len(self.train)} training, {len(self.val)} validation, {len(self.test)} test"
        look = f"height {height} and width {width}, {'grey' if channels == 1 else 'colour'}"
        if self.classes:
            look += f", given one of {len(self.classes)} labels"
        return "\n".join([f"{counts} images of {look}", *self.notes])


def _split(
    pixels: np.ndarray, labels: Any, seed: int, given_test: int = 0, notes: list[str] | None = None
) -> ImageSplits:
    """The last `given_test` images are the test set. Copies of an image stay in one split."""
    n, generator = len(pixels) - given_test, generator_for(seed, "data")
    if n < FEWEST_IMAGES:
        raise EBMError(f"Found {n} image(s) to learn from; at least {FEWEST_IMAGES} are needed.")
    first: dict[bytes, int] = {}
    groups = [first.setdefault(hashlib.sha1(pixels[i].data).digest(), i) for i in range(n)]
    sizes = (
        held_out_rows(n, HELD_OUT_SHARE),
        0 if given_test else calibration_rows(n, HELD_OUT_SHARE),
    )
    train, val, test = deal(torch.tensor(groups), [min(s, MOST_HELD_OUT) for s in sizes], generator)
    test = n + torch.randperm(given_test, generator=generator) if given_test else test
    labels = None if labels is None else torch.as_tensor(labels)
    return ImageSplits(pixels, train, val, test, labels, notes or [])


def _conditioned(splits: ImageSplits, names: Iterable[Any], conditional: bool) -> ImageSplits:
    if not isinstance(conditional, bool):
        raise EBMError(f"data.conditional must be true or false, not {conditional!r}.")
    if not conditional:
        return splits
    classes = [str(name) for name in names]
    if splits.labels is None or len(classes) < 2:
        raise EBMError("data.conditional=true needs two or more subfolders, one for each label.")
    counts = splits.labels[splits.train].bincount(minlength=len(classes))
    if not counts.all():
        raise EBMError(f"No training image has the label {classes[int(counts.argmin())]!r}.")
    return replace(splits, classes=classes)


def public(name: str, root: str = "data", seed: int = 0, conditional: bool = False) -> ImageSplits:
    """One of torchvision's sets, with its own test images. It is downloaded if absent."""
    from torchvision import datasets

    if name not in PUBLIC:
        raise EBMError(f"Unknown image set {name!r}; choose from {', '.join(PUBLIC)}.")
    try:
        # torchvision would download again over archives whose checksums are not its own.
        for archive in Path(root, name, "raw").expanduser().glob("*-ubyte.gz"):
            if not archive.with_suffix("").exists():
                with replacing(archive.with_suffix("")) as draft:
                    draft.write_bytes(gzip.decompress(archive.read_bytes()))
        with contextlib.redirect_stdout(io.StringIO()):
            parts = [getattr(datasets, name)(root, train, download=True) for train in (True, False)]
    except (RuntimeError, OSError, EOFError, ValueError, http.client.HTTPException) as error:
        inside = "cifar-10-batches-py" if name == "CIFAR10" else f"{name}/raw"
        raise EBMError(
            f"{name} is not under data.root={root}, or is damaged, and downloading it failed "
            f"({' '.join(str(error).split())[:200]}). Put its files in {Path(root, inside)}."
        ) from error
    pixels = np.concatenate([np.asarray(part.data) for part in parts])
    pixels = pixels[:, None] if pixels.ndim == 3 else pixels.transpose(0, 3, 1, 2)
    labels = np.concatenate([np.asarray(part.targets) for part in parts])
    splits = _split(np.ascontiguousarray(pixels), labels, seed, len(parts[1]))
    return _conditioned(splits, np.unique(labels), conditional)


def digits(seed: int = 0, conditional: bool = False) -> ImageSplits:
    """scikit-learn's 1,797 digits of 8 × 8 pixels."""
    from sklearn.datasets import load_digits

    found = load_digits()
    pixels = (found.images[:, None] * (255 / 16)).round().astype(np.uint8, order="C")
    return _conditioned(_split(pixels, found.target, seed), found.target_names, conditional)


def folder(
    path: str | None = None,
    test_path: str | None = None,
    size: Any = None,
    colour: bool | None = None,
    seed: int = 0,
    bits: int | None = None,
    conditional: bool = False,
) -> ImageSplits:
    """Each file is decoded once, into a temporary file that is mapped, not held in memory."""
    if path is None:
        raise EBMError("data=images needs a folder: add data.path=FOLDER.")
    tests = list_images(test_path) if test_path else []
    apart = {file.resolve() for file in tests}
    files = [file for file in list_images(path) if not apart or file.resolve() not in apart]
    if bits is not None and (not isinstance(bits, int) or not 8 <= bits <= 16):
        raise EBMError(f"data.bits must be a whole number from 8 to 16, not {bits!r}.")
    bits = bits or bits_used(files + tests)
    shape, kept = _shape(files, size, colour), []

    def decoded(file: Path) -> np.ndarray | UnreadableImage:
        try:
            return to_pixels(open_image(file, max(shape), bits or 16), shape)
        except UnreadableImage as error:
            return error

    notes, everything = [], files + tests
    if bits and bits < 16:
        notes.append(f"16-bit files are read as {bits}-bit (data.bits): white is {2**bits - 1}.")
    with (
        tempfile.TemporaryFile() as cache,
        warnings.catch_warnings(),  # the threads' own would leave each other's filters behind
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
    ):
        for start in range(0, len(everything), CHUNK_FILES):
            chunk = everything[start : start + CHUNK_FILES]
            for number, pixels in enumerate(pool.map(decoded, chunk), start):
                if isinstance(pixels, UnreadableImage):
                    notes.append(f"{pixels} It is left out.")
                else:
                    cache.write(pixels.tobytes())
                    kept.append(number)
        cache.flush()
        tested = sum(number >= len(files) for number in kept)
        if len(kept) - tested < FEWEST_IMAGES:
            count = f"{path} holds {len(kept) - tested} readable image(s) to learn from"
            raise EBMError(" ".join([f"{count}; at least {FEWEST_IMAGES} are needed.", *notes[:3]]))
        stored = np.memmap(cache, np.uint8, "r", shape=(len(kept), *shape))
    names, labels = np.unique([everything[i].parent.name for i in kept], return_inverse=True)
    classes = labels if conditional or 1 < len(names) <= len(kept) / 20 else None
    splits = replace(_split(stored, classes, seed, tested, notes), bits=bits)
    return _conditioned(splits, names, conditional)


def _shape(files: list[Path], size: Any, colour: bool | None) -> tuple[int, int, int]:
    """The usual size of an even sample of the files, and colour if any of them has some."""
    sides = list(size) if isinstance(size, list | tuple) else [size] * 2
    if size is not None and not (
        len(sides) == 2
        and all(isinstance(side, int) and SMALLEST_SIDE <= side <= LARGEST_SIDE for side in sides)
    ):
        raise EBMError(
            f"data.size must be a side or [height,width], of {SMALLEST_SIDE} to {LARGEST_SIDE} "
            f"pixels, not {size!r}."
        )
    if not isinstance(colour, bool | None):
        raise EBMError(f"data.colour must be true or false, not {colour!r}.")
    sizes, tinted = [], False
    for file in files[:: len(files) // SURVEYED_FILES + 1]:
        with contextlib.suppress(UnreadableImage):
            image = open_image(file, LARGEST_DEFAULT_SIDE)
            sizes.append(image.size[::-1])
            tinted |= bool(np.ptp(to_pixels(image, (3, 16, 16)), axis=0).max() > 4)
    if size is None:
        usual, count = Counter(sizes or [(SMALLEST_SIDE,) * 2]).most_common(1)[0]
        if 2 * count <= len(sizes):
            usual = tuple(statistics.median(each) for each in zip(*sizes, strict=True))
        shrink = min(1, LARGEST_DEFAULT_SIDE / max(usual))
        grain = 1 if shrink == 1 else 4
        sides = [max(SMALLEST_SIDE, round(side * shrink / grain) * grain) for side in usual]
    return 3 if (tinted if colour is None else colour) else 1, sides[0], sides[1]
