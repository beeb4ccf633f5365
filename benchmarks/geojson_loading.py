"""Time and memory to load a synthetic QuPath export of cells, each with a nucleus and measurements.

python benchmarks/geojson_loading.py [--cells N] [--vertices N] [--measurements N]
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import orjson

from lobule.annotations import read_annotations

CLASSES = ("Tumor", "Stroma", "Immune cells")


def write_cells(path: Path, cells: int, vertices: int, measurements: int) -> None:
    rng = np.random.default_rng(0)
    angles = np.linspace(0, 2 * np.pi, vertices, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    names = [f"Nucleus: Measurement {number}" for number in range(measurements)]
    with path.open("wb") as stream:
        stream.write(b'{"type":"FeatureCollection","features":[')
        for start in range(0, cells, 10_000):
            count = min(10_000, cells - start)
            centres = rng.uniform(0, 100_000, (count, 1, 2))
            rays = (circle * rng.uniform(0.8, 1.2, (count, vertices, 1)))[:, [*range(vertices), 0]]
            outlines, nuclei = (
                np.ascontiguousarray((centres + radius * rays).round(2)[:, None]) for radius in (20, 10)
            )
            values = rng.random((count, measurements)).tolist()
            features = [
                {
                    "type": "Feature",
                    "id": str(uuid.UUID(int=start + row)),
                    "geometry": {"type": "Polygon", "coordinates": outlines[row]},
                    "nucleusGeometry": {"type": "Polygon", "coordinates": nuclei[row]},
                    "properties": {
                        "objectType": "cell",
                        "classification": {"name": CLASSES[row % 3], "color": [200, 0, 0]},
                        "measurements": dict(zip(names, values[row], strict=True)),
                    },
                }
                for row in range(count)
            ]
            stream.write(b"," * bool(start) + orjson.dumps(features, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1])
        stream.write(b"]}")


def load(path: Path) -> str:
    wall, cpu = time.perf_counter(), time.process_time()
    annotations = read_annotations(path)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB
    return (
        f"{len(annotations):,} cells from {path.stat().st_size / 1e9:.2f} GB: "
        f"{wall:.1f} s, {cpu:.1f} s of CPU, peak memory {peak / 1e9:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=1_000_000)
    parser.add_argument("--vertices", type=int, default=16, help="in each of a cell's two outlines")
    parser.add_argument("--measurements", type=int, default=8)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "cells.geojson"
        write_cells(path, options.cells, options.vertices, options.measurements)
        # A fresh process, so that the peak is the reader's alone.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(load, path).result())


if __name__ == "__main__":
    main()
