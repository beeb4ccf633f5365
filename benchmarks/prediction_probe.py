"""One `lobule predict`, of this version or an earlier one, timed from after its imports. It prints one line of JSON.

python -m benchmarks.prediction_probe onnx|stand-in OVERRIDES...

The stand-in sleeps as an H100 did, one call at a time, and replays scores that its first run keeps in `replayed/`.
"""

import json
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import xxhash

from lobule import api
from lobule.inference import runs

CALL_SECONDS, WINDOW_SECONDS, WINDOW_PIXELS = 0.006, 0.002, 896**2
IMPORTED_ON_THE_WAY = (
    *(
        "lobule.commands.predict",
        "lobule.cli.planning",
        "lobule.tasks.segmentation.task",
        "lobule.tasks.points.task",
    ),
    *("lobule.tasks.classification.task", "pyarrow.parquet", "scipy.sparse.csgraph", "skimage.segmentation"),
    *("joblib", "rasterio.features"),
)

spent: Counter[str] = Counter()
device = threading.Lock()
run_network = onnxruntime.InferenceSession.run


def counted(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with its thread's CPU seconds added up under this name."""

    def call(*arguments: Any) -> Any:
        start = time.thread_time()
        try:
            return function(*arguments)
        finally:
            spent[name] += time.thread_time() - start

    return call


def stand_in(session: Any, outputs: None, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    (pixels,) = inputs.values()
    with device:
        end = time.perf_counter() + CALL_SECONDS + WINDOW_SECONDS * pixels[..., 0].size / WINDOW_PIXELS
        if len(session.get_outputs()[0].shape) == 2:  # A classifier's scores make no work, whatever they are.
            scores = np.tile(np.float32([0.3, 0.7]), (len(pixels), 1))
        else:
            key = f"{session._model_path}{pixels.shape}".encode() + pixels[:, ::29, ::29].tobytes()
            if not (path := Path("replayed", f"{xxhash.xxh3_64_hexdigest(key)}.npy")).exists():
                path.parent.mkdir(exist_ok=True)
                np.save(path, run_network(session, outputs, inputs)[0])
            scores = np.asarray(np.load(path, mmap_mode="r"))
        time.sleep(max(0, end - time.perf_counter()))
    return [scores]


def main(runtime: str, *overrides: str) -> None:
    for module in filter(lambda name: find_spec(name.partition(".")[0]), IMPORTED_ON_THE_WAY):
        import_module(module)
    onnxruntime.InferenceSession.run = counted("network", stand_in if runtime == "stand-in" else run_network)
    if runtime == "stand-in" and find_spec("lobule.jobs.pool"):
        from lobule.inference.runtimes import gpu_sizes, onnx_runtime
        from lobule.jobs.pool import Pool

        runs.onnx_runtime = lambda path: onnx_runtime(path)._replace(sizes=gpu_sizes(80 * 10**9))
        Pool._call = counted("serving", Pool._call)
    start, before = time.perf_counter(), os.times()
    api.predict(*overrides)
    user, system, *children = np.subtract(os.times(), before)[:4].tolist()
    times = {"wall": time.perf_counter() - start, "own": user + system, "workers": sum(children)}
    print(json.dumps(times | spent))


if __name__ == "__main__":
    main(*sys.argv[1:])
