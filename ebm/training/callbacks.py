"""What a run leaves in its folder while it trains: checkpoints and TensorBoard events."""

import time
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.loggers import Logger
from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from ebm import checkpoint
from ebm.evaluation.results import Evaluator
from ebm.training.run import RunModule

PICTURES_A_RUN = 4


class Checkpoints(lightning.Callback):
    """last.ckpt after every validation and on a stop; best.ckpt after each that improves.

    Every rank takes part, since each has state of its own, but only rank 0 writes.
    """

    def __init__(self, folder: Path, record: dict[str, Any]) -> None:
        self.folder, self.record, self.saved = folder, record, (0, 0)

    def save_best(self, module: RunModule, model: checkpoint.Model) -> None:
        checkpoint.save(self.folder / checkpoint.BEST, model, history=module.history, **self.record)

    def save(self, module: RunModule) -> None:
        more = self.record | {"history": module.history, "progress": module.progress()}

        def write() -> None:
            model = module.latest_model()
            if module.best_step == module.steps_done:
                self.save_best(module, model)
            checkpoint.save(self.folder / checkpoint.LAST, model, **more)

        module.processes.share(write)
        self.saved = module.steps_done, len(module.history)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if not module.steps_done:
            self.save(module)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if pl_module.validation_due:
            self.save(pl_module)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        if self.saved != (module.steps_done, len(module.history)):
            self.save(module)


class TensorBoardEvents(lightning.Callback):
    def __init__(self, folder: Path, evaluator: Evaluator, every: int, start: int) -> None:
        purged = start + 1 if start else None
        self.writer = SummaryWriter(str(folder), flush_secs=5, purge_step=purged)
        self.evaluator, self.every = evaluator, every
        self.loggers: list[Logger] = []  # the user's own
        self.pictured = self.timed = start
        self.clock = time.perf_counter()
        if evaluator.validation_scores:
            lines = [
                f"^validation/log_likelihood/{name}$"
                for name in ("ebm", *evaluator.validation_scores)
            ]
            self.writer.add_custom_scalars({"validation": {"log-likelihood": ["Multiline", lines]}})

    def scalars(self, values: dict[str, Any], step: int) -> None:
        for tag, value in values.items():
            self.writer.add_scalar(tag, value, step)
        for logger in self.loggers:
            logger.log_metrics(values, step)

    def pictures(self, drawn: dict[str, Figure], step: int, group: str = "") -> None:
        for title, figure in drawn.items():
            self.writer.add_figure(
                group + title.lower().replace(" ", "_"), figure, step, close=False
            )

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.clock, self.loggers = time.perf_counter(), trainer.loggers

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        self.loggers = []

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        module: RunModule = pl_module
        step = module.steps_done
        if (self.every and step % self.every == 0) or module.validation_due:
            terms = {f"loss/{name}": term.item() for name, term in module.last_terms.items()}
            rows = (step - self.timed) * module.schedule.batch_size * module.processes.size
            training = {
                "loss/total": sum(terms.values()),
                "train/loss": sum(terms.values()),
                "train/gradient_norm": module.optimizer.norm.item(),
                "train/learning_rate": module.rate,
                "train/rows_per_second": rows / (time.perf_counter() - self.clock),
            }
            self.scalars(terms | training, step)
            if module.validation_due:
                self._validated(module)
            self.timed, self.clock = step, time.perf_counter()

    def _validated(self, module: RunModule) -> None:
        assert module.latest is not None
        step, steps, measure = module.steps_done, module.schedule.steps, module.problem.measure
        scores = {"ebm": module.latest.value} | self.evaluator.validation_scores
        self.scalars({f"validation/{measure}/{name}": v for name, v in scores.items()}, step)
        self.scalars({"val/loss": -module.latest.value}, step)
        if module.latest.sigma:
            self.scalars({"validation/sigma": module.latest.sigma}, step)
        if module.finished or step - self.pictured >= max(steps / PICTURES_A_RUN, 200):
            self.pictures(self.evaluator.progress_pictures(module.latest_model()), step)
            self.pictured = step

    def hyperparameters(self, settings: dict[str, Any], results: dict[str, float]) -> None:
        """Without an experiment summary, whose columns TensorBoard would use for a whole sweep."""
        assert self.writer.file_writer is not None
        for summary in hparams(settings, results)[1:]:
            self.writer.file_writer.add_summary(summary)
        self.scalars(results, 0)
