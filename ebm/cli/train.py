"""ebm train"""

import dataclasses
import itertools
import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from ebm import checkpoint
from ebm.cli import objects
from ebm.cli.config import Settings
from ebm.cli.opening import original_splits
from ebm.data.splits import Splits
from ebm.errors import EBMError
from ebm.files import write_text
from ebm.training.problem import Problem

if TYPE_CHECKING:
    from ebm.training.module import EnergyModule

log = logging.getLogger(__name__)

SECTIONS = ("data", "model", "loss", "noise", "optim", "trainer")


def run(settings: Settings) -> None:
    stored = None
    config: dict[str, Any]
    if settings["resume"]:
        last = checkpoint.locate(settings["resume"], checkpoint.LAST)
        stored = checkpoint.read(last)
        config = _resumed_config(stored, settings) | {"out": str(last.parent)}
    else:
        objects.whole_number(settings, "seed")
        config = {key: value for key, value in settings.values.items() if key != "resume"}
        _check_free(config["out"])
    parts = {name: objects.build(config[name]) for name in ("loss", "noise", "optim")}
    factory, arguments = objects.find(config["model"])
    splits = original_splits(stored, config["data"]) if stored else objects.build(config["data"])
    log.info("%s", splits.summary())
    for key, value in config["data"].items():  # so that evaluate and resume work from anywhere
        config["data"][key] = (
            str(Path(value).expanduser().resolve()) if value and key.endswith("path") else value
        )

    # Lightning takes seconds to import, so mistakes in the settings or the file come first.
    from ebm.training import fit

    options = {key: value for key, value in config["trainer"].items() if value is not None}
    steps = {key: options.pop(key, None) for key in ("max_steps", "val_check_interval")}
    problem = _problem(splits, config, stored)
    module = fit.build(
        problem,
        factory,
        arguments,
        parts["loss"],
        parts["noise"],
        parts["optim"],
        config["seed"],
        **steps,
    )
    config["noise"] |= (
        dataclasses.asdict(module.noise) if type(module.noise) is type(parts["noise"]) else {}
    )
    if stored:
        module.restore(stored["progress"])
    _train(module, config, options, Path(config["out"]) if stored else None)


def _problem(splits: Splits, config: dict[str, Any], stored: dict[str, Any] | None) -> Problem:
    if stored is None:
        return Problem.prepare(splits, config["transform"], config["seed"])
    return Problem.around(splits, *checkpoint.geometry_from(stored["density"]))


def _resumed_config(stored: dict[str, Any], settings: Settings) -> dict[str, Any]:
    if "progress" not in stored:
        raise EBMError(f"Only {checkpoint.LAST} holds what resuming needs; give the run's folder.")
    for key in settings.typed:
        if (
            key != "resume"
            and not key.startswith("trainer.")
            and not key.endswith(("._target_", "path"))
        ):
            raise EBMError(f"A resumed run keeps its settings, so {key} cannot be set.")
    sections = {name: objects.stored_section(stored["config"], settings, name) for name in SECTIONS}
    return dict(stored["config"]) | sections


def _check_free(out: str | None) -> None:
    if (
        out
        and (folder := Path(out).expanduser()).exists()
        and (folder.is_file() or any(folder.iterdir()))
    ):
        raise EBMError(
            f"{out} already exists. Choose another out=, or continue it with resume={out}."
        )


def _claim_folder(out: str | None) -> Path:
    """Creating config.yaml is atomic, so two runs never share a folder."""
    stamp = time.strftime("runs/%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count(1):
        folder = Path(out or (stamp if attempt == 1 else f"{stamp}_{attempt}")).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            (folder / "config.yaml").touch(exist_ok=False)
            break
        except FileExistsError:
            _check_free(out)
    return folder


def _flat(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = value if isinstance(value, int | float) else str(value)
    return flat


def _train(
    module: "EnergyModule", config: dict[str, Any], options: dict[str, Any], folder: Path | None
) -> None:
    from ebm.evaluation.results import closing_table, validation_likelihoods, write_results
    from ebm.evaluation.rivals import fit_rivals
    from ebm.training import fit
    from ebm.training.callbacks import Board, Checkpoints

    splits, seed, schedule = module.problem.splits, config["seed"], module.schedule
    every = options.pop("log_every_n_steps", 50)
    fit.make_trainer(**options)  # a wrong setting should fail before a folder exists
    folder = folder or _claim_folder(config["out"])
    config["out"] = str(folder)
    if config["anchor"] is None:
        config["anchor"] = config["trainer"]["max_steps"] is None
    config["trainer"]["max_steps"] = schedule.steps
    config["optim"] |= {"batch_size": schedule.batch_size, "weight_decay": schedule.weight_decay}
    if config["model"]["_target_"].startswith("ebm."):
        config["model"] |= getattr(module.net, "arguments", {})
    write_text(folder / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
    log.info("Writing to %s. Watch with: tensorboard --logdir %s", folder, folder.parent)
    log.info("Tuning the baselines.")
    rivals = fit_rivals(splits, module.problem.transform, seed)
    checkpoints = Checkpoints(folder, {"config": config, "fingerprint": splits.fingerprint()})
    board = Board(folder, validation_likelihoods(splits, rivals), every, module.steps_done)
    with board.writer:
        try:
            fit.run(module, [checkpoints, board], **options)
        except KeyboardInterrupt as stop:
            raise EBMError(
                f"Stopped at step {module.steps_done}. Continue with resume={folder}"
            ) from stop
        if not module.validation_due:
            checkpoints.validated(module)
        log.info("Normalising and evaluating.")
        density = fit.finish(module, config["anchor"])
        density.normalize(seed)
        checkpoints.save_best(module, density)
        metrics, drawn = write_results(folder, density, splits, rivals, module.history, seed)
        board.pictures(drawn, module.steps_done, "final/")
        results = {f"test/log_likelihood/{n}": v for n, v in metrics["test_log_likelihood"].items()}
        board.hyperparameters(_flat(config), results)
    log.info("%s\nReport: %s", closing_table(metrics), folder / "report.html")
