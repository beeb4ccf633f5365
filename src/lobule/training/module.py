"""The one training loop, for every task and network, and the trainer that runs it on a CPU or on GPUs."""

import io
import logging
import math
import signal
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.plugins.io import TorchCheckpointIO
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch import Tensor
from torch.utils.data import DataLoader

from lobule.console import progress_bar
from lobule.errors import UserError
from lobule.files import atomic_write
from lobule.inference.model import autocast, is_out_of_memory, precision_of
from lobule.jobs.shares import limited_threads
from lobule.settings import Settings
from lobule.training.graphs import GraphedStep
from lobule.training.loader import Batches, Prefetcher, loader_threads
from lobule.training.optimizers import CAPTURABLE, build_optimizer, set_capturable
from lobule.training.ranks import SynchronisedNorms, train_in_ranks
from lobule.training.schedule import Schedule

Batch = tuple[Tensor | list[Tensor], Tensor]
"""Pixels, a frozen encoder's features or bags, and their targets."""


class FoldModule(LightningModule, ABC):
    """Trains one fold's model. A Lightning epoch is one round of the schedule, and ends with a validation.

    Attributes:
        validation_batches: Of the patients set aside, who choose the checkpoint.
        workers: How many threads make batches.
        on_round: Receives the curves so far, a row for each round.
        tenth: The tenth of the run that a step is in, from 1.
    """

    def __init__(
        self,
        model: Any,
        settings: Settings,
        schedule: Schedule,
        train: Batches,
        validation: Batches | None,
        workers: int,
    ) -> None:
        super().__init__()
        self.model, self.settings, self.schedule = model, settings, schedule
        self.train_batches, self.validation_batches = train, validation
        self.workers = workers
        self.on_round: Callable[[list[dict[str, float]]], None] = lambda _: None
        self.losses: list[Tensor] = []
        self.curves: list[dict[str, float]] = []
        self.best: dict[str, Any] = {"score": -math.inf}
        # Lightning's `global_step` counts calls of the optimiser, which a replayed graph doesn't make.
        self.steps_done = 0
        self.is_graphed = False
        self.automatic_optimization = False

    @property
    @abstractmethod
    def sizes(self) -> Mapping[str, int]:
        """The settings that decide how much memory a step takes."""

    @abstractmethod
    def batch_loss(self, batch: Any) -> Tensor:
        """The loss of a training batch."""

    @abstractmethod
    def batches_per_score(self, batches: Batches) -> int:
        """How many batches a validation takes."""

    @abstractmethod
    def validated(self) -> tuple[str, float, dict[str, Any]]:
        """After a round's validation: its metric's name, a score that is higher if better, and what to keep if best."""

    @contextmanager
    def loading(self, device: torch.device) -> Iterator[None]:
        """Keep the loader's threads running from the first step to the last."""
        with loader_threads(self.workers, device) as threads:
            self._train_data = Prefetcher(self.train_batches, self.schedule.steps, threads)
            if validation := self.validation_batches:
                self._validation_data = Prefetcher(validation, self.batches_per_score(validation), threads)
            yield

    def train_dataloader(self) -> DataLoader:
        end = min(self.steps_done + self.schedule.round_steps, self.schedule.steps)
        return DataLoader(self._train_data, None, sampler=range(self.steps_done, end))

    def val_dataloader(self) -> Any:
        if not self.validation_batches:
            return []
        return DataLoader(self._validation_data, None, sampler=range(self._validation_data.count))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = build_optimizer(self.model, self.settings)
        self._base_rates = [group["lr"] for group in optimizer.param_groups]
        return optimizer

    def on_train_start(self) -> None:
        """A graph replays fixed addresses, so whatever changes from step to step lives in a tensor."""
        self.tenth, graphed = torch.ones((), device=self.device), self._can_capture()
        set_capturable(self.trainer.optimizers[0], graphed, self.device)
        self._take_step: Callable[[Batch], Tensor] = GraphedStep(self._step) if graphed else self._step

    def _can_capture(self) -> bool:
        """DDP's exchange of gradients, and float16's check of them, both need Python at every step."""
        return (
            precision_of(self.device.type) == torch.bfloat16
            and self.trainer.world_size == 1
            and self.settings.optimizer in CAPTURABLE
            and getattr(self.model.network, "capturable", True)
        )

    def training_step(self, batch: Batch) -> None:
        step = self.steps_done
        # Dropout too must not depend on where a run was resumed.
        torch.manual_seed(np.random.SeedSequence((*self.train_batches.seed, step)).generate_state(1)[0])
        for group, base in zip(self.trainer.optimizers[0].param_groups, self._base_rates, strict=True):
            rate = base * self.schedule.rate(step)
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        self.tenth.fill_(self.schedule.epoch(step))
        self.losses.append(self._take_step(batch))
        self.steps_done += 1

    def _step(self, batch: Batch) -> Tensor:
        optimizer: Any = self.optimizers()
        optimizer.zero_grad(set_to_none=True)
        with autocast(self.device.type):
            loss = self.batch_loss(batch)
        with torch.autocast(self.device.type, enabled=False):
            self.manual_backward(loss)
            optimizer.step()
        return loss.detach()

    def on_train_epoch_end(self) -> None:
        loss = torch.stack(self.losses).mean()
        # All ranks must stop together, or the others would wait for this one.
        if self.trainer.strategy.reduce_boolean_decision(not loss.isfinite().item(), all=False):
            raise UserError(
                f"The loss is not finite at step {self.steps_done}: training diverged. Lower `lr`."
            )
        self.losses.clear()
        rate = self.settings.lr * self.schedule.rate(self.steps_done - 1)
        row = {"step": self.steps_done, "loss": loss.item(), "lr": rate}
        if self.validation_batches:
            metric, score, kept = self.validated()
            if math.isfinite(score):
                row[f"val_{metric}"] = score
            if score >= self.best["score"]:
                weights = {name: value.clone() for name, value in self.model.state_dict().items()}
                self.best = {"score": score, "weights": weights, **kept}
        self.curves.append(row)
        self.on_round(self.curves)

    def on_train_end(self) -> None:
        self.is_graphed = getattr(self._take_step, "graph", None) is not None
        # The graph holds a batch's activations, and the next fold needs that memory.
        del self._take_step
        self.zero_grad(set_to_none=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(curves=self.curves, best=self.best, steps_done=self.steps_done)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.curves, self.best, self.steps_done = (
            checkpoint[key] for key in ("curves", "best", "steps_done")
        )

    def chosen_model(self) -> Any:
        """The best round by the patients set aside, or the last if there were none."""
        if "weights" in self.best:
            self.model.load_state_dict(self.best["weights"])
        return self.model.eval()

    def hardware(self, device: str) -> dict[str, Any]:
        """What it was trained on, for a run's hardware.json."""
        return {
            "version": 1,
            "device": torch.cuda.get_device_name() if device == "cuda" else "CPU",
            "devices": self.settings.launcher.devices,
            "precision": str(precision_of(device)).removeprefix("torch."),
            "cuda_graph": self.is_graphed,
        }


class Supervisor(Checkpoint):
    """Runs the loader's threads and the progress bar, and saves a checkpoint when one is due."""

    def __init__(self, stack: ExitStack, name: str, checkpoint: Path) -> None:
        self.stack, self.name, self.checkpoint = stack, name, checkpoint
        self.saved_at = time.monotonic()

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        self.stack.enter_context(module.loading(trainer.strategy.root_device))
        self.bar = self.stack.enter_context(progress_bar())
        self.task = self.bar.add_task(f"Training {self.name}", total=module.schedule.steps)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self.bar.update(self.task, completed=module.steps_done)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        is_due = time.monotonic() - self.saved_at >= 60 * module.settings.checkpoint_minutes
        # The ranks' clocks differ, and all of them take part in saving.
        goes_on = module.steps_done < module.schedule.steps and not trainer.should_stop
        if goes_on and trainer.strategy.broadcast(is_due):
            trainer.save_checkpoint(self.checkpoint, weights_only=False)
            self.saved_at = time.monotonic()


class WholeCheckpoints(TorchCheckpointIO):
    """Writes checkpoints atomically. Lightning copies from the temporary folder, which NFS can leave half-done."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # Written by Python, which says when the disk is full.
        content = io.BytesIO()
        torch.save(checkpoint, content)
        with atomic_write(Path(path)) as aside:
            aside.write_bytes(content.getbuffer())


def fit(module: FoldModule, device: str, name: str, checkpoint: Path) -> None:
    """Train to the end of the schedule, from `checkpoint` if a killed run left one."""
    train = partial(_run_trainer, device=device, name=name, checkpoint=checkpoint)
    if module.settings.launcher.devices > 1:
        train_in_ranks(train, module, device)
    else:
        # Inside a Slurm job, Lightning would otherwise expect to be one of its ranks.
        train(module, LightningEnvironment())


def _run_trainer(
    module: FoldModule, environment: LightningEnvironment, *, device: str, name: str, checkpoint: Path
) -> None:
    schedule, on_gpu, devices = module.schedule, device == "cuda", module.settings.launcher.devices
    for library in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(library).setLevel(logging.ERROR)
    # PyTorch's own deterministic mode swaps in slow fallbacks, and one of them compiles for minutes.
    torch.backends.cudnn.deterministic = True
    plugins: list[Any] = [environment, WholeCheckpoints()]
    if precision_of(device) == torch.float16:
        # It scales the gradients, which would otherwise underflow.
        plugins.append(MixedPrecision("16-mixed", device, torch.amp.GradScaler(device)))
    if on_gpu and devices > 1:
        plugins.append(SynchronisedNorms())
    # With a GPU the cores only make batches, and OpenMP would start a team of threads for each loader thread.
    with ExitStack() as stack, limited_threads(1 if on_gpu else None), warnings.catch_warnings():
        # Lightning's advice on workers, loggers and checkpoint folders is about choices made here on purpose.
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        trainer = Trainer(
            accelerator=device,
            devices=devices,
            # A network's auxiliary outputs may take no part in the loss.
            strategy=DDPStrategy(find_unused_parameters=True) if devices > 1 else "auto",
            # Ranks draw their own batches, and all validate on the same ones. Lightning's sampler would pad those.
            use_distributed_sampler=False,
            benchmark=False,
            max_epochs=math.ceil(schedule.steps / schedule.round_steps),
            reload_dataloaders_every_n_epochs=1,
            num_sanity_val_steps=0,
            callbacks=[Supervisor(stack, name, checkpoint)],
            plugins=plugins,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        with _plain_failures(module):
            trainer.fit(module, ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True)


@contextmanager
def _plain_failures(module: FoldModule) -> Iterator[None]:
    try:
        yield
    except SIGTERMException:
        # Lightning would exit with status 0, and DVC would record the stage as done.
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as error:
        # Lightning answers Ctrl-C with a silent exit. Any other is a job's, on being requeued.
        if isinstance(error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        sharing = " or `launcher.jobs`" if (module.settings.launcher.jobs or 1) > 1 else ""
        sizes = " or ".join(f"`{name}` (now {size})" for name, size in module.sizes.items())
        raise UserError(
            f"Training ran out of memory. Lower {sizes}{sharing}, or take a smaller network."
        ) from error
