"""Refuse, by name, a setting that Hydra would accept and nothing would read."""

from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from ebm.cli.arguments import CommandLine
from ebm.errors import EBMError

# Keys under `hydra`. It fills in the first few itself.
ALWAYS = ("overrides", "runtime", "job.override_dirname", "job.config", "mode", "searchpath")
IN_SWEEPS = ("launcher", "sweeper", "callbacks", "job.env_set", "job.env_copy")


def may_be_among(line: CommandLine) -> bool:
    """Whether an override is Hydra's own, or may add a key at the top."""
    sections = ("++model.", "++given.", "++sampler.") if line.command == "sample" else "++model."
    others = (each for each in line.overrides if not each.startswith(sections))
    return any(each.startswith(("+", "hydra")) for each in others)


def _leaves(value: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(value, dict):
        return {prefix.removesuffix("."): value}
    nested = (_leaves(item, f"{prefix}{key}.") for key, item in value.items())
    return {key: leaf for leaves in nested for key, leaf in leaves.items()}


def changed(config: DictConfig, usual: DictConfig) -> list[str]:
    """The dotted keys that `config` adds to `usual`, or gives another value."""
    new, old = (_leaves(OmegaConf.to_container(each)) for each in (config, usual))
    return [key for key, value in new.items() if key not in old or old[key] != value]


def check(config: DictConfig, usual: DictConfig, line: CommandLine) -> None:
    """`usual` is the command's config with nothing set."""
    check_known(config, set(map(str, usual)))
    if set(usual) - set(config):
        raise EBMError(f"{line.config_name} needs `- {line.command}` in its defaults list.")
    if line.multirun and config.hydra.mode == RunMode.RUN:
        raise EBMError("hydra.mode=RUN contradicts -m.")
    is_sweep = line.multirun or config.hydra.mode == RunMode.MULTIRUN
    for key in changed(config, usual):
        if key.startswith("hydra."):
            _check_hydra(key, config, line, is_sweep)


def check_known(config: DictConfig, known: set[str]) -> None:
    for key in sorted(set(map(str, config)) - known):
        if "${" + key not in OmegaConf.to_yaml(config):  # else it is a variable of the user's
            raise EBMError(f"There is no setting {key!r} here. --help lists the settings.")


def _check_hydra(key: str, config: DictConfig, line: CommandLine, is_sweep: bool) -> None:
    inner = key.removeprefix("hydra.")
    if inner.startswith(ALWAYS) or (inner == "job.chdir" and not config.hydra.job.chdir):
        return
    if inner.startswith(IN_SWEEPS):
        if not is_sweep:
            name = next(each for each in IN_SWEEPS if inner.startswith(each))
            raise EBMError(f"Hydra's {name} applies only to a sweep; add -m.")
    elif inner in ("run.dir", "sweep.dir", "sweep.subdir") and line.command == "train":
        # A file may well name a folder for each mode.
        if key in line.keys and inner.startswith("sweep") != is_sweep:
            raise EBMError(f"{key} does not apply {'with' if is_sweep else 'without'} -m.")
    else:
        raise EBMError(f"{key} is not supported by ebm {line.command}.")


def check_task(values: dict[str, Any], typed: list[str], command: str) -> None:
    for key, value in _leaves(values).items():
        if value == "???" and key not in typed:
            raise EBMError(f"Add {key}=VALUE to the command; its config leaves it open.")
    if command != "train" and (types := values.get("data", {}).get("types")):
        raise EBMError(f"data.types.{next(iter(types))} applies only to training.")
    if command != "train" and values["model"] and "model._target_" not in typed:
        key = next(iter(values["model"]))
        raise EBMError(f"model.{key} applies only to a network named by model._target_=.")
