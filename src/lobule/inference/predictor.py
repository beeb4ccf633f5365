"""A run's models as one predictor: batched, and with folds and flipped views averaged on the device."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from shutil import which
from statistics import fmean
from typing import NamedTuple, TypeVar

import numpy as np

from lobule.errors import UserError
from lobule.inference.card import ModelCard
from lobule.inference.runtimes import CPU, Runtime
from lobule.jobs.pool import StaysHere
from lobule.settings import Device
from lobule.tasks.arrays import Array, flipped, library, to_numpy
from lobule.tasks.base import PatchTask

Reduced = TypeVar("Reduced")

# The axes of a batch of pixels that each view reverses.
VIEWS = ((), (1,), (2,), (1, 2))


def choose_device(asked: Device) -> str:
    """The device that the `device` setting stands for on this machine: "cpu" or "cuda"."""
    # Asking PyTorch means importing it, which prediction on a CPU otherwise never does.
    if asked == Device.cpu or (
        asked == Device.auto and not which("nvidia-smi") and not Path("/dev/kfd").exists()
    ):
        return "cpu"
    import torch

    if asked == Device.cuda and not torch.cuda.is_available():
        raise UserError(
            "device=cuda, but PyTorch finds no GPU. Check the driver with nvidia-smi, or use device=cpu."
        )
    return "cuda" if torch.cuda.is_available() else "cpu"


class Predictor:
    """One or more folds of a run, and their flipped views, averaged as a single model.

    It can be sent to a pool's workers. Its networks stay in this process, and answer all of them.

    Args:
        members: Each fold's card, and what runs its network.
        flips: Whether to average four flipped views; None leaves it to the model's settings.
    """

    def __init__(self, members: Sequence[tuple[ModelCard, Runtime]], flips: bool | None = None) -> None:
        card, sizes = members[0][0], members[0][1].sizes
        self.name, self.plan, self.task, self.icc = card.settings.name, card.plan, card.task, card.icc
        # A fold that had no validation patients lacks some.
        chosen = [each.thresholds for each, _ in members]
        keys = dict.fromkeys(key for each in chosen for key in each)
        self.thresholds = {key: fmean(each[key] for each in chosen if key in each) for key in keys}
        averages = self.task.spec.averages
        views = VIEWS if averages and (card.settings.flips if flips is None else flips) else VIEWS[:1]
        # A box detector reports only so many boxes for a window, so its windows are the same on any device.
        self.sizes, self.has_device = sizes if averages else CPU, sizes.pools_images
        ensemble = Ensemble(card, [runtime._replace(sizes=self.sizes) for _, runtime in members], views)
        self._reduced = StaysHere(ensemble.reduced)
        self.patches_at_once = ensemble.batch_size(self.plan.patch, self.plan.patch)

    def scores(self, pixels: np.ndarray, uncertainty: bool = False) -> np.ndarray:
        """The mean (image, channel, ...). `uncertainty` adds a channel: the largest deviation of a class's score."""
        return self.reduced([pixels], uncertainty, to_numpy)

    def reduced(
        self, images: Sequence[np.ndarray], uncertainty: bool, reduce: Callable[[Array], Reduced]
    ) -> Reduced:
        """What `reduce` makes of the scores, while they are still on the device.

        Args:
            images: For each image, a batch of its windows or patches. All are of one size, and scored end to end.
        """
        return self._reduced(images, uncertainty, reduce)


class Request(NamedTuple):
    """Pixels that wait for a batch."""

    pixels: np.ndarray
    uncertainty: bool
    scores: "Future[Array]"


class Ensemble:
    """Runs the folds and views of one model, in batches, for any number of threads.

    A library may round differently for another size of batch, and results must not depend on which images happen to
    meet. So on a CPU each image has batches of its own. On a GPU all share them, padded to one size.
    """

    def __init__(
        self, card: ModelCard, runtimes: Sequence[Runtime], views: Sequence[tuple[int, ...]]
    ) -> None:
        self._name, self._classes = card.settings.name, len(card.plan.class_map.names)
        self._runtimes, self._views, self._sizes = runtimes, views, runtimes[0].sizes
        self._is_dense = not isinstance(card.task, PatchTask)
        self._waiting: list[Request] = []
        self._lock, self._device = threading.Lock(), ThreadPoolExecutor(1)

    def batch_size(self, height: int, width: int) -> int:
        """How many windows of this size go to the network at once."""
        return max(1, self._sizes.batch_pixels // (height * width * len(self._views)))

    def reduced(
        self, images: Sequence[np.ndarray], uncertainty: bool, reduce: Callable[[Array], Reduced]
    ) -> Reduced:
        """As `Predictor.reduced`."""
        size, pools = self.batch_size(*images[0].shape[1:3]), self._sizes.pools_images
        groups = [_joined(images)] if pools else images
        batches = [group[start : start + size] for group in groups for start in range(0, len(group), size)]
        if pools:
            futures = [self._queued(batch, uncertainty) for batch in batches]
            scores = _joined([future.result() for future in futures])
        else:
            scores = _joined([self._mean(batch, uncertainty) for batch in batches])
        # NaN passes no threshold, and so would be taken for background.
        if not math.isfinite(scores.sum()):
            raise UserError(
                f"{self._name} gave scores that are not finite. On a GPU without bfloat16 its numbers may have "
                "overflowed: predict with device=cpu. Otherwise its training diverged: train it with a lower `lr`."
            )
        return reduce(scores)

    def _queued(self, pixels: np.ndarray, uncertainty: bool) -> "Future[Array]":
        request = Request(pixels, uncertainty, Future())
        with self._lock:
            self._waiting.append(request)
        self._device.submit(self._run_waiting)
        return request.scores

    def _run_waiting(self) -> None:
        """Run the oldest request, with as many of its kind as fit in the batch."""
        with self._lock:
            if not self._waiting:
                return
            shape, uncertainty = self._waiting[0].pixels.shape[1:], self._waiting[0].uncertainty
            room, taken, others = self.batch_size(*shape[:2]), list[Request](), list[Request]()
            for each in self._waiting:
                fits = (each.pixels.shape[1:], each.uncertainty) == (shape, uncertainty) and len(
                    each.pixels
                ) <= room
                (taken if fits else others).append(each)
                room -= len(each.pixels) if fits else 0
            self._waiting = others
        try:
            scores = self._mean(_joined([each.pixels for each in taken]), uncertainty, padding=room)
        except Exception as error:
            for each in taken:
                each.scores.set_exception(error)
            return
        for each in taken:
            each.scores.set_result(scores[: len(each.pixels)])
            scores = scores[len(each.pixels) :]

    def _mean(self, pixels: np.ndarray, uncertainty: bool, padding: int = 0) -> Array:
        batch, count = self._runtimes[0].upload(pixels), len(self._runtimes) * len(self._views)
        arrays = library(batch)
        if padding:
            batch = arrays.concatenate([batch, arrays.tile(batch[:1], (padding, 1, 1, 1))])
        total: Array = None
        squares: Array = None
        for scores in self._member_scores(batch):
            total = scores if total is None else total + scores
            if uncertainty:
                squares = scores[:, : self._classes] ** 2 + (0 if squares is None else squares)
        mean = total / count if count > 1 else total
        if squares is None:
            return mean
        variance = arrays.amax(squares / count - mean[:, : self._classes] ** 2, 1)[:, None]
        return arrays.concatenate([mean, variance.clip(min=0) ** 0.5], 1)

    def _member_scores(self, batch: Array) -> Iterator[Array]:
        """The scores of each fold on each view, turned back."""
        views, size = [flipped(batch, axes) for axes in self._views], len(batch)
        is_large = self._is_dense and math.prod(batch.shape[:3]) * len(views) > self._sizes.batch_pixels
        calls = views if is_large else [_joined(views)]
        for runtime in self._runtimes:
            found = map(runtime.scores, calls)
            each_view = (
                scores[start : start + size] for scores in found for start in range(0, len(scores), size)
            )
            for scores, axes in zip(each_view, self._views, strict=True):
                yield flipped(scores, [axis + 1 for axis in axes]) if self._is_dense else scores


def _joined(parts: Sequence[Array]) -> Array:
    return library(parts[0]).concatenate(list(parts)) if len(parts) > 1 else parts[0]
