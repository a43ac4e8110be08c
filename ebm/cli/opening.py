"""Open what a command was pointed at: a checkpoint, and the data that it was trained on."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from ebm import checkpoint
from ebm.cli import objects
from ebm.cli.config import Settings
from ebm.errors import EBMError
from ebm.models.conditional import ConditionalCategory, ConditionalDensity
from ebm.models.images import ImageModel
from ebm.nets import make_network


class Opened(NamedTuple):
    path: Path
    stored: dict[str, Any]
    model: Any

    @property
    def has_images(self) -> bool:
        return isinstance(self.model, ImageModel)

    @property
    def has_targets(self) -> bool:
        return isinstance(self.model, ConditionalDensity | ConditionalCategory)


def open_checkpoint(settings: Settings, with_targets: bool = False) -> Opened:
    """`with_targets` says that the command also suits a model of targets given other columns."""
    path = checkpoint.locate(settings.required("checkpoint", "RUN_FOLDER"))
    stored, net = checkpoint.read(path), None
    if "model._target_" in settings.typed:
        section = objects.stored_section(stored.get("config", {"model": {}}), settings, "model")
        factory, arguments = objects.find(section)
        shape, context = checkpoint.row_shape(stored), checkpoint.context_size(stored)
        net = make_network(factory, shape, arguments, context)
    model = checkpoint.model_from(stored, net)
    if isinstance(model, ImageModel) and torch.cuda.is_available():
        model.to("cuda")
    opened = Opened(path, stored, model)
    if opened.has_targets and not with_targets:
        raise EBMError(
            "This model predicts a target, so use ebm predict; or train one without data.target."
        )
    return opened


def is_location(key: str) -> bool:
    return key.endswith(("path", "root"))


def original_splits(stored: dict[str, Any], data: dict[str, Any]) -> Any:
    if stored.get("split_rules") == 1 and data["_target_"] == "ebm.data.tables.table":
        data = data | {"format_1": checkpoint.decoded(stored["model"]["schema"])}
    splits = objects.build(data)
    if splits.fingerprint() != stored["fingerprint"]:
        raise EBMError("The data have changed since this run was trained, so its splits are gone.")
    return splits


def output_path(settings: Settings, stored: dict[str, Any], default: Path) -> Path:
    """Where to write; never over the input or the training data, nor pictures among them."""
    from ebm.io import parquet  # brings pandas, which is slow to import

    out = Path(settings["out"] or default).expanduser()
    data = stored.get("config", {}).get("data", {})
    given = [settings.values.get(key) for key in ("input", "mask")]
    for source in filter(None, given + [v for key, v in data.items() if key.endswith("path")]):
        source = Path(source).expanduser().resolve()
        # Only what would be read back as part of the folder is kept out of it.
        read_back = parquet.SUFFIXES if parquet.parts(source) else ("", ".png")
        among = out.resolve().is_relative_to(source) and out.suffix.lower() in read_back
        same = out.exists() and source.exists() and out.samefile(source)
        if among or same or out.resolve() == source:
            raise EBMError(
                f"out={out} would overwrite the input or the training data, or be mixed in with "
                "them; choose another."
            )
    return out
