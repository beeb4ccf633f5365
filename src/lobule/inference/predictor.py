"""Running a run's models, by ONNX Runtime or PyTorch, with folds and flipped views averaged."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from shutil import which
from statistics import fmean
from typing import Any

import numpy as np

from lobule.errors import UserError
from lobule.inference.card import ModelCard
from lobule.settings import Device
from lobule.tasks.base import PatchTask
from lobule.threads import MOST_THREADS, usable_cores

INPUT = "pixels"

Runtime = Callable[[np.ndarray], np.ndarray]
"""From uint8 (image, height, width, 3) to scores (image, channel, ...). Threads may share it."""

# PyTorch spreads one call over all cores, or fills the GPU.
_TORCH_TURN = threading.Lock()

VIEWS = ((1, 1), (-1, 1), (1, -1), (-1, -1))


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


def in_turn(runtime: Runtime) -> Runtime:
    """Make a PyTorch runtime safe for threads, by letting one call run at a time."""

    def run(pixels: np.ndarray) -> np.ndarray:
        with _TORCH_TURN:
            return runtime(pixels)

    return run


def onnx_runtime(path: Path) -> Runtime:
    """Open an ONNX file for prediction on the CPU."""
    onnxruntime = _onnxruntime()
    options = onnxruntime.SessionOptions()
    # The threads that call it compute too.
    options.intra_op_num_threads = max(1, usable_cores() - MOST_THREADS + 1)
    options.enable_mem_pattern = False
    options.log_severity_level = 4
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {INPUT: pixels})[0]


@cache
def _onnxruntime() -> Any:
    """The library, set to share one pool of memory. Otherwise each fold of each stage would keep its own."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({"arena_extend_strategy": 0}))
    return onnxruntime


class Predictor:
    """One or more folds of a run, and their flipped views, averaged as a single model.

    Args:
        members: Each fold's card, and what runs its network.
        flips: Whether to average four flipped views; None leaves it to the model's settings.
    """

    def __init__(self, members: Sequence[tuple[ModelCard, Runtime]], flips: bool | None = None) -> None:
        card = members[0][0]
        self.name, self.plan, self.task, self.icc = card.settings.name, card.plan, card.task, card.icc
        # A fold that had no validation patients lacks some.
        chosen = [each.thresholds for each, _ in members]
        keys = dict.fromkeys(key for each in chosen for key in each)
        self.thresholds = {key: fmean(each[key] for each in chosen if key in each) for key in keys}
        self.runtimes = [partial(_finite_scores, self.name, runtime) for _, runtime in members]
        flipped = self.task.spec.averages and (card.settings.flips if flips is None else flips)
        self.views = VIEWS if flipped else VIEWS[:1]

    @property
    def ensemble_size(self) -> int:
        """How many predictions are averaged."""
        return len(self.runtimes) * len(self.views)

    def scores(self, pixels: np.ndarray, uncertainty: bool = False) -> np.ndarray:
        """The mean (image, channel, ...). `uncertainty` adds a channel: the largest deviation of a class's score."""
        if self.ensemble_size == 1 and not uncertainty:
            return self.runtimes[0](np.ascontiguousarray(pixels))
        classes = len(self.plan.class_map.names)
        total, squares = np.zeros(1, np.float32), np.zeros(1, np.float32)
        for scores in self._member_scores(pixels):
            total = total + scores
            squares = squares + scores[:, :classes] ** 2 if uncertainty else squares
        mean = total / self.ensemble_size
        if not uncertainty:
            return mean
        variance = (squares / self.ensemble_size - mean[:, :classes] ** 2).max(axis=1, keepdims=True)
        return np.concatenate([mean, np.sqrt(variance.clip(min=0))], axis=1)

    def _member_scores(self, pixels: np.ndarray) -> Iterator[np.ndarray]:
        views = [pixels[:, ::down, ::across] for down, across in self.views]
        for runtime in self.runtimes:
            if isinstance(self.task, PatchTask):
                yield from np.split(runtime(np.concatenate(views)), len(views))
                continue
            for view, (down, across) in zip(views, self.views, strict=True):
                yield runtime(np.ascontiguousarray(view))[..., ::down, ::across]


def _finite_scores(name: str, runtime: Runtime, pixels: np.ndarray) -> np.ndarray:
    """Refuse scores of NaN, which pass no threshold and so would be taken for background."""
    scores = runtime(pixels)
    if not np.isfinite(scores.sum()):
        raise UserError(
            f"{name} gave scores that are not finite. On a GPU without bfloat16 its numbers may have overflowed: "
            "predict with device=cpu. Otherwise its training diverged: train it with a lower `lr`."
        )
    return scores
