"""One `lobule predict` of any version, timed from after its imports and settings. It prints one line of JSON.

python -m benchmarks.prediction_probe onnx|stand-in|free OVERRIDES...

The stand-in sleeps as an H100 did, one call at a time, and replays scores that its first run keeps in `replayed/`.
The free network replays them at once, on the CPU.
"""

import json
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import xxhash

from lobule import api
from lobule.commands import predict
from lobule.inference import job

CALL_SECONDS, WINDOW_SECONDS, WINDOW_PIXELS = 0.006, 0.002, 896**2
IMPORTED_ON_THE_WAY = (
    *("joblib", "pyarrow.parquet", "scipy.sparse.csgraph"),
    *("lobule.tasks.segmentation", "lobule.tasks.points", "lobule.tasks.classification"),
    *("lobule.tasks.segmentation.task", "lobule.tasks.points.task", "lobule.tasks.classification.task"),
    *("skimage.segmentation", "rasterio.features"),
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


def replayed(session: Any, outputs: None, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    (pixels,) = inputs.values()
    if "classifier" in str(session._model_path):  # Its scores make no work, whatever they are.
        return [np.tile(np.float32([0.3, 0.7]), (len(pixels), 1))]
    key = f"{session._model_path}{pixels.shape}".encode() + pixels[:, ::29, ::29].tobytes()
    if not (path := Path("replayed", f"{xxhash.xxh3_64_hexdigest(key)}.npy")).exists():
        path.parent.mkdir(exist_ok=True)
        np.save(path, run_network(session, outputs, inputs)[0])
    return [np.asarray(np.load(path, mmap_mode="r"))]


def stand_in(session: Any, outputs: None, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    with device:
        end = time.perf_counter() + CALL_SECONDS + WINDOW_SECONDS * inputs["pixels"].size / 3 / WINDOW_PIXELS
        scores = replayed(session, outputs, inputs)
        time.sleep(max(0, end - time.perf_counter()))
    return scores


def reported(run: Callable[[Any], Path], settings: Any) -> None:
    start, before = time.perf_counter(), os.times()
    run(settings)
    user, system, *children = np.subtract(os.times(), before)[:4].tolist()
    times = {"wall": time.perf_counter() - start, "own": user + system, "workers": sum(children)}
    print(json.dumps(times | spent))


def main(runtime: str, *overrides: str) -> None:
    for module in IMPORTED_ON_THE_WAY:
        with suppress(ImportError):  # Versions differ in their modules.
            import_module(module)
    network = {"onnx": run_network, "stand-in": stand_in, "free": replayed}[runtime]
    onnxruntime.InferenceSession.run = counted("network", network)
    if runtime == "stand-in" and find_spec("lobule.jobs.pool"):
        from lobule.inference.runs import open_runtime
        from lobule.inference.runtimes import gpu_sizes
        from lobule.jobs.pool import Pool

        job.open_runtime = lambda *where: open_runtime(*where)._replace(sizes=gpu_sizes(80 * 10**9))
        Pool._call = counted("serving", Pool._call)
    predict.run = partial(reported, predict.run)
    api.predict(*overrides)


if __name__ == "__main__":
    main(*sys.argv[1:])
