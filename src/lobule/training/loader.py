"""Numbered batches, made ahead of the training loop by threads.

OpenCV and NumPy release the GIL, so threads are enough. Unlike a DataLoader's processes they start at once,
share one cache of decoded tiles, and are safe inside any worker, rank or Slurm job.
"""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cv2
import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import Dataset, default_convert

from lobule.tiles.sampling import PatchSampler
from lobule.training.features import FeatureSampler

BATCHES_AHEAD_PER_THREAD = 2


@dataclass
class Batches:
    """Batch number n is always the same, whichever thread makes it and however often the run was killed."""

    sampler: PatchSampler | FeatureSampler
    size: int
    seed: tuple[int, ...]

    def __getitem__(self, number: int) -> Any:
        """The inputs and their targets, as tensors."""
        return default_convert(self.sampler.batch(self.size, (*self.seed, number)))


class Prefetcher(Dataset):
    """Gives batches 0 to `count` by number. Asking for one starts the threads on those that follow it."""

    def __init__(self, batches: Batches, count: int, pool: "LoaderThreads") -> None:
        self.batches, self.count, self.pool = batches, count, pool
        self.ahead: dict[int, Future[Any]] = {}

    def __getitem__(self, number: int) -> Any:
        if not self.pool.executor:
            return self._make(number)
        for later in range(
            number, min(number + 1 + BATCHES_AHEAD_PER_THREAD * self.pool.threads, self.count)
        ):
            if later not in self.ahead:
                self.ahead[later] = self.pool.executor.submit(self._make, later)
        return self.ahead.pop(number).result()

    def _make(self, number: int) -> Any:
        batch = self.batches[number]
        if self.pool.device.type != "cuda":
            return batch
        # A new thread starts on the first GPU, which may be another rank's.
        with torch.cuda.device(self.pool.device):
            return tree_map(Tensor.pin_memory, batch)


@dataclass(frozen=True)
class LoaderThreads:
    """The threads that serve a fold from its first step to its last. With none, batches are made when asked for."""

    executor: ThreadPoolExecutor | None
    threads: int
    device: torch.device


@contextmanager
def loader_threads(threads: int, device: torch.device) -> Iterator[LoaderThreads]:
    """Start the threads that make batches for `device`, and stop them afterwards."""
    if not threads:
        yield LoaderThreads(None, 0, device)
        return
    executor, opencv_threads = ThreadPoolExecutor(threads, "batches"), cv2.getNumThreads()
    # OpenCV's own pool would have every core spin over each small patch.
    cv2.setNumThreads(1)
    try:
        yield LoaderThreads(executor, threads, device)
    finally:
        executor.shutdown(cancel_futures=True)
        cv2.setNumThreads(opencv_threads)
