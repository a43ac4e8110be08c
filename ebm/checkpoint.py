"""The versioned checkpoint format: tensors and plain values only, so loading one runs no code."""

import dataclasses
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ebm.baselines.mixture import Mixture
from ebm.density import Density
from ebm.errors import EBMError
from ebm.files import replacing
from ebm.inference.latent import Latent
from ebm.inference.outliers import OutlierRule
from ebm.nets import BUILT_IN
from ebm.nets.level import Level, Wall
from ebm.normalizer import LogZ
from ebm.transforms.columns import Column
from ebm.transforms.relief import Relief
from ebm.transforms.schema import Schema
from ebm.transforms.transform import Transform
from ebm.transforms.warp import Warp

FORMAT, VERSION = "ebm", 1
BEST, LAST = "best.ckpt", "last.ckpt"


def plain(value: Any) -> Any:
    """Dataclasses as dictionaries, with tensors copied: a view would bring its whole storage."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, nn.Module):
        kind = type(value)
        name = next((name for name, built_in in BUILT_IN.items() if kind is built_in), None)
        return {
            "built_in": name,
            "class": f"{kind.__module__}.{kind.__qualname__}",
            "arguments": value.arguments if name else None,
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


def save(path: str | Path, density: Density, **more: Any) -> None:
    if not isinstance(density, Density):
        raise EBMError("Only a Density can be saved; an estimator keeps its own in `density_`.")
    contents = {"format": FORMAT, "version": VERSION, **plain({"density": density, **more})}
    with replacing(Path(path)) as draft, draft.open("wb") as file:
        torch.save(contents, file)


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
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except (
        pickle.UnpicklingError,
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


def load(path: str | Path, net: nn.Module | None = None) -> Density:
    """Open a checkpoint, or a run folder's best one. Pass `net` if the network was your own."""
    return density_from(read(path)["density"], net)


def geometry_from(stored: dict[str, Any]) -> tuple[Transform, Mixture]:
    """A stored density's transform and guide."""
    transform = stored["latent"]["transform"]
    stages = {
        "warp": transform["warp"] and Warp(**transform["warp"]),
        "relief": transform["relief"] and Relief(**transform["relief"]),
    }
    return Transform(**(transform | stages)), Mixture(**stored["latent"]["guide"])


def density_from(stored: dict[str, Any], net: nn.Module | None = None) -> Density:
    schema, latent, normalizer = stored["schema"], stored["latent"], stored["normalizer"]
    transform, guide = geometry_from(stored)
    parts = {"net": _network(latent["level"]["net"], net), "wall": Wall(**latent["level"]["wall"])}
    return Density(
        Schema([Column(**column) for column in schema["columns"]], schema["named"]),
        Latent(transform, Level(**(latent["level"] | parts)), guide, latent["top_sigma"]),
        stored["training_rows"],
        normalizer and LogZ(**normalizer),
        stored["outliers"] and OutlierRule(**stored["outliers"]),
    )


def _network(stored: dict[str, Any], net: nn.Module | None) -> nn.Module:
    if net is None:
        if stored["built_in"] not in BUILT_IN:
            raise EBMError(
                f"This checkpoint was trained with your own network, {stored['class']}, and a "
                "checkpoint never imports code. Name it again: ebm.load(path, net=YourNet(...)), "
                f"or model._target_={stored['class']} on the command line."
            )
        with torch.random.fork_rng(devices=[]):  # loading must not move the caller's random stream
            net = BUILT_IN[stored["built_in"]](**stored["arguments"])
    try:
        net.load_state_dict(stored["weights"])
    except RuntimeError as error:
        raise EBMError(
            f"The weights of {stored['class']} do not fit this network: {error}"
        ) from error
    return net.eval()
