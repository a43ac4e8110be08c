"""Open what a command was pointed at: a checkpoint, and the data that it was trained on."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ebm import checkpoint
from ebm.cli import objects
from ebm.cli.config import Settings
from ebm.density import Density
from ebm.errors import EBMError
from ebm.nets import make_network

if TYPE_CHECKING:
    from ebm.data.splits import Splits


def open_checkpoint(settings: Settings) -> tuple[Path, dict[str, Any], Density]:
    path = checkpoint.locate(settings.required("checkpoint", "RUN_FOLDER"))
    stored, net = checkpoint.read(path), None
    if "model._target_" in settings.typed:
        section = objects.stored_section(stored.get("config", {"model": {}}), settings, "model")
        factory, arguments = objects.find(section)
        net = make_network(
            factory, len(stored["density"]["latent"]["transform"]["mean"]), arguments
        )
    return path, stored, checkpoint.density_from(stored["density"], net)


def original_splits(stored: dict[str, Any], data: dict[str, Any]) -> "Splits":
    splits: Splits = objects.build(data)
    if splits.fingerprint() != stored["fingerprint"]:
        raise EBMError("The data have changed since this run was trained, so its splits are gone.")
    return splits


def output_path(settings: Settings, stored: dict[str, Any], default: Path) -> Path:
    """Where to write; never over the input or the training data."""
    out = Path(settings["out"] or default).expanduser()
    data = stored.get("config", {}).get("data", {})
    sources = [
        settings.values.get("input"),
        *(v for key, v in data.items() if key.endswith("path")),
    ]
    if any(source and out.resolve() == Path(source).expanduser().resolve() for source in sources):
        raise EBMError(f"out={out} would overwrite the input or the training data; choose another.")
    return out
