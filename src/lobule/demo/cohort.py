"""Writing the synthetic cohort: its slides, the annotations that a user would have, and its ground truth."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from lobule.annotations import shape_table, write_geojson, write_shapes
from lobule.demo.cells import nuclear_outlines, populate
from lobule.demo.clinical import PLANTED, Patient, draw_patient
from lobule.demo.layout import lay_out
from lobule.demo.render import STAINS, render, scan
from lobule.demo.structures import Structure, fibre_directions
from lobule.errors import UserError
from lobule.files import atomic_write, write_json
from lobule.slides import write_pyramid
from lobule.tables import write_table

TRUTH_VERSION = 1
LIMITS = {"seed": (0, 2**32 - 1), "patients": (1, 999), "side_um": (448, 2048), "mpp": (0.25, 2)}
LARGEST_SIDE_PX = 4096
THREADS = 2
# Vertices on a binary grid are exact, print short and compress well.
STEPS_PER_PIXEL = 16


def generate_cohort(
    out: Path, *, seed: int = 0, patients: int = 24, side_um: float = 1024.0, mpp: float = 0.5
) -> Path:
    """Draw a synthetic cohort into a folder, and return the path of its manifest.

    A patient's files depend on the seed, the side and the pixel size, but not on how many patients there are.

    Args:
        out: The folder, which must be absent or empty.
        seed: The random seed.
        patients: The number of patients.
        side_um: The width and height of each slide.
        mpp: Microns per pixel.
    """
    settings = {"seed": seed, "patients": patients, "side_um": float(side_um), "mpp": float(mpp)}
    _check(out, settings)
    side_um = round(side_um / mpp) * mpp
    people = [draw_patient(seed, index) for index in range(patients)]
    with atomic_write(out.resolve()) as folder, ThreadPoolExecutor(THREADS) as pool:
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
    section = _cut_section(rng, patient, name, side_um)
    write_pyramid(folder / row["image"], _stain_and_scan(rng, section, patient.site, mpp), mpp)
    write_geojson(folder / row["annotations"], _annotation_shapes(section, mpp))
    nuclei = _nucleus_shapes(section, mpp)
    cells = cell_shapes(name, nuclei, round(side_um / mpp))
    write_geojson(folder / "annotations" / f"{name}.cells.geojson", cells)
    write_shapes(folder / "truth" / f"{name}.structures.parquet", _structure_shapes(section, mpp))
    write_shapes(folder / "truth" / f"{name}.nuclei.parquet", nuclei)
    return row


def manifest_row(patient: Patient, slide_id: str, ending: str) -> dict[str, str]:
    """A slide's row of a manifest. `ending` is the end of its annotation file's name."""
    return {
        "patient_id": patient.id,
        "slide_id": slide_id,
        "image": f"slides/{slide_id}.tif",
        "annotations": f"annotations/{slide_id}.{ending}",
        "site": patient.site,
        "label": patient.group,
        "synthetic": "true",
    }


@dataclass(frozen=True)
class TissueSection:
    """Everything on a slide before it is stained. Lengths are in microns, whatever the pixel size."""

    id: str
    side_um: float
    tissue: Structure
    nuclei: pd.DataFrame
    nuclear_outlines: np.ndarray
    fibres: np.ndarray


def _cut_section(rng: np.random.Generator, patient: Patient, slide_id: str, side_um: float) -> TissueSection:
    tissue = lay_out(rng, patient, side_um, slide_id)
    fibres = fibre_directions(rng, tissue, side_um)
    cells = populate(rng, patient, tissue, fibres, side_um)
    return TissueSection(slide_id, side_um, tissue, cells, nuclear_outlines(rng, cells), fibres)


def _stain_and_scan(rng: np.random.Generator, section: TissueSection, site: str, mpp: float) -> np.ndarray:
    side = round(section.side_um / mpp)
    dyes = render(rng, section.tissue, section.nuclei, section.nuclear_outlines, section.fibres, side, mpp)
    return scan(rng, *dyes, STAINS[site], mpp)


def _annotation_shapes(section: TissueSection, mpp: float) -> pd.DataFrame:
    """The shapes that a pathologist would draw: the ducts, and a region that marks the slide as reviewed."""
    ducts = section.tissue.find("duct")
    side = round(section.side_um / mpp)
    return shape_table(
        [shapely.box(0, 0, side, side), *_outlines(ducts, mpp)],
        ["ROI: duct", *(duct.label for duct in ducts)],
        origin="drawn",
        ids=[f"{section.id}-roi", *(duct.id for duct in ducts)],
    )


def cell_shapes(slide_id: str, nuclei: pd.DataFrame, side: int) -> pd.DataFrame:
    """A point on each nucleus in the middle of the slide, and a region of interest around them."""
    region, cells = middle_quarter(side), as_centroids(nuclei)
    cells = cells[shapely.contains(region, cells["geometry"].to_numpy())]
    return shape_table(
        [region, *cells["geometry"]],
        ["ROI", *cells["label"]],
        origin="drawn",
        ids=[f"{slide_id}-cells-roi", *cells["id"]],
    )


def middle_quarter(side: int) -> shapely.Polygon:
    """The central square of a slide that is `side` pixels wide. It covers a quarter of the area."""
    return shapely.box(side // 4, side // 4, 3 * side // 4, 3 * side // 4)


def as_centroids(nuclei: pd.DataFrame) -> pd.DataFrame:
    """The same table of nuclei, with each outline replaced by its centroid."""
    centres = shapely.centroid(nuclei["geometry"].to_numpy())
    return nuclei.assign(geometry=shapely.set_precision(centres, 1 / STEPS_PER_PIXEL))


def _structure_shapes(section: TissueSection, mpp: float) -> pd.DataFrame:
    found = list(section.tissue.walk())
    return shape_table(
        _outlines(found, mpp),
        [structure.label for structure in found],
        origin="drawn",
        ids=[structure.id for structure in found],
        parent=[structure.parent for structure in found],
        pattern=[structure.pattern for structure in found],
        grade=pd.array([structure.grade for structure in found], "Int64"),
        involution=pd.array([structure.involution for structure in found], "Int64"),
    )


def _nucleus_shapes(section: TissueSection, mpp: float) -> pd.DataFrame:
    nuclei = section.nuclei
    return shape_table(
        shapely.polygons(_in_pixels(section.nuclear_outlines, mpp)),
        nuclei["label"].tolist(),
        origin="drawn",
        ids=[f"{section.id}-nucleus-{number + 1}" for number in range(len(nuclei))],
        **{column: nuclei[column].astype("str") for column in ("compartment", "parent", "ihc")},
    )


def _outlines(structures: list[Structure], mpp: float) -> np.ndarray:
    scaled = shapely.transform([structure.outline for structure in structures], lambda um: um / mpp)
    return shapely.set_precision(scaled, 1 / STEPS_PER_PIXEL)


def _in_pixels(points_um: np.ndarray, mpp: float) -> np.ndarray:
    return np.round(points_um / mpp * STEPS_PER_PIXEL) / STEPS_PER_PIXEL
