"""A progress bar that shows the validation score."""

from typing import Any

import lightning
from tqdm.auto import tqdm

from ebm.training.run import RunModule


class ProgressBar(lightning.Callback):
    """Lightning's own counts epochs and optimiser steps, and a run here is neither."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.bar = tqdm(
            desc="Training",
            total=module.schedule.steps,
            initial=module.steps_done,
            unit="step",
            mininterval=0.5,
            disable=not module.processes.is_first,
        )

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        module: RunModule = pl_module
        if module.latest:
            self.bar.set_postfix_str(f"validation {module.latest.value:.3f}", refresh=False)
        self.bar.update(module.steps_done - self.bar.n)

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()

    def on_exception(self, *_: Any) -> None:
        if hasattr(self, "bar"):
            self.bar.close()
