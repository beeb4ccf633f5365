"""One fold's batches shared among the devices of one machine, by Lightning's DDP.

The fold's own process is rank 0. It alone reports, saves and goes on to score, so no patient is counted twice.
"""

import os
import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle
import torch
from pytorch_lightning.plugins import LayerSync
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import distributed, nn

from lobule.errors import UserError
from lobule.jobs.shares import limited_threads
from lobule.jobs.worker import Worker

Train = Callable[[Any, LightningEnvironment], None]
"""Trains a `FoldModule` as one rank."""
EXPLANATION_SECONDS = 2


class Rank(LightningEnvironment):
    """Tells Lightning that the processes exist. It would otherwise start them by running the script again."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number
        self.set_global_rank(number)

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self.number


class SynchronisedNorms(LayerSync):
    """Makes batch normalisation use the statistics of all ranks' patches, and changes nothing else.

    PyTorch's own conversion replaces any subclass of a batch norm by a plain one, which drops the activation that
    timm keeps inside its layers. Subclasses that we don't know stay as they are.
    """

    def apply(self, model: nn.Module) -> nn.Module:
        from timm.layers import BatchNormAct2d, convert_sync_batchnorm

        known = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, BatchNormAct2d
        for parent in list(model.modules()):
            for name, layer in list(parent.named_children()):
                if type(layer) in known:
                    setattr(parent, name, convert_sync_batchnorm(layer))
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        """Outside training the converted layers compute the same, and their weights have the same names."""
        return model


def train_in_ranks(train: Train, module: Any, device: str) -> None:
    """Train with `launcher.devices` ranks, of which this process is the first."""
    count = module.settings.launcher.devices
    threads = max(1, torch.get_num_threads() // count)
    on_round, module.on_round = module.on_round, lambda curves: None
    # As bytes, so that each rank has weights of its own.
    copy, module.on_round = cloudpickle.dumps(module), on_round
    with TemporaryDirectory() as folder, ExitStack() as stack:
        as_rank = partial(_train_as_rank, train, device, Path(folder) / "meeting")
        others = []
        for number in range(1, count):
            others.append(Worker(threads))
            stack.callback(others[-1].stop)
            others[-1].begin(lambda number=number: as_rank(pickle.loads(copy), number))  # type: ignore[misc]
        try:
            with limited_threads(threads):
                as_rank(module, 0)
        except RuntimeError as error:
            # Here another rank's failure shows only as a broken connection.
            ended = [other.outcome() for other in others if other.connection.poll(EXPLANATION_SECONDS)]
            raise next((each for each in ended if isinstance(each, UserError)), error) from None


def _train_as_rank(train: Train, device: str, meeting: Path, module: Any, number: int) -> None:
    count, whole = module.settings.launcher.devices, module.train_batches
    module.train_batches = replace(whole, size=whole.size // count, seed=(*whole.seed, number + 1))
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # By a file, so that no port is opened to the network or fought over by two folds.
    store = distributed.FileStore(str(meeting), count)
    backend = distributed.get_default_backend_for_device(device)
    distributed.init_process_group(backend, store=store, rank=number, world_size=count)
    try:
        train(module, Rank(number))
    finally:
        distributed.destroy_process_group()
