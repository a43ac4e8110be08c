"""The primary config: the command's own, a user's, or the config.yaml that a run saved."""

from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from ebm.catalog import CONFIGS
from ebm.cli.arguments import CommandLine
from ebm.errors import EBMError

LAYERED = "_layered"
GROUPS = ("data", "model", "loss", "noise", "sampler")
LAYOUT = ("strategy", "devices", "num_nodes")  # what trainer=NAME chooses


def name(line: CommandLine) -> str:
    """A file with no defaults list is laid over the command's config, so groups can be chosen."""
    if line.config_name is None:
        if line.config_path is not None:
            raise EBMError("--config-path needs --config-name; for a run, --config-name config.")
        return line.command
    file = line.config_name.removesuffix(".yaml") + ".yaml"
    folders = [Path(each).expanduser() for each in (line.config_path, line.config_dir) if each]
    path = next((folder / file for folder in folders if (folder / file).is_file()), None)
    if path is None:
        raise EBMError(f"There is no {file} in --config-path or --config-dir.")
    values: Any = OmegaConf.to_container(OmegaConf.load(path))
    if not isinstance(values, dict):
        raise EBMError(f"{path} must hold key: value lines.")
    if "defaults" in values:
        return line.config_name
    if "experiment" in line.keys:
        raise EBMError(f"{path} would overrule experiment=, since it has no defaults list.")
    if path.name == "config.yaml" and "_target_" in values.get("optim", {}):
        _forget_run(values)
    ConfigStore.instance().store(LAYERED, _layered(values, line))
    return LAYERED


def _forget_run(values: dict[str, Any]) -> None:
    """Undo what a run filled in that would clash with it, or with a new seed or new data."""
    values.pop("out", None)
    for size in ("dim", "shape"):
        if str(values.get("model", {}).get("_target_")).startswith("ebm."):
            values["model"].pop(size, None)
    if "seed" in values and values.get("data", {}).get("seed") == values["seed"]:
        values["data"]["seed"] = "${seed}"


def _layered(values: dict[str, Any], line: CommandLine) -> dict[str, Any]:
    values = {key: value for key, value in values.items() if key not in {*GROUPS} & {*line.keys}}
    if "trainer" in line.keys:
        trainer = values.get("trainer", {})
        values["trainer"] = {key: value for key, value in trainer.items() if key not in LAYOUT}
    defaults: list[Any] = [line.command, "_self_"]
    if line.command == "train" and "_target_" in values.get("data", {}):
        defaults.append({"override data": None})  # or the default toy's arguments would be mixed in
    return {"defaults": defaults, **values}


def check_unshadowed(folder: Path) -> None:
    """Hydra takes the first file of a name, and would pass over the user's without a word."""
    for own in CONFIGS.rglob("*.yaml"):
        theirs = folder / own.relative_to(CONFIGS)
        if theirs.is_file() and theirs.read_bytes() != own.read_bytes():
            raise EBMError(f"{theirs} has the name of a built-in config; give it another.")
