"""The versioned checkpoint format: tensors and plain values only, so loading one runs no code."""

import dataclasses
import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ebm.baselines.bernoulli import Bits
from ebm.baselines.mixture import Mixture
from ebm.binary import BinaryDensity
from ebm.density import Density
from ebm.errors import EBMError
from ebm.files import replacing
from ebm.images import ImageModel
from ebm.inference.conformal import Conformal
from ebm.inference.latent import Latent
from ebm.inference.outliers import OutlierRule
from ebm.inference.strangers import StrangerRule
from ebm.nets import built_in
from ebm.nets.level import Level, Wall
from ebm.normalizer import LogZ
from ebm.tensors import seeded
from ebm.transforms.columns import Column
from ebm.transforms.relief import Relief
from ebm.transforms.schema import Schema
from ebm.transforms.support import Support
from ebm.transforms.transform import Transform
from ebm.transforms.warp import Warp

FORMAT, VERSION = "ebm", 1
BEST, LAST = "best.ckpt", "last.ckpt"
Model = Density | BinaryDensity | ImageModel
KINDS = {Density: "real", BinaryDensity: "binary", ImageModel: "images"}


def plain(value: Any) -> Any:
    """Dataclasses as dictionaries, with tensors copied: a view would bring its whole storage."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, nn.Module):
        kind = type(value)
        name = next((name for name, known in built_in().items() if kind is known), None)
        return {
            "built_in": name,
            "class": f"{kind.__module__}.{kind.__qualname__}",
            "arguments": plain(value.arguments) if name else None,
            "weights": plain(dict(value.state_dict())),
        }
    if dataclasses.is_dataclass(value):
        return {
            field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)
        }
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value


def save(path: str | Path, density: Model, **more: Any) -> None:
    if type(density) not in KINDS:
        raise EBMError("Only a model can be saved; an estimator keeps its own in `density_`.")
    head = {"format": FORMAT, "version": VERSION, "kind": KINDS[type(density)]}
    # In memory first: torch's writer hides a full disk behind an error of its own.
    torch.save(head | plain({"density": density, **more}), contents := io.BytesIO())
    with replacing(Path(path)) as draft:
        draft.write_bytes(contents.getbuffer())


def locate(path: str | Path, name: str = BEST) -> Path:
    """The file itself, or the checkpoint `name` of a run folder."""
    path = Path(path).expanduser()
    path = path / name if path.is_dir() else path
    if not path.is_file():
        raise EBMError(f"There is no checkpoint {path}.")
    return path


def read(path: str | Path) -> dict[str, Any]:
    path = locate(path)
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch skips the checksums, and would load flipped bits
                raise ValueError
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except (
        pickle.UnpicklingError,
        zipfile.BadZipFile,
        RuntimeError,
        EOFError,
        OSError,
        LookupError,
        ValueError,
    ) as error:
        raise EBMError(f"{path} is damaged, or is not an ebm checkpoint.") from error
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise EBMError(f"{path} is not an ebm checkpoint.")
    if contents["version"] > VERSION:
        raise EBMError(
            f"{path} has format {contents['version']}, from a newer ebm. Upgrade to open it."
        )
    return contents


def load(path: str | Path, net: nn.Module | None = None) -> Any:
    """Open a checkpoint, or a run folder's best one. Pass `net` if the network was your own."""
    return model_from(read(path), net)


def row_shape(contents: dict[str, Any]) -> tuple[int, ...]:
    """Of the rows that a stored model's network takes."""
    stored = contents["density"]
    if contents["kind"] == "images":
        return tuple(stored["mean"].shape)
    return tuple(stored.get("latent", stored)["level"]["wall"]["centre"].shape)


def model_from(contents: dict[str, Any], net: nn.Module | None = None) -> Model:
    stored = contents["density"]

    def maybe(kind: type, name: str) -> Any:
        return stored[name] and kind(**stored[name])

    if contents["kind"] == "images":
        parts = {"net": _network(stored["net"], net), "ends": tuple(stored["ends"])}
        return ImageModel(**stored | parts | {"outliers": maybe(StrangerRule, "outliers")})
    columns = [Column(**column) for column in stored["schema"]["columns"]]
    schema = Schema(**stored["schema"] | {"columns": columns})
    ending = stored["training_rows"], maybe(LogZ, "normalizer")
    if contents["kind"] == "binary":
        level, guide = _level(stored["level"], net), Bits(**stored["guide"])
        return BinaryDensity(schema, level, guide, *ending, maybe(Conformal, "outliers"))
    latent = stored["latent"]
    transform, guide = geometry_from(contents)
    level = dataclasses.replace(_level(latent["level"], net), chart=transform.chart)
    latent = Latent(transform, level, guide, latent["top_sigma"])
    return Density(schema, latent, *ending, maybe(OutlierRule, "outliers"))


def geometry_from(contents: dict[str, Any]) -> Any:
    """What a stored model's `Problem` was fitted to, before any network."""
    stored = contents["density"]
    if contents["kind"] != "real":
        binary = contents["kind"] == "binary"
        return Bits(**stored["guide"]) if binary else (stored["mean"], stored["scale"])
    transform = stored["latent"]["transform"]
    kinds = {"warp": Warp, "relief": Relief, "support": Support}
    stages = {name: transform[name] and kind(**transform[name]) for name, kind in kinds.items()}
    return Transform(**(transform | stages)), Mixture(**stored["latent"]["guide"])


def _level(stored: dict[str, Any], net: nn.Module | None) -> Level:
    wall = Wall(**stored["wall"])
    return Level(_network(stored["net"], net), stored["sigma"], stored["rescale"], wall)


def _network(stored: dict[str, Any], net: nn.Module | None) -> nn.Module:
    if net is None:
        if stored["built_in"] not in built_in():
            raise EBMError(
                f"This checkpoint was trained with your own network, {stored['class']}, and a "
                "checkpoint never imports code. Name it again: ebm.load(path, net=YourNet(...)), "
                f"or model._target_={stored['class']} on the command line."
            )
        with seeded(0):  # loading must not move the caller's random stream
            net = built_in()[stored["built_in"]](**stored["arguments"])
    try:
        net.load_state_dict(stored["weights"])
    except RuntimeError as error:
        raise EBMError(
            f"The weights of {stored['class']} do not fit this network: {error}"
        ) from error
    return net.eval()
