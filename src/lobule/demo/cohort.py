"""Write a synthetic cohort as a user would hand one over, with its ground truth beside it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd

from lobule.annotations import write_geojson, write_shapes
from lobule.demo.clinical import PLANTED, Patient, draw_patient
from lobule.demo.section import cut_section, photograph
from lobule.demo.truth import annotation_shapes, cell_shapes, nucleus_shapes, structure_shapes
from lobule.errors import UserError
from lobule.files import write_json, written_aside
from lobule.slides import write_pyramid
from lobule.tables import write_table

TRUTH_VERSION = 1
LIMITS = {"seed": (0, 2**32 - 1), "patients": (1, 999), "side_um": (448, 2048), "mpp": (0.25, 2)}
LARGEST_SIDE_PX = 4096
THREADS = 2


def generate_cohort(
    out: Path, *, seed: int = 0, patients: int = 24, side_um: float = 1024.0, mpp: float = 0.5
) -> Path:
    """Fill the absent or empty folder `out`, and return its manifest.

    A patient's files depend on the seed, the side and the pixel size, but not on how many patients there are.
    """
    settings = {"seed": seed, "patients": patients, "side_um": float(side_um), "mpp": float(mpp)}
    _check(out, settings)
    side_um = round(side_um / mpp) * mpp
    people = [draw_patient(seed, index) for index in range(patients)]
    with written_aside(out.resolve()) as folder, ThreadPoolExecutor(THREADS) as pool:
        for name in ("slides", "annotations", "truth"):
            (folder / name).mkdir(parents=True)

        def write(index: int, number: int) -> dict[str, str]:
            rng = np.random.default_rng([seed, 2, index, number])
            return _write_slide(folder, rng, people[index], number, side_um, mpp)

        slides = [
            (index, number + 1) for index, person in enumerate(people) for number in range(person.slides)
        ]
        manifest = list(pool.map(write, *zip(*slides, strict=True)))
        cells = [row | {"annotations": f"annotations/{row['slide_id']}.cells.geojson"} for row in manifest]
        clinical = [person.clinical_row() for person in people]
        for name, rows in (("cohort", manifest), ("cells", cells), ("patients", clinical)):
            write_table(folder / f"{name}.csv", pd.DataFrame(rows))
        truth = {"version": TRUTH_VERSION, "synthetic": True, **settings, "planted": asdict(PLANTED)}
        write_json(folder / "truth" / "truth.json", {**truth, "null": ["null_marker"]})
    return out / "cohort.csv"


def _check(out: Path, settings: dict[str, float]) -> None:
    for key, (low, high) in LIMITS.items():
        if not low <= settings[key] <= high:
            raise UserError(f"The demo's {key} is {settings[key]}. Choose a value from {low} to {high}.")
    if settings["side_um"] / settings["mpp"] > LARGEST_SIDE_PX:
        raise UserError(f"Demo slides are at most {LARGEST_SIDE_PX} px wide. Lower side_um or raise mpp.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is not an empty folder. Give the demo a new one, or remove it first.")


def _write_slide(
    folder: Path, rng: np.random.Generator, patient: Patient, number: int, side_um: float, mpp: float
) -> dict[str, str]:
    name = f"{patient.id}-{number}"
    row = manifest_row(patient, name, "geojson")
    section = cut_section(rng, patient, name, side_um)
    write_pyramid(folder / row["image"], photograph(rng, section, patient.site, mpp), mpp)
    write_geojson(folder / row["annotations"], annotation_shapes(section, mpp))
    nuclei = nucleus_shapes(section, mpp)
    cells = cell_shapes(name, nuclei, round(side_um / mpp))
    write_geojson(folder / "annotations" / f"{name}.cells.geojson", cells)
    write_shapes(folder / "truth" / f"{name}.structures.parquet", structure_shapes(section, mpp))
    write_shapes(folder / "truth" / f"{name}.nuclei.parquet", nuclei)
    return row


def manifest_row(patient: Patient, slide_id: str, ending: str) -> dict[str, str]:
    return {
        "patient_id": patient.id,
        "slide_id": slide_id,
        "image": f"slides/{slide_id}.tif",
        "annotations": f"annotations/{slide_id}.{ending}",
        "site": patient.site,
        "label": patient.group,
        "synthetic": "true",
    }
