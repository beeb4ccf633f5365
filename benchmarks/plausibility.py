"""How many planted faults the alignment check finds, and how many clean files it refuses.

    python benchmarks/plausibility.py DATA_FOLDER WORK_FOLDER [tuning|held-out]

DATA_FOLDER holds tnbc/, brca_m2c/ and nki_epithelium_stroma/. The thresholds were chosen on the `tuning` images, and
`held-out` is for reporting. Each fault is planted in one file at a time among clean ones, and then in all files at
once. It counts as found only if the message names the right mistake. To stand for sets of small tiles, which have
little evidence in each file, the clean images are also cut into squares.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from PIL import Image

from lobule import api
from lobule.annotations import Annotations, ClassMap, shape_table
from lobule.annotations.geometry import polygon_parts
from lobule.cohort.alignment import measure_alignment
from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.checks import Problem
from lobule.cohort.manifest import Entry, read_manifest
from lobule.cohort.plausibility import Measured, alignment_problems
from lobule.demo import MANIFESTS, ensure_manifest

PUBLIC = {"tnbc": "tnbc", "brca_m2c": "brca_m2c", "nki": "nki_epithelium_stroma"}
# The first half of these sets' patients is for tuning. Everything else is held out.
TUNING = ("tnbc", "brca_m2c", "demo cohort", "demo cells", "demo tissue", "demo lobules")
MOST_DEMO_IMAGES, TILE_SIDE, TILES_PER_IMAGE = 6, 128, 9

# The words that the message must have, and where the mistake puts (x, y) on an image of w by h pixels.
MOVES: dict[str, Callable] = {
    "flipped left to right": lambda x, y, w, h: (w - x, y),
    "flipped top to bottom": lambda x, y, w, h: (x, h - y),
    "180 degrees": lambda x, y, w, h: (w - x, h - y),
    "90 degrees clockwise": lambda x, y, w, h: (h - y, x),
    "x and y swapped": lambda x, y, w, h: (y, x),
    "1/2 of": lambda x, y, w, h: (x / 2, y / 2),
    "1/4 of": lambda x, y, w, h: (x / 4, y / 4),
}


def cohorts(data: Path, work: Path, side: str) -> Iterator[tuple[str, list[Entry]]]:
    manifests = {name: work / name / "cohort.csv" for name in PUBLIC}
    for name, folder in PUBLIC.items():
        if not manifests[name].exists():
            api.import_cohort(source=name, path=data / folder, out=work / name)
    manifests |= {f"demo {name}": ensure_manifest(work / "demo", name) for name in MANIFESTS}
    for name, manifest in manifests.items():
        patients = list(read_manifest(manifest).patients.values())
        cut = len(patients) // 2 if name in TUNING or name.startswith("demo") else 0
        chosen = patients[cut:] if side == "held-out" else patients[:cut] if name in TUNING else []
        if entries := [entry for own in chosen for entry in own]:
            yield name, entries[:MOST_DEMO_IMAGES] if name.startswith("demo") else entries


def measured(entry: Entry, annotations: Annotations, shapes: pd.DataFrame) -> Measured:
    """As if the row's files held these shapes."""
    case = Case(entry, ReadOptions())
    vars(case)["annotations"] = replace(annotations, shapes=shapes)
    return entry, measure_alignment(case)


def moved(case: Case, move: Callable) -> Measured:
    size, shapes = (case.slide.width, case.slide.height), case.annotations.shapes
    geometries = shapely.transform(
        shapes["geometry"].to_numpy(), lambda xy: np.column_stack(move(*xy.T, *size))
    )
    return measured(case.entry, case.annotations, shapes.assign(geometry=geometries))


def inverted(case: Case) -> Measured:
    marked = shapely.union_all(case.annotations.shapes["geometry"].to_numpy())
    rest, _ = polygon_parts(shapely.box(*case.extent.corners) - marked)
    return measured(case.entry, case.annotations, shape_table(rest, "foreground", origin="drawn"))


def tiles(case: Case, folder: Path) -> Iterator[Measured]:
    shapes = case.annotations.shapes
    blocks = [block for *_, block in case.extent.window(1).blocks(TILE_SIDE)]
    for number in np.random.default_rng(0).permutation(len(blocks))[:TILES_PER_IMAGE]:
        block, path = blocks[number], folder / f"{case.entry.slide_id}-{number}.png"
        Image.fromarray(case.slide.read_window(block)).save(path, compress_level=1)
        near = shapes[shapely.intersects(shapes["geometry"].to_numpy(), shapely.box(*block.corners))]
        parts, owners = shapely.get_parts(
            shapely.intersection(near["geometry"].to_numpy(), shapely.box(*block.corners)), return_index=True
        )
        own = near.iloc[owners].assign(geometry=shapely.transform(parts, lambda xy, at=block[:2]: xy - at))
        entry = replace(case.entry, slide_id=path.stem, image=path, mpp=case.slide.mpp)
        yield measured(entry, case.annotations, own)


def judged(rows: list[Measured]) -> list[Problem]:
    return alignment_problems(Path("cohort.csv"), rows, ClassMap.build(["foreground"]), "auto")


def found(words: str, faulty: list[Measured], clean: list[Measured]) -> tuple[int, bool]:
    """How many files are found when each is the only faulty one, and whether a cohort of them all is refused."""
    alone = 0
    for number, row in enumerate(faulty):
        problems = judged([*clean[:number], row, *clean[number + 1 :]])
        alone += any(each.slide_id == row[0].slide_id and words in each.message for each in problems)
    return alone, any(words in problem.message for problem in judged(faulty))


def main(data: Path, work: Path, side: str) -> None:
    print("| Set | Clean files flagged | Clean tiles | Moved files found | Cohorts | Inverted | Mispaired |")
    print("|---" * 7 + "|")
    for name, entries in cohorts(data, work, side):
        cases = [Case(entry, ReadOptions()) for entry in entries]
        clean = [(case.entry, measure_alignment(case)) for case in cases]
        (folder := work / "tiles" / name).mkdir(parents=True, exist_ok=True)
        small = [row for case in cases for row in tiles(case, folder)]
        results = [found(words, [moved(c, move) for c in cases], clean) for words, move in MOVES.items()]
        files, whole = np.sum(results, axis=0)
        inverse = (
            f"{found('inverted', list(map(inverted, cases)), clean)[0]} of {len(cases)}"
            if name == "tnbc"
            else ""
        )
        others = [case.annotations for case in cases[1:] + cases[:1]]
        strangers = [measured(c.entry, other, other.shapes) for c, other in zip(cases, others, strict=True)]
        cells = [
            name,
            f"{len(judged(clean))} of {len(clean)}",
            f"{len(judged(small))} of {len(small)}",
            f"{files} of {len(MOVES) * len(cases)}",
            f"{whole} of {len(MOVES)}",
            inverse,
            f"{found('follow nothing', strangers, clean)[0]} of {len(cases)}",
        ]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3] if len(sys.argv) > 3 else "held-out")
