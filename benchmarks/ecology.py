"""The speed of `analysis=ecology`, and the error rates of its group tests, on synthetic slides.

    python -m benchmarks.ecology [CELLS]
    python -m benchmarks.ecology studies [SLIDES]

The first times the command on one slide, from its start to its end. The slide has a duct for every 700 cells, and a
fifth of it is invasive, which has to be inferred. It is run at a tenth of the size too, and with almost no cells,
which shows the cost of starting and of writing the report.

The second simulates studies of 12 patients against 12, and prints how often each score differs at p < 0.05. Each kind
of slide is drawn SLIDES times, and 2,000 studies take their patients from those.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely
from scipy.spatial import KDTree

from lobule.analyses.ecology.colocalisation import count_matched, distances_to_ducts, morisita_horn, proximity
from lobule.analyses.statistics import rank_test
from lobule.annotations import shape_table, write_shapes
from lobule.slides.pyramids import write_pyramid

# The picture only backs the map, so it can be coarse.
MPP = 8.0
FIELD_UM, DUCT_RADIUS_UM = 400.0, 110.0
CELLS_PER_FIELD = 560


class Kind(NamedTuple):
    """A kind of simulated slide.

    `aggregated` and `periductal` are the shares of its lymphocytes that lie in four aggregates, and within 30 µm of
    a duct. The others lie anywhere in the stroma. The number and the periductal share vary between patients.
    """

    ducts: int
    aggregated: float = 0.0
    periductal: float = 0.0
    lymphocytes: int = 1000
    side_um: float = 3000.0


STUDIES = {
    "no effect: 40 ducts v 8, random lymphocytes": (Kind(40), Kind(8)),
    "no effect: 40 ducts v 8, aggregates": (Kind(40, 0.7), Kind(8, 0.7)),
    "no effect: 1,000 lymphocytes v 100": (Kind(40), Kind(40, lymphocytes=100)),
    "both 30% periductal: 40 ducts v 8, as dense": (Kind(40, 0.4, 0.3), Kind(8, 0.4, 0.3, side_um=1340)),
    "both 30% periductal: 40 ducts v 8, same area": (Kind(40, 0.4, 0.3), Kind(8, 0.4, 0.3)),
    "the demo's effect: 75% periductal v 10%": (Kind(8, 0.15, 0.75), Kind(8, 0.8, 0.1)),
    "a weaker effect: 30% periductal v none": (Kind(8, 0.4, 0.3), Kind(8, 0.7)),
}


def simulate_slide(rng: np.random.Generator, kind: Kind) -> tuple[float, float, float]:
    """The proximity, Morisita-Horn and count-matched scores of one slide, in which a pixel is a micron."""
    side, count = kind.side_um, round(kind.lymphocytes * rng.lognormal(0, 0.3))
    centres, radii = rng.uniform(0, side, (kind.ducts, 2)), 70 * rng.lognormal(0, 0.35, kind.ducts)
    near, grouped = round(count * kind.periductal * rng.uniform(0.7, 1.1)), round(count * kind.aggregated)
    duct, turn = rng.choice(kind.ducts, near, p=radii / radii.sum()), rng.uniform(0, 2 * np.pi, near)
    rings = (
        centres[duct] + (radii[duct] + rng.uniform(0, 30, near))[:, None] * np.c_[np.cos(turn), np.sin(turn)]
    )
    aggregates = rng.choice(rng.uniform(0, side, (4, 2)), grouped) + rng.normal(0, 80, (grouped, 2))
    xy = np.vstack([rings, aggregates % side, rng.uniform(0, side, (max(count - near - grouped, 0), 2))])
    xy = xy[((xy >= 0) & (xy <= side)).all(axis=1)]
    xy, grid = xy[np.argsort(xy[:, 0])], (np.mgrid[:50, :50].reshape(2, -1).T + 0.5) * side / 50
    ducts = shapely.buffer(shapely.points(centres), radii, quad_segs=4)
    distances = distances_to_ducts(ducts, xy, 1)
    immune = np.bincount(KDTree(centres).query(xy[np.isfinite(distances)])[1], minlength=kind.ducts)
    epithelial = np.ceil(np.pi * radii**2 / 120)
    return (
        proximity(distances, distances_to_ducts(ducts, grid, 1)),
        float(morisita_horn(immune, epithelial)),
        count_matched(immune, epithelial, 1, 0),
    )


def significant_shares(first: np.ndarray, second: np.ndarray, studies: int) -> np.ndarray:
    """For each score, the share of studies of 12 slides from each pool that differ at p < 0.05."""
    rng, found = np.random.default_rng(0), []
    for _ in range(studies):
        a, b = (rng.choice(pool, 12, replace=False).T for pool in (first, second))
        found.append(
            [rank_test([x[np.isfinite(x)], y[np.isfinite(y)]]) < 0.05 for x, y in zip(a, b, strict=True)]
        )
    return np.mean(found, axis=0)


def simulate_studies(slides: int) -> None:
    rng = np.random.default_rng(0)
    kinds = dict.fromkeys(kind for pair in STUDIES.values() for kind in pair)
    pools = {kind: np.array([simulate_slide(rng, kind) for _ in range(slides)]) for kind in kinds}
    print(f"{'':48}" + "".join(f"{name:>22}" for name in ("proximity", "Morisita-Horn", "count-matched")))
    for name, (first, second) in STUDIES.items():
        means = (np.nanmean(pools[kind], axis=0) for kind in (first, second))
        cells = zip(*means, significant_shares(pools[first], pools[second], 2000), strict=True)
        print(f"{name:48}" + "".join(f"{a:8.2f} v {b:.2f}{share:7.1%}" for a, b, share in cells), flush=True)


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


def time_command(cells: int) -> None:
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
    if sys.argv[1:2] == ["studies"]:
        simulate_studies(int(sys.argv[2]) if len(sys.argv) > 2 else 600)
    else:
        time_command(int(sys.argv[1]) if len(sys.argv) > 1 else 2_000_000)
