"""CPU time and inertia of K-means with 2 to 5 clusters, beside scikit-learn's with ten starts on all pixels.

OMP_NUM_THREADS=1 python -m benchmarks.inertia [--cores 7] [--slides 1] [--demo FOLDER]
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from PIL import Image
from sklearn.cluster import KMeans

from lobule.analyses.inertia import CLUSTER_COUNTS, InertiaSettings
from lobule.analyses.inertia.measuring import (
    COMPARTMENTS,
    KMEANS_ITERATIONS,
    KMEANS_STARTS,
    ColourCounts,
    measure_inertia,
    pixel_grid,
    tile_maps,
)
from lobule.annotations import shape_table, write_shapes
from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.manifest import Entry, read_manifest
from lobule.demo import ensure_manifest, generate_cohort
from lobule.slides.pyramids import write_pyramid

NKI = Path(os.environ.get("LOBULE_TEST_DATA", "../shared/data")) / "nki_epithelium_stroma"
SETTINGS = InertiaSettings(analysis="inertia")


def timed(job: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return job(), time.process_time() - start


def ours(pixels: np.ndarray) -> list[float]:
    colours = ColourCounts.of(pixels)
    return [colours.cluster(k).inertia for k in CLUSTER_COUNTS]


def theirs(pixels: np.ndarray) -> list[float]:
    fits = (
        KMeans(k, n_init=KMEANS_STARTS, max_iter=KMEANS_ITERATIONS, random_state=0) for k in CLUSTER_COUNTS
    )
    return [fit.fit(pixels.astype(float)).inertia_ for fit in fits]


def real_compartments(cores: int) -> Iterator[np.ndarray]:
    for path in sorted((NKI / "images").glob("*.jpg"))[:cores]:
        mask = np.array(Image.open(NKI / "masks" / path.name.removeprefix("0.")), int)
        redness, rgb = mask[..., 0] - mask[..., 1], np.array(Image.open(path))
        yield from (rgb[redness > 100], rgb[redness < -100])


def demo_compartments(cases: list[Case]) -> Iterator[np.ndarray]:
    for case in cases:
        grid = pixel_grid(case, SETTINGS)
        classes, rgb = tile_maps(case, SETTINGS)[1].under(grid), case.slide.read_window(grid)
        yield from (rgb[classes == index] for index in COMPARTMENTS.values())


def compare(name: str, compartments: list[np.ndarray]) -> None:
    (found, fast), (expected, slow) = (
        timed(partial(list, map(each, compartments))) for each in (ours, theirs)
    )
    errors = np.array(found) / expected - 1
    print(
        f"{name}, {sum(map(len, compartments)):,} pixels: {fast:.2f} s, scikit-learn {slow:.1f} s, "
        f"{slow / fast:.0f}x; inertia {errors.min():+.2%} to {errors.max():+.2%}"
    )


def repeated(case: Case, copies: int, folder: Path) -> Case:
    """A slide of that many copies side by side."""
    slide, shapes = case.slide, case.annotations.shapes
    image, annotations = folder / f"{copies}.tif", folder / f"{copies}.parquet"
    write_pyramid(image, np.tile(slide.read(0, 0, slide.width, slide.height), (1, copies, 1)), slide.mpp)
    moved = [
        shapely.transform(shapes["geometry"].to_numpy(), partial(np.add, (copy * slide.width, 0)))
        for copy in range(copies)
    ]
    write_shapes(
        annotations, shape_table(np.concatenate(moved), list(shapes["label"]) * copies, origin="drawn")
    )
    return Case(Entry("p", "s", image, (annotations,)), ReadOptions())


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--cores", type=int, default=7)
    parser.add_argument("--slides", type=int, default=1)
    parser.add_argument("--demo", type=Path)
    given = parser.parse_args()
    for each in (ours, theirs):
        each(np.random.default_rng(0).integers(0, 256, (100, 3)))
    if given.cores:
        compare(f"{given.cores} NKI cores", list(real_compartments(given.cores)))
    with tempfile.TemporaryDirectory() as scratch:
        demo = given.demo or generate_cohort(Path(scratch) / "demo", patients=given.slides).parent
        entries = read_manifest(ensure_manifest(demo, "compartments")).entries[: given.slides]
        cases = [Case(entry, ReadOptions()) for entry in entries]
        compare(f"{len(cases)} synthetic slides", list(demo_compartments(cases)))
        for copies in (2, 20):
            found, seconds = timed(
                partial(measure_inertia, repeated(cases[0], copies, Path(scratch)), SETTINGS)
            )
            print(f"From the files, a slide of {found.pixels:,} pixels: {seconds:.2f} s")


if __name__ == "__main__":
    main()
