"""ebm train"""

import logging
import math
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from ebm import catalog, checkpoint
from ebm.cli import folders, objects
from ebm.cli.config import Settings
from ebm.cli.opening import is_location, original_splits
from ebm.cli.primary import LAYOUT
from ebm.errors import EBMError
from ebm.files import write_text

if TYPE_CHECKING:
    from ebm.training.run import RunModule

log = logging.getLogger(__name__)

SECTIONS = ("data", "model", "loss", "noise", "optim", "trainer")


def run(settings: Settings) -> float:
    """The best validation score, for a sweeper to choose by. Higher is better."""
    with ExitStack() as held:
        return _run(settings, held)


def _run(settings: Settings, held: ExitStack) -> float:
    stored, folder = None, None
    if settings["resume"]:
        folder, stored, config = _resumed(settings)
    else:
        objects.whole_number(settings, "seed")
        config = {key: value for key, value in settings.values.items() if key != "resume"}
        folders.check_free(config["out"])
    if objects.is_auto_with_settings(config["noise"]):
        # Of the noises that `auto` chooses between, only the ladder has settings.
        config["noise"]["_target_"] = catalog.TARGETS["noise"]["ladder"]
    parts = {name: objects.build(config[name]) for name in ("loss", "noise", "optim")}
    factory, arguments = objects.find(config["model"])
    splits = original_splits(stored, config["data"]) if stored else objects.build(config["data"])

    # Lightning takes seconds to import, so mistakes in the settings or the file come first.
    from ebm.training import fit, plan

    if objects.is_auto_with_settings(config["loss"]):
        _, _, default_loss, _ = plan.KINDS[splits.kind]
        config["loss"]["_target_"] = catalog.TARGETS["loss"][default_loss]
        parts["loss"] = objects.build(config["loss"])
    options = {key: value for key, value in config["trainer"].items() if value is not None}
    own = {key: options.pop(key, None) for key in ("max_steps", "val_check_interval", "precision")}
    every = options.pop("log_every_n_steps", 50)
    extras = {key: options.pop(key) for key in ("callbacks", "logger") if options.get(key)}
    trainer = fit.make_trainer(log_every_n_steps=every, **options)
    processes, device = fit.join_processes(trainer), trainer.strategy.root_device
    if not processes.is_first:
        logging.getLogger("ebm").setLevel(logging.ERROR)
    log.info("%s", splits.summary())
    fingerprint = splits.fingerprint()
    if len(set(processes.gather(fingerprint))) > 1:
        raise EBMError("The processes of this run do not all see the same data.")
    if folder:
        processes.share(lambda: folders.hold(folder, held))
    chosen = plan.Plan(
        *(factory, arguments, parts["loss"], parts["noise"], config["transform"], parts["optim"]),
        seed=config["seed"], device=device.type, compile=config["compile"], **own,
        contrastive=config.get("contrastive", 1.0),  # older runs have none
        anchor=config["anchor"],
    )  # fmt: skip
    module = plan.build(splits, chosen, stored and checkpoint.preprocessing_from(stored), processes)
    module.stride = math.gcd(module.stride, max(1, every))
    if stored:
        module.restore(stored["progress"])
        log.info("Resuming after step %d of %d.", module.steps_done, module.schedule.steps)
    out = folder or processes.share(lambda: folders.claim(config["out"], held))
    config["anchor"] = chosen.anchors
    _settle(config, module, out)
    options |= _lightning_extras(extras, module, out)
    record = {"config": config, "fingerprint": fingerprint}
    if stored and "split_rules" in stored:
        record["split_rules"] = stored["split_rules"]
    _train(module, record, options, every, device)
    return module.kept.merit


def _lightning_extras(extras: dict[str, Any], module: "RunModule", folder: Path) -> dict[str, Any]:
    """The user's callbacks and loggers. Unless told otherwise, they write in the run's folder."""
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger

    built: dict[str, Any] = {}
    for key, value in extras.items():
        made = CSVLogger(folder) if value is True else objects.instantiate(value)
        made = list(made.values()) if isinstance(made, dict) else made
        built[key] = made if isinstance(made, list) else [made]
    for callback in built.get("callbacks", []):
        module.is_watched, module.stride = True, 1
        if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
            callback.dirpath = str(folder / "checkpoints")
    return built


def _resumed(settings: Settings) -> tuple[Path, dict[str, Any] | None, dict[str, Any]]:
    """The folder, its last checkpoint and its config. A run killed early starts again."""
    for key in settings.typed:
        movable = key.endswith("._target_") or is_location(key)
        if (
            key not in ("resume", "compile", "trainer")
            and not key.startswith("trainer.")
            and not movable
        ):
            raise EBMError(f"A resumed run keeps its settings, so {key} cannot be set.")
    folder, stored = Path(settings["resume"]).expanduser(), None
    if (folder / folders.CONFIG).is_file() and not any(folder.glob("*.ckpt")):
        config = yaml.safe_load((folder / folders.CONFIG).read_text(encoding="utf-8"))
    else:
        last = checkpoint.locate(folder, checkpoint.LAST)
        folder, stored = last.parent, checkpoint.read(last)
        if "progress" not in stored:
            raise EBMError(f"Only {checkpoint.LAST} holds what resuming needs; give its folder.")
        config = stored["config"]
    sections = {name: objects.stored_section(config, settings, name) for name in SECTIONS}
    if "trainer" in settings.typed:
        kept = {key: value for key, value in sections["trainer"].items() if key not in LAYOUT}
        sections["trainer"] = kept | {k: v for k, v in settings["trainer"].items() if k in LAYOUT}
    if "compile" in settings.typed:
        config["compile"] = settings["compile"]
    return folder, stored, config | sections


def _settle(config: dict[str, Any], module: "RunModule", folder: Path) -> None:
    """Fill in what was chosen, so that evaluate and resume repeat it, from anywhere."""
    schedule = module.schedule
    for key, value in config["data"].items():
        if value and is_location(key):
            config["data"][key] = str(Path(value).expanduser().resolve())
    if "bits" in config["data"]:  # so that new images are scaled as the training images were
        config["data"]["bits"] = getattr(module.problem.splits, "bits", None)
    config |= {"out": str(folder), "compile": module.path.compile}
    config["trainer"] |= {"max_steps": schedule.steps, "precision": module.path.precision}
    config["optim"] |= {key: getattr(schedule, key) for key in ("lr", "weight_decay", "batch_size")}
    for group, part in (("model", module.net), ("loss", module.loss), ("noise", module.noise)):
        if name := catalog.name_of(group, part):
            sizes = vars(part) if group == "noise" else getattr(part, "arguments", {})
            target = catalog.TARGETS[group][name]
            kept = config[group] if config[group]["_target_"] in (None, target) else {}
            config[group] = kept | {"_target_": target} | sizes


def _flat(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = value if isinstance(value, int | float) else str(value)
    return flat


def _train(
    module: "RunModule", record: dict[str, Any], options: dict[str, Any], every: int, device: Any
) -> None:
    from ebm.evaluation.tables import evaluator_for
    from ebm.training import fit
    from ebm.training.callbacks import Checkpoints, TensorBoardEvents

    config, problem = record["config"], module.problem
    folder, seed = Path(config["out"]), config["seed"]
    checkpoints = Checkpoints(folder, record)

    theirs = options.pop("callbacks", [])

    def train(*callbacks: Any) -> None:
        try:
            fit.run(module, [checkpoints, *callbacks, *theirs], **options)
        except KeyboardInterrupt as stop:
            raise EBMError(
                f"Stopped at step {module.steps_done}. Continue with resume={folder}"
            ) from stop

    if not module.processes.is_first:
        return train()
    write_text(folder / folders.CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
    log.info("Writing to %s. Watch with: tensorboard --logdir %s", folder, folder.parent)
    evaluator = evaluator_for(problem.splits, problem.preprocessing, seed)
    events = TensorBoardEvents(folder, evaluator, every, module.steps_done)
    with events.writer:
        train(events)
        log.info("Evaluating.")
        model = fit.finish(module, device)
        if hasattr(model, "normalize"):
            model.normalize(seed)
        checkpoints.save_best(module, model)
        results = evaluator.results(model, module.history)
        results.write(folder)
        events.pictures(results.drawn, module.steps_done, "final/")
        likelihoods = results.metrics["test_log_likelihood"].items()
        events.hyperparameters(
            _flat(config), {f"test/log_likelihood/{n}": v for n, v in likelihoods}
        )
    log.info("%s\nReport: %s", results.closing, folder / "report.html")
