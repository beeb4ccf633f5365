"""Time and peak memory of every command, as whole processes, on synthetic cohorts of any size.

python -m benchmarks.commands DIR patients 6 2000     one 256 px image with a mask for each patient
python -m benchmarks.commands DIR tiles 250000        labelled 50 px images, 125 to a patient

The networks are as small as can be and train for 20 steps, so what is timed is the work around them.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from benchmarks.tiling import measure

TILES_PER_PATIENT = 125
COHORT = "cohort=data/cohort.csv"
SEGMENTER = f"{COHORT} model=unet model.network.width=2 patch=64 steps=20"
CLASSIFIER = (
    f"{COHORT} model=classifier model.network.encoder=test_resnet model.network.weights=random steps=20"
)
COMMANDS = {
    "patients": [
        "import source=tnbc path=images out=data",
        f"check {COHORT} out=check",
        f"split {COHORT}",
        f"tiles {SEGMENTER}",
        f"train {SEGMENTER} out=first",
        f"train {SEGMENTER} seed=1 only_fold=0 out=second",
        f"tune {SEGMENTER} trials=2 only_fold=0 out=search",
        f"predict run=first {COHORT} out=predicted",
        f"evaluate {COHORT} predictions=predicted/cohort.csv task=segmentation out=scored",
        "compare runs=[first,second] out=compared",
        "analyse analysis=groups table=patients.csv value=size group=arm patient=patient_id out=groups",
        "export run=first/models/fold_0 out=exported",
        "convert annotations=images/GT_0/0_1.png out=converted.geojson",
        "init out=study",
    ],
    "tiles": [
        "import source=idc path=images out=data",
        f"check {COHORT} model=classifier out=check",
        f"split {COHORT}",
        f"tiles {CLASSIFIER}",
        f"train {CLASSIFIER} model.flips=false only_fold=0 out=first",
        "predict run=first cohort=first/predictions/cohort.csv out=predicted",
        f"evaluate {COHORT} predictions=predicted/cohort.csv task=classification out=scored",
    ],
}


def nuclei(side: int, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    mask = np.zeros((side, side), np.uint8)
    for x, y in random.integers(side, size=(count, 2)).tolist():
        cv2.circle(mask, (x, y), 12, 255, -1)
    colours = np.where(mask[..., None] > 0, np.uint8([140, 70, 90]), np.uint8([210, 170, 220]))
    return colours + random.integers(16, size=colours.shape, dtype=np.uint8), mask


def save(path: Path, pixels: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), pixels)


def draw_patients(folder: Path, count: int, random: np.random.Generator) -> None:
    for patient in range(count):
        for kind, pixels in zip(("Slide", "GT"), nuclei(256, 20, random), strict=True):
            save(folder / f"images/{kind}_{patient}/{patient}_1.png", pixels)
    columns = {"patient_id": range(count), "arm": np.arange(count) % 2, "size": random.random(count)}
    pd.DataFrame(columns).to_csv(folder / "patients.csv", index=False)


def draw_tiles(folder: Path, count: int, random: np.random.Generator) -> None:
    for tile in range(count):
        path = folder / f"images/{tile // TILES_PER_PATIENT}/{tile % 2}/{tile}.png"
        save(path, nuclei(50, 1 + 2 * (tile % 2), random)[0])


def main(root: Path, kind: str, counts: list[int]) -> None:
    for count in counts:
        folder = root / f"{kind}-{count}"
        {"patients": draw_patients, "tiles": draw_tiles}[kind](folder, count, np.random.default_rng(0))
        for command in map(str.split, COMMANDS[kind]):
            print(f"{count} {kind}, {command[0]}: {measure(folder, *command)}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], list(map(int, sys.argv[3:])))
