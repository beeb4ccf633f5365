"""The annotations and readers' tables of each study, derived from the ground truth of a demo on disk."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely

from lobule.annotations import read_annotations, shape_table
from lobule.demo.clinical import Patient, draw_patient
from lobule.demo.cohort import STEPS_PER_PIXEL, TRUTH_VERSION, as_centroids, cell_shapes, middle_quarter
from lobule.errors import UserError, refuse_newer

CK5_MISSING_SHARE = 0.04
CK5_RIPPLE_UM = 2.5
CK5_SHRINKAGE_UM = (0.0, 5.0)
COMPARTMENTS = {
    **dict.fromkeys(("duct", "nest", "acinus"), "epithelium"),
    **dict.fromkeys(("necrosis", "blood", "lumen", "fat"), "other"),
    "tissue": "stroma",
}
TDLU_CLASSES = {
    "tissue": "extralobular stroma",
    "lobule": "intralobular stroma",
    "acinus": "epithelium",
    "lumen": "lumen",
    "fat": "fat",
    "vessel": "vessel",
}
NOT_TDLU = ("duct", "invasive")
TDLU_MARGIN_UM = 70.0
READ_COLUMNS = ["slide_id", "object_id", "reader", "label"]
MISSING_READS_SHARE = 0.03
UNGRADABLE_IF_UNCLEAR = 0.6


@dataclass(frozen=True)
class StoredSlide:
    """An H&E slide of a demo on disk, with its ground truth. Its `side` and shapes are in level-0 pixels."""

    folder: Path
    seed: int
    patient: Patient
    number: int
    side: int
    mpp: float

    @property
    def id(self) -> str:
        return f"{self.patient.id}-{self.number}"

    @property
    def image(self) -> Path:
        return self.folder / "slides" / f"{self.id}.tif"

    @cached_property
    def structures(self) -> pd.DataFrame:
        return read_annotations(self.folder / "truth" / f"{self.id}.structures.parquet").shapes

    @cached_property
    def nuclei(self) -> pd.DataFrame:
        return read_annotations(self.folder / "truth" / f"{self.id}.nuclei.parquet").shapes

    @property
    def whole(self) -> shapely.Polygon:
        return shapely.box(0, 0, self.side, self.side)

    @property
    def middle(self) -> shapely.Polygon:
        return middle_quarter(self.side)

    def find(self, *labels: str) -> pd.DataFrame:
        """The structures that have any of these labels."""
        return self.structures[self.structures["label"].isin(labels)]

    def rng(self, purpose: str) -> np.random.Generator:
        """A random stream for one purpose, so that a file depends on neither other patients nor other files."""
        return np.random.default_rng([self.seed, 3, zlib.crc32(f"{self.id} {purpose}".encode())])


def stored_slides(folder: Path) -> Iterator[StoredSlide]:
    """The slides of the demo in `folder`. They come from truth.json, so edits to cohort.csv have no effect."""
    path = folder / "truth" / "truth.json"
    try:
        truth = json.loads(path.read_bytes())
        refuse_newer(path, truth["version"], TRUTH_VERSION)
        seed, mpp, patients = truth["seed"], truth["mpp"], range(truth["patients"])
        side = round(truth["side_um"] / mpp)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is missing or damaged, so {folder} is not a whole demo. "
            "Move the folder away to have the demo drawn again."
        ) from error
    for patient in (draw_patient(seed, index) for index in patients):
        for number in range(1, patient.slides + 1):
            yield StoredSlide(folder, seed, patient, number, side, mpp)


def with_regions(slide_id: str, regions: list[shapely.Polygon], *tables: pd.DataFrame) -> pd.DataFrame:
    """An annotation table: the regions of interest, and then the shapes without the ground truth's columns."""
    shapes = pd.concat([table[["id", "label", "geometry"]] for table in tables])
    return shape_table(
        [*regions, *shapes["geometry"]],
        ["ROI"] * len(regions) + shapes["label"].tolist(),
        origin="drawn",
        ids=[*(f"{slide_id}-roi-{number + 1}" for number in range(len(regions))), *shapes["id"]],
    )


def _touching(shapes: pd.DataFrame, region: shapely.Geometry) -> pd.DataFrame:
    return shapes[shapely.intersects(region, shapes["geometry"].to_numpy())]


def cell_labels(slide: StoredSlide) -> pd.DataFrame:
    """A point for each cell in the middle of the slide."""
    return cell_shapes(slide.id, slide.nuclei, slide.side)


def truth_labels(slide: StoredSlide) -> pd.DataFrame:
    """A point for every cell, with the tissue, ducts and invasive fields."""
    return with_regions(
        slide.id, [slide.whole], slide.find("tissue", "duct", "invasive"), as_centroids(slide.nuclei)
    )


def truth_nuclei_labels(slide: StoredSlide) -> pd.DataFrame:
    """The outline of every nucleus, with the ducts."""
    return with_regions(slide.id, [slide.whole], slide.find("duct"), slide.nuclei.assign(label="nucleus"))


def nuclei_labels(slide: StoredSlide) -> pd.DataFrame:
    """The outlines of the nuclei in the middle of the slide."""
    return with_regions(
        slide.id, [slide.middle], _touching(slide.nuclei, slide.middle).assign(label="nucleus")
    )


def lobule_labels(slide: StoredSlide) -> pd.DataFrame:
    """The outline of each lobule."""
    return with_regions(slide.id, [slide.whole], slide.find("lobule"))


def grade_labels(slide: StoredSlide) -> pd.DataFrame:
    """Each duct, labelled with its true grade."""
    ducts = slide.find("duct")
    return with_regions(slide.id, [slide.whole], ducts.assign(label=ducts["grade"].astype(int).astype(str)))


def compartment_labels(slide: StoredSlide) -> pd.DataFrame:
    """Areas of epithelium, stroma and other tissue.

    Each shape has holes for the shapes inside it, so that a tile cut from within it is of its class.
    """
    shapes = slide.find(*COMPARTMENTS)
    outlines = shapes["geometry"].to_numpy()
    tree, areas = shapely.STRtree(outlines), shapely.area(outlines)
    solid = []
    for outline in outlines:
        met = tree.query(outline, "intersects")
        solid.append(outline.difference(shapely.union_all(outlines[met[areas[met] < outline.area]])))
    shapes = shapes.assign(label=shapes["label"].map(COMPARTMENTS), geometry=np.array(solid))
    return with_regions(slide.id, [slide.whole], shapes)


def ck5_labels(slide: StoredSlide) -> pd.DataFrame:
    """The ducts as on a CK5 section a little deeper in the block: rippled, slightly smaller, and sometimes absent."""
    rng, ducts = slide.rng("ck5"), slide.find("duct")
    ducts = ducts[rng.random(len(ducts)) >= CK5_MISSING_SHARE]
    phase = rng.uniform(0, 7, 2)
    rippled = shapely.transform(
        ducts["geometry"].to_numpy(),
        lambda xy: xy + CK5_RIPPLE_UM / slide.mpp * np.sin(xy[:, ::-1] * slide.mpp / 15 + phase),
    )
    shrunk = shapely.buffer(rippled, -rng.uniform(*CK5_SHRINKAGE_UM, len(ducts)) / slide.mpp)
    outlines = shapely.set_precision(shrunk, 1 / STEPS_PER_PIXEL)
    return with_regions(slide.id, [slide.whole], ducts.assign(geometry=outlines))


def tdlu_labels(slide: StoredSlide) -> pd.DataFrame:
    """The six tissue classes of a TDLU, in a box around each lobule."""
    boxes = _tdlu_boxes(slide)
    shapes = pd.concat([_tdlu_shapes(slide), slide.find(*NOT_TDLU).assign(label="Ignore*")])
    return with_regions(slide.id, boxes, _touching(shapes, shapely.union_all(boxes)))


def truth_tdlu_labels(slide: StoredSlide) -> pd.DataFrame:
    """The six tissue classes of a TDLU, over the whole slide."""
    return with_regions(slide.id, [slide.whole], _tdlu_shapes(slide))


def _tdlu_shapes(slide: StoredSlide) -> pd.DataFrame:
    lesions, shapes = slide.find(*NOT_TDLU), slide.find(*TDLU_CLASSES)
    shapes = shapes[~shapes["parent"].isin(lesions["id"])]
    outlines, is_tissue = np.array(shapes["geometry"]), (shapes["label"] == "tissue").to_numpy()
    outlines[is_tissue] = shapely.difference(outlines[is_tissue], shapely.union_all(lesions["geometry"]))
    return shapes.assign(label=shapes["label"].map(TDLU_CLASSES), geometry=outlines)


def _tdlu_boxes(slide: StoredSlide) -> list[shapely.Polygon]:
    """A box round each lobule. The one nearest to the lobe of fat is stretched to take some in."""
    subjects, fat = np.array(slide.find("lobule")["geometry"]), slide.find("fat")
    if not len(subjects):  # A small slide may have had no room for one, and must still say what was reviewed.
        return [slide.middle]
    lobe = shapely.union_all(fat.loc[fat["parent"].isin(slide.find("tissue")["id"]), "geometry"])
    if not lobe.is_empty:
        nearest = shapely.distance(subjects, lobe).argmin()
        subjects[nearest] = subjects[nearest].union(shapely.shortest_line(subjects[nearest], lobe))
    corners = shapely.bounds(subjects) + TDLU_MARGIN_UM / slide.mpp * np.array([-1, -1, 1, 1])
    return [shapely.box(*box) for box in corners.round().clip(0, slide.side)]


class Reader(NamedTuple):
    """A synthetic reader, who reports the true level plus normal noise of this mean and deviation, rounded."""

    bias: float
    noise: float


class Panel(NamedTuple):
    """Readers who independently rate one `column` of the ground truth, for each structure of one kind."""

    structure: str
    column: str
    scale: tuple[int, int]
    readers: tuple[Reader, ...]
    unclear_share: float = 0.0

    def reads(self, slide: StoredSlide) -> Iterator[dict[str, str]]:
        """A slide's rows of the readers' table."""
        rng, found = slide.rng(f"{self.column} reads"), slide.find(self.structure)
        for object_id, level in zip(found["id"], found[self.column], strict=True):
            unclear = rng.random() < self.unclear_share
            for number, reader in enumerate(self.readers, 1):
                seen = np.clip(round(level + rng.normal(reader.bias, reader.noise)), *self.scale)
                label = "ungradable" if unclear and rng.random() < UNGRADABLE_IF_UNCLEAR else str(seen)
                if rng.random() >= MISSING_READS_SHARE:
                    yield dict(zip(READ_COLUMNS, (slide.id, object_id, f"R{number}", label), strict=True))


GRADE_PANEL = Panel("duct", "grade", (1, 3), (Reader(0, 0.3), Reader(0.2, 0.4), Reader(-0.2, 0.5)))


INVOLUTION_PANEL = Panel(
    "lobule",
    "involution",
    (0, 5),
    (Reader(0, 0.35), Reader(0.2, 0.45), Reader(-0.2, 0.55), Reader(0, 0.7)),
    unclear_share=0.05,
)
