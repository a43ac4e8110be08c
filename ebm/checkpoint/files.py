"""Reading and writing checkpoint files."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ebm.checkpoint import format1
from ebm.checkpoint.encoding import Model, decoded, plain
from ebm.errors import EBMError
from ebm.files import replacing
from ebm.inference.completion import Preprocessing
from ebm.transforms.transform import Transform

FORMAT, VERSION = "ebm", 2
BEST, LAST = "best.ckpt", "last.ckpt"


def save(path: str | Path, density: Model, **more: Any) -> None:
    """Write a model to `path`, replacing any file there only once all of it is on disk."""
    if not isinstance(density, Model):
        raise EBMError(
            "Call ebm.save(path, model). Only a model can be saved; an estimator's is `density_`."
        )
    head = {"format": FORMAT, "version": VERSION, "kind": density.kind}
    # In memory first: torch's writer hides a full disk behind an error of its own.
    torch.save(head | plain({"model": density, **more}), contents := io.BytesIO())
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
        raise EBMError(
            f"{path} is not an ebm checkpoint. From your own Trainer, "
            "write one by ebm.save(path, module.to_model(rows))."
        )
    if contents["version"] > VERSION:
        raise EBMError(
            f"{path} has format {contents['version']}, from a newer ebm. Upgrade to open it."
        )
    return format1.upgraded(contents) if contents["version"] == 1 else contents


def load(path: str | Path, net: nn.Module | None = None) -> Any:
    """Open a checkpoint, or a run folder's best one. Pass `net` if the network was your own."""
    return model_from(read(path), net)


def model_from(contents: dict[str, Any], net: nn.Module | None = None) -> Model:
    model: Model = decoded(contents["model"], net)
    return model


def row_shape(contents: dict[str, Any]) -> tuple[int, ...]:
    """Of the rows that a stored model's network takes."""
    stored = contents["model"]
    if contents["kind"] == "images":
        return tuple(stored["mean"].shape)
    if "targets" in stored:
        return (decoded(stored["targets"]).dim,)
    energy = stored["latent"]["network"]
    return tuple(energy.get("shape") or energy["wall"]["centre"].shape)


def context_size(contents: dict[str, Any]) -> int:
    """That a stored model's network was built for; 0 if it has no context."""
    stored = contents["model"]
    return (
        decoded(stored["features"]).size if "features" in stored else len(stored.get("classes", []))
    )


def preprocessing_from(contents: dict[str, Any]) -> Any:
    """What a stored model's `Problem` was fitted to, before any network."""
    stored = contents["model"]
    if contents["kind"] == "images":
        return stored["mean"], stored["scale"]
    if "targets" in stored:
        return decoded(stored["features"]), decoded(stored["targets"])
    mixture = decoded(stored["latent"]["mixture"])
    same = Transform.fit(torch.empty(0, mixture.dim).double(), "none")
    transform = decoded(stored["latent"].get("transform")) or same
    return Preprocessing(transform, mixture, decoded(stored.get("discrete")))
