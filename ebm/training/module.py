"""An energy as an ordinary LightningModule, for your own DataLoader and Trainer."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from ebm import catalog
from ebm.arguments import wanted
from ebm.checkpoint import Model, decoded, plain
from ebm.errors import EBMError
from ebm.losses.noise import Noise
from ebm.losses.objective import Objective
from ebm.nets import Conv
from ebm.nets.inspection import check_network
from ebm.tensors import seeded
from ebm.training.batches import first_rows, rows_and_context
from ebm.training.optimizer import LARGEST_GRADIENT, Optimizer, rate_factor
from ebm.training.units import Units

AVERAGED_SHARE = 0.05  # the average covers about this share of the steps so far
STEPS_BETWEEN_AVERAGES = 4


class EnergyModule(lightning.LightningModule):
    """Train `net`, from rows (B, *shape) to energies (B,), on batches x, (x,) or (x, context).

    The network is given `sigma` and `context` if its `forward` names them. The module logs
    `train/loss` and `val/loss`, and keeps a running average of the weights for `to_model`.

    Args:
        net: Trained in place. A built-in network sees standardised rows; yours sees them as given.
        loss: A name as on the command line, or an object from `ebm.losses`. "auto" is "dsm" for
            `ebm.nets.Conv`, and otherwise "ssm".
        noise: Likewise. "auto" is a ladder if the network takes `sigma`, and otherwise one small
            σ. Whatever is omitted follows from the first few thousand rows.
        lr, weight_decay: Of the default optimiser: AdamW on gradients clipped to norm 1.
        optimizer: A function from the parameters to an optimiser of your own.
        scheduler: A function from the optimiser to a scheduler, stepped after every update. By
            default the rate warms up, and falls to zero by the Trainer's last step.
        seed: Of the noise, which also depends on the step and the rank. By default, torch's own.
    """

    def __init__(
        self,
        net: nn.Module,
        loss: str | Objective = "auto",
        noise: str | Noise = "auto",
        lr: float = 4e-3,
        weight_decay: float = 0.0,
        optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer] | None = None,
        scheduler: Callable[[torch.optim.Optimizer], LRScheduler] | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        names = {k: v for k, v in (("loss", loss), ("noise", noise)) if isinstance(v, str)}
        self.save_hyperparameters(names | {"lr": float(lr), "weight_decay": float(weight_decay)})
        if loss == "auto":
            loss = "dsm" if isinstance(net, Conv) else "ssm"
        self.net, self.averaged = net.train(), copy.deepcopy(net).requires_grad_(False)
        self.loss: Objective = catalog.named("loss", loss)() if isinstance(loss, str) else loss
        self._asked_noise: Noise | None = None
        if noise != "auto":
            self._asked_noise = catalog.named("noise", noise)() if isinstance(noise, str) else noise
        self._make_optimizer, self._make_scheduler = optimizer, scheduler
        self.seed = torch.initial_seed() if seed is None else int(seed)
        self.units: Units | None = None
        self.averaged_step = 0
        # Each rank keeps its own Markov chains.
        self._ddp_params_and_buffers_to_ignore = [n for n, _ in self.loss.named_buffers("loss")]

    def terms(self, rows: Tensor, context: Tensor | None = None) -> dict[str, Tensor]:
        """The parts of the objective, for rows in the network's own units."""
        return self.noise.terms(self.loss, self.net, rows, context)

    @property
    def noise(self) -> Noise:
        assert self.units is not None
        return self.units.noise

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        rows, context = self._inputs(batch)
        with seeded(hash((self.seed, self.global_step, batch_idx, self.global_rank)), self.device):
            total = torch.stack([*self.terms(rows, context).values()]).sum()
        if self._trainer is not None:
            self.log("train/loss", total, prog_bar=True, batch_size=len(rows))
            if self.trainer.world_size > 1:  # DDP wants a gradient for all, an output bias too
                total = total + 0 * sum(p.sum() for p in self.parameters() if p.requires_grad)
        return total

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._evaluate("val/loss", batch, batch_idx)

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._evaluate("test/loss", batch, batch_idx)

    def _evaluate(self, name: str, batch: Any, batch_idx: int) -> None:
        """With the averaged weights, and the same noise every time, so that epochs compare."""
        if self.units is None and self.trainer.sanity_checking:
            return
        rows, context = self._inputs(batch)
        loss = copy.deepcopy(self.loss) if self.loss.samples else self.loss
        with seeded(hash((batch_idx, self.global_rank)), self.device):
            terms = self.noise.terms(loss, self._best_net, rows, context)
        self.log(name, sum(terms.values()), prog_bar=True, sync_dist=True, batch_size=len(rows))

    @property
    def _best_net(self) -> nn.Module:
        return self.averaged if self.averaged_step else self.net

    def _inputs(self, batch: Any) -> tuple[Tensor, Tensor | None]:
        x, context = rows_and_context(batch, wanted(self.net).context)
        if self.units is None:
            self._prepare(x, context)
        assert self.units is not None
        return self.units(x).to(next(self.net.parameters())), context

    def _prepare(self, x: Tensor, context: Tensor | None) -> None:
        trainer, like = self._trainer, next(self.net.parameters())
        rows = first_rows(trainer and trainer.train_dataloader, x)
        units = Units.fit(rows, self.net, self.loss, self._asked_noise, len(x))
        probe, context = units(x[:8]).to(like), None if context is None else context[:8]
        with torch.inference_mode(False):
            check_network(self.net, probe.clone(), self.loss.needs_curvature, context)
        self._adopt(trainer.strategy.broadcast(units) if trainer else units)

    def _adopt(self, units: Units) -> None:
        self.units = units
        if units.proposal is not None:
            self.loss.prepare(units.proposal, units.batch_size)
            self.loss.to(self.device)

    def get_extra_state(self) -> dict[str, Any]:
        units = self.units and plain(vars(self.units))
        return {"units": units, "seed": self.seed, "averaged_step": self.averaged_step}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.seed, self.averaged_step = state["seed"], state["averaged_step"]
        if state["units"]:
            self._adopt(Units(**decoded(state["units"])))

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        early = self.global_step * AVERAGED_SHARE < STEPS_BETWEEN_AVERAGES
        due = early or self.global_step % STEPS_BETWEEN_AVERAGES == 0
        if due and self.global_step != self.averaged_step:
            self.average(self.global_step)

    @torch.no_grad()
    def average(self, step: int) -> None:
        share = min(1.0, STEPS_BETWEEN_AVERAGES / (AVERAGED_SHARE * step))
        torch._foreach_lerp_([*self.averaged.parameters()], [*self.net.parameters()], share)
        for average, buffer in zip(self.averaged.buffers(), self.net.buffers(), strict=True):
            average.copy_(buffer)
        self.averaged_step = step

    def configure_optimizers(self) -> Any:
        optimizer: torch.optim.Optimizer
        if self._make_optimizer:
            optimizer = self._make_optimizer([*self.net.parameters(), *self.loss.parameters()])
        else:
            clipped = self._trainer and self.trainer.gradient_clip_val is not None
            rate, decay = self.hparams["lr"], self.hparams["weight_decay"]
            largest = math.inf if clipped else LARGEST_GRADIENT
            optimizer = Optimizer(self.net, self.loss, rate, decay, largest)
        if self._make_scheduler:
            scheduler = self._make_scheduler(optimizer)
        elif self._make_optimizer or self._trainer is None:
            return optimizer
        else:
            steps = self.trainer.estimated_stepping_batches
            steps = steps if steps > 0 else math.inf
            scheduler = LambdaLR(optimizer, lambda step: rate_factor(step, steps))
        when = {"interval": "step"}
        if isinstance(scheduler, ReduceLROnPlateau):
            when = {"interval": "epoch", "monitor": "val/loss"}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **when}}

    def to_model(self, rows: Any, held_out: Any = None, context: Tensor | None = None) -> Model:
        """What `ebm.load` returns, from a copy of the averaged weights.

        Args:
            rows: Training rows (n, *shape), which fit the proposal for samples and log Z.
            held_out: Rows that were not trained on. With them the model also scores outliers.
            context: For a network that takes one, the single context that the model is for.
        """
        if self.units is None:
            raise EBMError("The module has not been trained yet.")
        if context is None and wanted(self.net).needs_context:
            raise EBMError("The network takes a context; give one as context=.")
        net = copy.deepcopy(self._best_net).cpu().eval().requires_grad_(False)
        return self.units.model(net, self.loss, rows, held_out, context)
