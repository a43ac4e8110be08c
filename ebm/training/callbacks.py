"""What a run leaves in its folder while it trains: checkpoints and TensorBoard events."""

import time
from pathlib import Path
from typing import Any

import lightning
from matplotlib.figure import Figure
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from ebm import checkpoint
from ebm.density import Density
from ebm.evaluation import figures
from ebm.samplers import Ladder
from ebm.tensors import generator_for
from ebm.training.module import EnergyModule

PICTURES_A_RUN = 4


def latest_density(module: EnergyModule) -> Density:
    assert module.latest is not None
    return module.problem.density(module.averaged, module.latest.sigma, module.top_sigma)


class _Watcher(lightning.Callback):
    def validated(self, module: EnergyModule) -> None:
        raise NotImplementedError

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        module: EnergyModule = pl_module
        if module.validation_due:
            self.validated(module)


class Checkpoints(_Watcher):
    """last.ckpt after every validation, and best.ckpt after each that improves."""

    def __init__(self, folder: Path, record: dict[str, Any]) -> None:
        self.folder, self.record = folder, record

    def save_best(self, module: EnergyModule, density: Density) -> None:
        checkpoint.save(
            self.folder / checkpoint.BEST, density, history=module.history, **self.record
        )

    def validated(self, module: EnergyModule) -> None:
        density = latest_density(module)
        if module.best_step == module.steps_done or not (self.folder / checkpoint.BEST).exists():
            self.save_best(module, density)
        more = self.record | {"history": module.history, "progress": module.progress()}
        checkpoint.save(self.folder / checkpoint.LAST, density, **more)


class Board(_Watcher):
    def __init__(self, folder: Path, baselines: dict[str, float], every: int, start: int) -> None:
        self.writer = SummaryWriter(
            str(folder), flush_secs=5, purge_step=start + 1 if start else None
        )
        self.baselines, self.every = baselines, every
        self.pictured = self.timed = start
        self.clock = time.perf_counter()
        lines = [f"^validation/log_likelihood/{name}$" for name in ("ebm", *baselines)]
        layout = {"validation": {"log-likelihood": ["Multiline", lines]}}
        self.writer.add_custom_scalars(layout)

    def scalars(self, values: dict[str, Any], step: int) -> None:
        for tag, value in values.items():
            self.writer.add_scalar(tag, value, step)

    def pictures(self, drawn: dict[str, Figure], step: int, group: str = "") -> None:
        for title, figure in drawn.items():
            self.writer.add_figure(group + title.lower(), figure, step, close=False)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.clock = time.perf_counter()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        module: EnergyModule = pl_module
        step = module.steps_done
        if step % self.every == 0 or module.validation_due:
            terms = {f"loss/{name}": term.item() for name, term in module.terms.items()}
            rows, now = (step - self.timed) * module.schedule.batch_size, time.perf_counter()
            training = {
                "loss/total": sum(terms.values()),
                "train/gradient_norm": module.gradient_norm.item(),
                "train/learning_rate": module.schedule.rate(step - 1),
                "train/rows_per_second": rows / (now - self.clock),
            }
            self.scalars(terms | training, step)
            super().on_train_batch_end(trainer, module)
            self.timed, self.clock = step, time.perf_counter()

    def validated(self, module: EnergyModule) -> None:
        assert module.latest is not None
        step, steps = module.steps_done, module.schedule.steps
        likelihoods = {"ebm": module.latest.log_likelihood} | self.baselines
        self.scalars({f"validation/log_likelihood/{n}": v for n, v in likelihoods.items()}, step)
        self.scalars({"validation/sigma": module.latest.sigma}, step)
        if module.finished or step - self.pictured >= max(steps / PICTURES_A_RUN, 200):
            self.pictures(_progress_pictures(module), step)
            self.pictured = step

    def hyperparameters(self, settings: dict[str, Any], results: dict[str, float]) -> None:
        self.writer.add_hparams(settings, results, run_name=".")


def _progress_pictures(module: EnergyModule) -> dict[str, Figure]:
    splits, latent = module.problem.splits, latest_density(module).latent
    y = Ladder(levels=12, moves=1, jumps=4).draw(latent.target, 1000, generator_for(0))
    samples = {"ebm": latent.transform.inverse(y)}
    if not figures.has_plain_axes(splits):
        return {"marginals": figures.marginals(splits, samples)}
    log_z = module.validator.log_z(latent.level)[0]

    def log_prob(x: Tensor) -> Tensor:
        return latent.log_density(x) - log_z

    return {
        "density": figures.densities(splits, {"ebm": log_prob}),
        "score": figures.score_field(splits, log_prob),
        "samples": figures.scatter(splits, samples) or figures.marginals(splits, samples),
    }
