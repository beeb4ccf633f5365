"""The Lightning module of networks that learn from patches of images."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lobule.inference.model import Model, autocast
from lobule.settings import Settings
from lobule.tasks.base import Monitor
from lobule.training.loader import Batches
from lobule.training.module import Batch, FoldModule
from lobule.training.schedule import Schedule

# Small patches are cheap, and each says less.
VALIDATION_PATCHES, VALIDATION_PIXELS = 256, 4e6
BATCHES_FOR_NORMS = 8


class PatchModule(FoldModule):
    """Trains a `Model` with its task's loss. Patches of the patients set aside choose the checkpoint and thresholds."""

    model: Model

    def __init__(
        self,
        model: Model,
        settings: Settings,
        schedule: Schedule,
        train: Batches,
        validation: Batches | None,
        workers: int,
    ) -> None:
        super().__init__(model, settings, schedule, train, validation, workers)
        self.loss = model.task.loss(model.card.plan, settings.loss)

    @property
    def sizes(self) -> Mapping[str, int]:
        return {"batch_size": self.settings.batch_size, "patch": self.model.card.plan.patch}

    def batch_loss(self, batch: Batch) -> Tensor:
        return self.loss(self._outputs(self.model, *batch), batch[1], self.tenth)

    def _outputs(self, model: Model, inputs: Tensor | list[Tensor], targets: Tensor) -> list[Tensor]:
        if isinstance(inputs, Tensor):
            return model(inputs, *getattr(self.loss, "given_to_network", lambda _: ())(targets))
        network: Any = model.network
        return [network.decode(inputs, targets.shape[1:3])]

    def on_validation_epoch_start(self) -> None:
        self.monitor = self._new_monitor()

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        pixels, targets = batch
        self.monitor.update(self.model.deployed(pixels), targets)

    def validated(self) -> tuple[str, float, dict[str, Any]]:
        score, thresholds = self.monitor.best()
        return self.monitor.metric, score, {"thresholds": dict(thresholds)}

    def chosen_model(self) -> Model:
        self.model.card.thresholds = self.best.get("thresholds", self.model.card.thresholds)
        return super().chosen_model()

    @torch.no_grad()
    def interim_score(self, patches: Batches) -> float:
        """The score by which tuning ranks a trial in mid-training, from a copy with fresh batch statistics.

        The running statistics lag behind weights that still move fast, which would prune the high learning rates.
        """
        model, monitor = Model(self.model.card).to(self.device).train(), self._new_monitor()
        model.load_state_dict(self.model.state_dict())
        norms: list[Any] = [part for part in model.modules() if hasattr(part, "running_mean")]
        for number in range(BATCHES_FOR_NORMS if norms else 0):
            for norm in norms:
                norm.momentum = 1 / (number + 1)
            with autocast(self.device.type):
                self._outputs(
                    model, *self.transfer_batch_to_device(self.train_batches[number], self.device, 0)
                )
        model.eval()
        for number in range(self.batches_per_score(patches)):
            pixels, targets = self.transfer_batch_to_device(patches[number], self.device, 0)
            monitor.update(model.deployed(pixels), targets)
        return monitor.best()[0]

    def _new_monitor(self) -> Monitor:
        fixed = None if self.settings.threshold is None else self.model.card.thresholds
        return self.model.task.monitor(self.model.card.plan, fixed)

    def batches_per_score(self, batches: Batches) -> int:
        patches = max(VALIDATION_PATCHES, VALIDATION_PIXELS / self.model.card.plan.patch**2)
        # Never more than half as many as a round trains on, or a short run would mostly validate.
        patches = min(patches, self.schedule.round_steps * self.settings.batch_size / 2)
        return math.ceil(patches / batches.size)
