"""Numbered batches of patches, or of a frozen encoder's features, made ahead of the training loop by threads.

OpenCV and NumPy release the GIL, so threads are enough. Unlike a DataLoader's processes they start at once,
share one cache of decoded tiles, and are safe inside any worker, rank or Slurm job.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import cv2
import numpy as np
import torch
import xxhash
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import Dataset, default_convert

from lobule.console import tracked
from lobule.data.sampling import PatchSampler, centre_weights
from lobule.data.store import PatientTiles
from lobule.files import atomic_write, digest
from lobule.inference.model import Model, autocast
from lobule.settings import Settings
from lobule.threads import usable_cores

# Of the files that keep a frozen encoder's features.
FORMAT_VERSION = 1
# A patient's patches cover their reviewed pixels this many times, each time augmented anew.
COVERS = 4
FEWEST_PATCHES, MOST_PATCHES, MOST_BYTES = 32, 2048, 64 << 20
AT_ONCE = 16

BATCHES_AHEAD_PER_THREAD = 2
# Four threads make batches faster than an H100 trains on them. More only contend for the GIL.
MOST_LOADER_THREADS = 4


class Sampler(Protocol):
    """Makes a batch of inputs and targets, which depends on `seed` alone."""

    def batch(self, size: int, seed: Sequence[int]) -> Any: ...


def seed_fold(seed: int, fold: str) -> tuple[int, int]:
    """Seed PyTorch for a fold's first weights, and return the seed of its batches."""
    own = seed, int(digest(fold)[:8], 16)
    torch.manual_seed(int(digest(own)[:8], 16))
    return own


def loader_count(settings: Settings, device: str) -> int:
    """How many threads make batches. On a CPU the network needs every core, and batches cost little beside it."""
    if settings.workers is not None:
        return settings.workers
    cores = usable_cores() // settings.launcher.devices
    return max(1, min(MOST_LOADER_THREADS, cores - 1)) if device == "cuda" else 0


@dataclass
class FeatureSampler:
    """Draws a frozen encoder's stored features, each as often as `PatchSampler` would draw its patient and class.

    Attributes:
        places: The file number and row of each stored patch.
        cumulative: The running sum of their weights.
    """

    files: list[Path]
    places: np.ndarray
    cumulative: np.ndarray

    def batch(self, size: int, seed: Sequence[int]) -> tuple[list[Tensor], Tensor]:
        """The encoder's levels and the targets of `size` patches, which depend on `seed` alone."""
        draws = np.random.default_rng(seed).random(size) * self.cumulative[-1]
        rows = []
        for file, row in self.places[np.searchsorted(self.cumulative, draws, side="right")].tolist():
            with safe_open(self.files[file], "pt") as stored:
                names = sorted(name for name in stored.keys() if name != "centres")  # noqa: SIM118
                rows.append([stored.get_slice(name)[row] for name in names])
        *levels, targets = map(torch.stack, zip(*rows, strict=True))
        return [level.float() for level in levels], targets


def feature_sampler(
    model: Model, patients: Sequence[PatientTiles], settings: Settings, device: str
) -> FeatureSampler:
    """Encode patches of each patient, unless an earlier fold or run has, and return a sampler of the features."""
    network: Any = model.network
    hasher = xxhash.xxh3_128()
    for value in network.encoder.state_dict().values():
        hasher.update(value.contiguous().numpy().tobytes())
    chosen, plan = model.card.settings, model.card.plan
    encoding = type(network).__name__, network.name, network.options, hasher.hexdigest()
    inputs = chosen.mean, chosen.std, chosen.standardise, plan.patch, vars(settings.augment)
    patients = [tiles for tiles in patients if tiles.class_pixels.any()]
    ends = np.cumsum([len(tiles.places) for tiles in patients])[:-1]
    shares = [part.sum(axis=0) for part in np.split(centre_weights(patients, balanced=True), ends)]
    files, places, weights = [], [], []
    model.to(device).eval()
    for number, tiles in enumerate(tracked(patients, "Encoding patches")):
        key = digest(FORMAT_VERSION, encoding, inputs, tiles.fingerprint)[:16]
        files.append(tiles.path.with_name(f"{tiles.path.stem}.{key}.safetensors"))
        if not files[-1].exists():
            _encode(model, tiles, settings, files[-1])
        with safe_open(files[-1], "np") as stored:
            centres = stored.get_tensor("centres")
        places += [(number, row) for row in range(len(centres))]
        weights += (shares[number][centres] / np.bincount(centres)[centres]).tolist()
    model.cpu().train()
    return FeatureSampler(files, np.array(places), np.cumsum(weights))


@torch.no_grad()
def _encode(model: Model, tiles: PatientTiles, settings: Settings, path: Path) -> None:
    network: Any = model.network
    plan, random = model.card.plan, np.random.default_rng(int(tiles.fingerprint[:8], 16))
    sampler = PatchSampler([tiles], plan.patch, settings.augment, True, model.task.placing(plan))
    covering = math.ceil(COVERS * model.task.covered_pixels(plan, tiles) / plan.patch**2)
    wanted = min(max(covering, FEWEST_PATCHES), MOST_PATCHES)
    parts: list[dict[str, Tensor]] = []
    while len(parts) * AT_ONCE < wanted:
        drawn = [sampler.draw(random) for _ in range(AT_ONCE)]
        pixels, targets = map(np.stack, zip(*(sampler.cut(*each, random) for each in drawn), strict=True))
        with autocast(model.mean.device.type):
            levels = network.encode(model.normalised(torch.from_numpy(pixels).to(model.mean.device)))
        part = {f"level_{n}": level.to("cpu", torch.bfloat16).contiguous() for n, level in enumerate(levels)}
        parts.append(
            part | {"planes": torch.from_numpy(targets), "centres": torch.tensor([d[1] for d in drawn])}
        )
        wanted = min(
            wanted, max(FEWEST_PATCHES, AT_ONCE * MOST_BYTES // sum(v.nbytes for v in part.values()))
        )
    with atomic_write(path) as aside:
        aside.write_bytes(save({name: torch.cat([part[name] for part in parts]) for name in parts[0]}))


@dataclass
class Batches:
    """Training batches by number. Batch n is the same whichever thread makes it, and however often a run was killed."""

    sampler: Sampler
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
