"""What runs a saved network: ONNX Runtime on a CPU, PyTorch on a GPU or for a model with no ONNX graph."""

import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from shutil import which
from typing import Any

import numpy as np

from lobule.errors import UserError
from lobule.inference.card import ONNX, refusing_damage
from lobule.lanes import MOST_LANES, usable_cores
from lobule.settings import Device

INPUT = "pixels"

Runtime = Callable[[np.ndarray], np.ndarray]
"""From uint8 (image, height, width, 3) to scores (image, channel, ...). Threads may share it."""

# PyTorch spreads one call over all cores, or fills the GPU.
_TORCH_TURN = threading.Lock()


def choose_device(asked: Device) -> str:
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


def open_runtime(folder: Path, device: str) -> Runtime:
    if device == "cpu" and (folder / ONNX).exists():
        with refusing_damage(folder):
            return onnx_runtime(folder / ONNX)
    from lobule.inference.model import load_model

    return in_turn(load_model(folder).to(device).batch_scores)


def in_turn(runtime: Runtime) -> Runtime:
    def run(pixels: np.ndarray) -> np.ndarray:
        with _TORCH_TURN:
            return runtime(pixels)

    return run


def onnx_runtime(path: Path) -> Runtime:
    onnxruntime = _onnxruntime()
    options = onnxruntime.SessionOptions()
    # Each lane's own thread computes too.
    options.intra_op_num_threads = max(1, usable_cores() - MOST_LANES + 1)
    options.enable_mem_pattern = False
    options.log_severity_level = 4
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {INPUT: pixels})[0]


@cache
def _onnxruntime() -> Any:
    """With one pool of memory for all models, or each fold of each link in a chain would keep its own."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({"arena_extend_strategy": 0}))
    return onnxruntime
