"""What runs a network, and the sizes of work that suit it."""

import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lobule.settings import PATCH_MULTIPLE
from lobule.tasks.arrays import Array
from lobule.threads import usable_cores

INPUT = "pixels"

# On a CPU, each call at a time has its own working memory. Further cores help with those calls.
MOST_CALLS = 4
# On a block, a larger network keeps two cores busy with one call, and a second call would double its memory.
LARGEST_SMALL_NETWORK_BYTES = 4e6
# A small network has the memory for larger blocks, which waste less on margins.
SMALL_NETWORKS_BLOCK = 1024


class Sizes(NamedTuple):
    """How work is cut up for a device, in the network's pixels. None depends on the number of cores.

    Attributes:
        block: The side of the squares in which a slide is predicted.
        step: A block is trimmed to its tissue by multiples of this.
        batch_pixels: Smaller windows and patches go to the network together, up to this many pixels.
        pools_images: Whether different images share a batch.
    """

    block: int
    step: int
    batch_pixels: int
    pools_images: bool


CPU = Sizes(768, PATCH_MULTIPLE, 2**17, False)


def gpu_sizes(memory_bytes: int) -> Sizes:
    """Large blocks waste less on margins. A coarse step makes few shapes of window, each of which cuDNN must plan."""
    block = 2048 if memory_bytes > 20e9 else 1024
    return Sizes(block, 256, block**2, True)


class Runtime(NamedTuple):
    """A network that is ready to predict. Threads may share it.

    Attributes:
        scores: From uint8 (image, height, width, 3) to scores (image, channel, ...), both on the device.
        upload: Puts an array on the device.
    """

    scores: Callable[[Array], Array]
    upload: Callable[[np.ndarray], Array] = np.asarray
    sizes: Sizes = CPU


def onnx_runtime(path: Path, takes_windows: bool = False) -> Runtime:
    """Open an ONNX file for prediction on the CPU. `takes_windows` says that its inputs are whole blocks of a slide."""
    # A pretrained model's graph reads its weights from the file beside it.
    size = max(each.stat().st_size for each in (path, *path.parent.glob("weights.*")))
    is_small = not takes_windows or size <= LARGEST_SMALL_NETWORK_BYTES
    calls = MOST_CALLS if is_small else min(MOST_CALLS, max(1, usable_cores() // 2))
    onnxruntime, turns = _onnxruntime(), _turns(calls)
    options = onnxruntime.SessionOptions()
    # The threads that call it compute too.
    options.intra_op_num_threads = max(1, usable_cores() - calls + 1)
    options.enable_mem_pattern = False
    options.log_severity_level = 4
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def scores(pixels: np.ndarray) -> np.ndarray:
        with turns:
            return session.run(None, {INPUT: np.ascontiguousarray(pixels)})[0]

    return Runtime(scores, sizes=CPU._replace(block=SMALL_NETWORKS_BLOCK) if is_small else CPU)


@cache
def _turns(calls: int) -> threading.Semaphore:
    """Limits the calls at a time, over all the folds and stages of about one size."""
    return threading.Semaphore(calls)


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
