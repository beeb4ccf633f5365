"""`lobule analyse analysis=ecology` on one synthetic slide, from the command's start to its end.

    python -m benchmarks.ecology [CELLS]

The slide has a duct for every 700 cells, and a fifth of it is invasive, which has to be inferred. It is run at a
tenth of the size too, and with almost no cells, which shows the cost of starting and of writing the report.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from lobule.annotations import shape_table, write_shapes
from lobule.slides.pyramids import write_pyramid

# The picture only backs the map, so it can be coarse.
MPP = 8.0
FIELD_UM, DUCT_RADIUS_UM = 400.0, 110.0
CELLS_PER_FIELD = 560


def write_slide(folder: Path, cells: int) -> int:
    rng, across = np.random.default_rng(0), int(np.ceil((cells / CELLS_PER_FIELD) ** 0.5))
    side = across * FIELD_UM
    centres = (np.mgrid[:across, :across].reshape(2, -1).T + 0.5) * FIELD_UM
    centres = centres[centres[:, 0] < 0.8 * side]
    centres += rng.uniform(-60, 60, centres.shape)
    turn, reach = (
        rng.uniform(0, 2 * np.pi, cells * 2 // 5),
        DUCT_RADIUS_UM * rng.random(cells * 2 // 5) ** 0.5,
    )
    in_situ = rng.choice(centres, len(turn)) + reach[:, None] * np.c_[np.cos(turn), np.sin(turn)]
    invasive = rng.uniform((0.8 * side, 0), side, (cells * 3 // 20, 2))
    others = rng.uniform(0, side, (cells - len(in_situ) - len(invasive), 2))
    labels = ["tissue"] + ["duct"] * len(centres) + ["epithelial"] * (len(in_situ) + len(invasive))
    labels += rng.choice(["lymphocyte", "stromal", "epithelial"], len(others), p=[0.45, 0.5, 0.05]).tolist()
    geometries = [
        [shapely.segmentize(shapely.box(0, 0, side / MPP, side / MPP), 1)],
        shapely.buffer(shapely.points(centres / MPP), DUCT_RADIUS_UM / MPP, quad_segs=32),
        shapely.points(np.vstack([in_situ, invasive, others]) / MPP),
    ]
    write_shapes(
        folder / "slide.parquet", shape_table(np.concatenate(geometries), labels, origin="predicted")
    )
    write_pyramid(
        folder / "slide.tif", np.full((int(side / MPP),) * 2 + (3,), (225, 160, 200), np.uint8), MPP
    )
    row = {
        "patient_id": "P1",
        "image": "slide.tif",
        "annotations": "slide.parquet",
        "mpp": MPP,
        "synthetic": "true",
    }
    pd.DataFrame([row]).to_csv(folder / "cohort.csv", index=False)
    return len(centres)


def main(cells: int) -> None:
    print(f"{'cells':>10}{'ducts':>7}{'wall s':>8}{'CPU s':>8}{'peak MB':>9}{'invasive':>10}")
    for size in (5000, cells // 10, cells):
        with tempfile.TemporaryDirectory() as name:
            ducts = write_slide(Path(name), size)
            command = ["-m", "lobule", "analyse", "analysis=ecology", "cohort=cohort.csv", "out=out"]
            before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
            subprocess.run([sys.executable, *command], cwd=name, check=True, stdout=subprocess.DEVNULL)
            wall, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
            cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
            slide = pd.read_csv(Path(name) / "out" / "slides.csv").iloc[0]
            share = slide["invasive_mm2"] / (slide["invasive_mm2"] + slide["analysed_mm2"])
            print(
                f"{size:10,}{ducts:7}{wall:8.1f}{cpu:8.1f}{after.ru_maxrss / 1024:9.0f}{share:10.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2_000_000)
