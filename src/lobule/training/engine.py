"""Lightning's trainer, set up for the hardware at hand and kept quiet."""

import io
import logging
import math
import signal
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.plugins.io import TorchCheckpointIO
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import SIGTERMException
from rich.progress import Progress

from lobule.console import progress_bar
from lobule.errors import UserError
from lobule.files import written_aside
from lobule.training.module import FoldModule
from lobule.training.ranks import train_in_ranks


class StepBar(Callback):
    def __init__(self, bar: Progress, name: str, steps: int) -> None:
        self.bar, self.task = bar, bar.add_task(f"Training {name}", total=steps)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.bar.update(self.task, completed=trainer.global_step)


class WholeCheckpoints(TorchCheckpointIO):
    """Lightning's own go through the temporary folder, and a copy from there to NFS can be left half-done."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # Written by Python, which says when the disk is full.
        content = io.BytesIO()
        torch.save(checkpoint, content)
        with written_aside(Path(path)) as aside:
            aside.write_bytes(content.getbuffer())


def fit(module: FoldModule, device: str, name: str, checkpoint: Path) -> None:
    """Train to the end of the schedule, from `checkpoint` if a killed run left one."""
    train = partial(_train, device=device, name=name, checkpoint=checkpoint)
    if module.settings.launcher.devices > 1:
        train_in_ranks(train, module, device)
    else:
        # Inside a Slurm job, Lightning would otherwise expect to be one of its ranks.
        train(module, LightningEnvironment())


def _train(
    module: FoldModule, environment: LightningEnvironment, *, device: str, name: str, checkpoint: Path
) -> None:
    schedule, on_gpu, devices = module.schedule, device == "cuda", module.settings.launcher.devices
    for library in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with progress_bar() as bar, warnings.catch_warnings():
        # Its advice on workers, loggers and checkpoint folders is about choices made here on purpose.
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        saver = ModelCheckpoint(
            checkpoint.parent, checkpoint.stem, save_on_train_epoch_end=True, enable_version_counter=False
        )
        trainer = Trainer(
            accelerator=device,
            devices=devices,
            # A network's auxiliary outputs may take no part in the loss.
            strategy=DDPStrategy(find_unused_parameters=True) if devices > 1 else "auto",
            sync_batchnorm=on_gpu and devices > 1,
            # Ranks draw their own batches, and all validate on the same ones. Lightning's sampler would pad those.
            use_distributed_sampler=False,
            precision=_mixed_precision() if on_gpu else "32-true",
            deterministic="warn" if on_gpu else None,
            max_epochs=math.ceil(schedule.steps / schedule.round_steps),
            reload_dataloaders_every_n_epochs=1,
            num_sanity_val_steps=0,
            callbacks=[saver, StepBar(bar, name, schedule.steps)],
            plugins=[environment, WholeCheckpoints()],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        try:
            trainer.fit(module, ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True)
        except SIGTERMException:
            # Lightning would exit with status 0, and DVC would record the stage as done.
            raise SystemExit(128 + signal.SIGTERM) from None
        except SystemExit as error:
            # Lightning answers Ctrl-C with a silent exit. Any other is a job's, on being requeued.
            if isinstance(error.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise
        except torch.OutOfMemoryError as error:
            raise UserError("The GPU ran out of memory. Lower `batch_size` or `patch`.") from error


def _mixed_precision() -> Any:
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
