"""Do proposed regions teach more than random ones? BRCA-M2C's marks stand in for a pathologist's corrections.

python -m benchmarks.loop BRCA_M2C_DIR [SEEDS]

A first model learns site AC. Half of the other sites' patients are then a lab's unannotated slides, and the other half
are scored. Each arm corrects the same number of regions of the same size, merges them, and fine-tunes that model.
"""

import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import shapely

from lobule import api, read_annotations
from lobule.annotations import shape_table, write_geojson
from lobule.cohort.manifest import Entry, read_manifest, write_manifest
from lobule.tables import write_table

REGIONS, REGION_UM = 24, 64
# The network of breast_nuclei, from ImageNet's weights: the pretrained models have seen these patients.
RECIPE = (
    "model=breast_nuclei",
    "model.task=points",
    "model.flips=false",
    "set_aside=0",
    "threshold=0.21",
    "steps=200",
)
CLASSES = "classes=[lymphocyte,epithelial,stromal]"


def correct(proposals: Path, truth: dict[str, Entry]) -> int:
    """Replace the predictions in every region by the true cells, as QuPath's user would. Returns how many those are."""
    cells = 0
    for slide, regions in pd.read_csv(proposals / "regions.csv").groupby("slide_id"):
        squares = shapely.box(regions.x, regions.y, regions.x + regions.width, regions.y + regions.height)
        marks = read_annotations(truth[slide].annotations).shapes
        marks = marks[shapely.intersects(marks["geometry"].to_numpy(), shapely.union_all(squares))]
        write_geojson(
            proposals / regions["file"].iloc[0],
            pd.concat([shape_table(squares, "ROI", origin="drawn"), marks]),
        )
        cells += len(marks)
    return cells


def main(folder: Path, seeds: int) -> None:
    cohort = read_manifest(api.import_cohort(source="brca_m2c", path=folder))
    truth = {entry.slide_id: entry for entry in cohort.entries}
    others = sorted({entry.patient_id for entry in cohort.entries if entry.site != "AC"})
    unannotated, scored = set(others[::2]), set(others[1::2])
    rows = [
        replace(e, split=None, annotations=() if e.patient_id in unannotated else e.annotations)
        for e in truth.values()
    ]
    write_manifest(lab := Path("data/lab/cohort.csv"), rows)
    folds = pd.DataFrame({"patient_id": list(cohort.patients)})
    write_table(
        splits := lab.with_name("folds.csv"),
        folds.assign(fold=(~folds["patient_id"].isin(scored)).astype(int)),
    )
    shared = *RECIPE, CLASSES, f"splits={splits}", "only_fold=0"
    first, runs = api.train(*shared, cohort=lab, lr=0.006, out="runs/first"), []
    for seed in range(seeds):
        for arm, (uncertain, random) in {"proposed": (REGIONS, 0), "random": (0, REGIONS)}.items():
            name = f"{arm}_{seed}"
            if not (merged := Path("data", name, "cohort.csv")).exists():
                given = {"regions": uncertain, "random_regions": random, "region_um": REGION_UM, "seed": seed}
                proposals = api.propose(run=first, cohort=lab, out=f"proposals/{name}", **given)
                print(f"{name}: {correct(proposals, truth)} cells were marked")
                api.merge(proposals=proposals, out=merged.parent)
            runs.append(
                api.train(*shared, cohort=merged, start_from=first, lr=0.004, seed=seed, out=f"runs/{name}")
            )
    for proposed, random in zip(runs[::2], runs[1::2], strict=True):
        api.compare(runs=[first, random, proposed])


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 3)
