"""The one Lightning module, for every task and network."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lobule.errors import UserError
from lobule.inference.model import Model
from lobule.settings import Settings
from lobule.tasks.base import Monitor
from lobule.tiles.sampling import PatchSampler
from lobule.training.features import FeatureSampler
from lobule.training.muon import Muon
from lobule.training.schedule import Schedule

# Small patches are cheap, and each says less.
VALIDATION_PATCHES, VALIDATION_PIXELS = 256, 4e6


@dataclass
class Batches(Dataset):
    """Batch number n is always the same, whichever worker makes it and however often the run was killed."""

    sampler: PatchSampler | FeatureSampler
    size: int
    seed: tuple[int, ...]

    def __getitem__(self, number: int) -> tuple[Any, Any]:
        return self.sampler.batch(self.size, (*self.seed, number))


class FoldModule(LightningModule):
    """A Lightning epoch is one round of the schedule. `on_round` receives each new row of `curves`."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        schedule: Schedule,
        training: Batches,
        validation: Batches | None,
        workers: int,
        on_round: Callable[[dict[str, float]], None],
    ) -> None:
        super().__init__()
        self.model, self.settings, self.schedule = model, settings, schedule
        self.batches, self.validation, self.workers, self.on_round = training, validation, workers, on_round
        self.loss = model.task.loss(model.card.plan, settings.loss)
        self.losses: list[Tensor] = []
        self.curves: list[dict[str, float]] = []
        self.best: dict[str, Any] = {"score": -math.inf}

    def configure_optimizers(self) -> Any:
        weights = [parameter for parameter in self.parameters() if parameter.requires_grad]
        kinds: dict[str, Any] = {
            "adamw": partial(torch.optim.AdamW, weights, fused=True),
            "muon": partial(Muon, self.model),
            "sgd": partial(torch.optim.SGD, weights, momentum=self.settings.momentum),
            "adagrad": partial(torch.optim.Adagrad, weights),
        }
        optimizer = kinds[self.settings.optimizer](self.settings.lr, weight_decay=self.settings.weight_decay)
        rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.schedule.rate(step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": rates, "interval": "step"}}

    def train_dataloader(self) -> DataLoader:
        start = self.current_epoch * self.schedule.round_steps
        return self._loader(
            self.batches, range(start, min(start + self.schedule.round_steps, self.schedule.steps))
        )

    def val_dataloader(self) -> Any:
        return self._loader(self.validation, self.validated(self.validation)) if self.validation else []

    def validated(self, batches: Batches) -> range:
        """The numbers of the batches that give one score."""
        patches = max(VALIDATION_PATCHES, VALIDATION_PIXELS / self.model.card.plan.patch**2)
        # Never more than half as many as a round trains on, or a short run would mostly validate.
        patches = min(patches, self.schedule.round_steps * self.batches.size / 2)
        return range(math.ceil(patches / batches.size))

    def training_step(self, batch: tuple[Tensor | list[Tensor], Tensor]) -> Tensor:
        # Dropout too must not depend on where a run was resumed.
        torch.manual_seed(np.random.SeedSequence((*self.batches.seed, self.global_step)).generate_state(1)[0])
        pixels, planes = batch
        loss = self.loss(
            self.outputs(self.model, pixels, planes), planes, self.schedule.epoch(self.global_step)
        )
        self.losses.append(loss.detach())
        return loss

    def outputs(self, model: Model, pixels: Tensor | list[Tensor], planes: Tensor) -> list[Tensor]:
        """For a training batch, which holds a frozen encoder's features in place of pixels."""
        if isinstance(pixels, Tensor):
            return model(pixels, *getattr(self.loss, "given_to_network", lambda _: ())(planes))
        network: Any = model.network
        return [network.decode(pixels, planes.shape[1:3])]

    def new_monitor(self) -> Monitor:
        fixed = None if self.settings.threshold is None else self.model.card.thresholds
        return self.model.task.monitor(self.model.card.plan, fixed)

    def on_validation_epoch_start(self) -> None:
        self.monitor = self.new_monitor()

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        pixels, planes = batch
        self.monitor.update(self.model.deployed(pixels).float(), planes)

    def on_train_epoch_end(self) -> None:
        loss = torch.stack(self.losses).mean().item()
        self.losses.clear()
        if not math.isfinite(loss):
            raise UserError(f"The loss is {loss} at step {self.global_step}: training diverged. Lower `lr`.")
        row = {
            "step": self.global_step,
            "loss": loss,
            "lr": self.settings.lr * self.schedule.rate(self.global_step - 1),
        }
        if self.validation:
            score, thresholds = self.monitor.best()
            if math.isfinite(score):
                row[f"val_{self.model.task.headline[0]}"] = score
            if score >= self.best["score"]:
                weights = {name: value.clone() for name, value in self.model.state_dict().items()}
                self.best = {"score": score, "thresholds": dict(thresholds), "weights": weights}
        self.curves.append(row)
        self.on_round(row)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(curves=self.curves, best=self.best)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.curves, self.best = checkpoint["curves"], checkpoint["best"]

    def chosen_model(self) -> Model:
        """The best round by the patients set aside, or the last if there were none."""
        if "weights" in self.best:
            self.model.load_state_dict(self.best["weights"])
            self.model.card.thresholds = self.best["thresholds"]
        return self.model.eval()

    def _loader(self, batches: Batches, numbers: range) -> DataLoader:
        return DataLoader(batches, None, sampler=numbers, num_workers=self.workers, pin_memory=self.on_gpu)
