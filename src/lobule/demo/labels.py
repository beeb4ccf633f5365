"""What each study's annotators and readers would hand over, derived from the demo's truth."""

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
from lobule.demo.cohort import STEPS_PER_PIXEL, TRUTH_VERSION, cell_shapes, dots, middle
from lobule.errors import UserError, refuse_newer

# A demo that is on disk, read back so that further labels and slides can be derived from its truth.


@dataclass(frozen=True)
class StoredSlide:
    """An H&E slide of the demo. Its shapes are in level-0 pixels, of which it is `side` wide."""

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
        return middle(self.side)

    def find(self, *labels: str) -> pd.DataFrame:
        return self.structures[self.structures["label"].isin(labels)]

    def rng(self, purpose: str) -> np.random.Generator:
        """A stream of its own, so that neither other patients nor the order of asking changes a file."""
        return np.random.default_rng([self.seed, 3, zlib.crc32(f"{self.id} {purpose}".encode())])


def stored_slides(folder: Path) -> Iterator[StoredSlide]:
    """The slides as they were drawn, whatever has since been done to cohort.csv."""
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


# What each study's annotator would hand over, derived from a slide's truth.

CK5_MISSING_SHARE = 0.04
CK5_RIPPLE_UM = 2.5
CK5_SHRINKAGE_UM = (0.0, 5.0)
COMPARTMENTS = {
    **dict.fromkeys(("duct", "nest", "acinus"), "epithelium"),
    **dict.fromkeys(("necrosis", "blood", "lumen", "fat"), "other"),
    "tissue": "stroma",
}


def reviewed(slide_id: str, regions: list[shapely.Polygon], *tables: pd.DataFrame) -> pd.DataFrame:
    """Shapes without the truth's own columns, after the regions in which they are complete."""
    shapes = pd.concat([table[["id", "label", "geometry"]] for table in tables])
    return shape_table(
        [*regions, *shapes["geometry"]],
        ["ROI"] * len(regions) + shapes["label"].tolist(),
        origin="drawn",
        ids=[*(f"{slide_id}-roi-{number + 1}" for number in range(len(regions))), *shapes["id"]],
    )


def touching(shapes: pd.DataFrame, region: shapely.Geometry) -> pd.DataFrame:
    return shapes[shapely.intersects(region, shapes["geometry"].to_numpy())]


def cells(slide: StoredSlide) -> pd.DataFrame:
    return cell_shapes(slide.id, slide.nuclei, slide.side)


def truth(slide: StoredSlide) -> pd.DataFrame:
    return reviewed(slide.id, [slide.whole], slide.find("tissue", "duct", "invasive"), dots(slide.nuclei))


def truth_nuclei(slide: StoredSlide) -> pd.DataFrame:
    return reviewed(slide.id, [slide.whole], slide.find("duct"), slide.nuclei.assign(label="nucleus"))


def nuclei(slide: StoredSlide) -> pd.DataFrame:
    return reviewed(slide.id, [slide.middle], touching(slide.nuclei, slide.middle).assign(label="nucleus"))


def lobules(slide: StoredSlide) -> pd.DataFrame:
    return reviewed(slide.id, [slide.whole], slide.find("lobule"))


def grades(slide: StoredSlide) -> pd.DataFrame:
    ducts = slide.find("duct")
    return reviewed(slide.id, [slide.whole], ducts.assign(label=ducts["grade"].astype(int).astype(str)))


def compartments(slide: StoredSlide) -> pd.DataFrame:
    """Each shape has holes for those within it, so that a tile cut from inside it is of its class."""
    shapes = slide.find(*COMPARTMENTS)
    outlines = shapes["geometry"].to_numpy()
    tree, areas = shapely.STRtree(outlines), shapely.area(outlines)
    solid = []
    for outline in outlines:
        met = tree.query(outline, "intersects")
        solid.append(outline.difference(shapely.union_all(outlines[met[areas[met] < outline.area]])))
    shapes = shapes.assign(label=shapes["label"].map(COMPARTMENTS), geometry=np.array(solid))
    return reviewed(slide.id, [slide.whole], shapes)


def ck5(slide: StoredSlide) -> pd.DataFrame:
    """Ducts a few sections deeper: rippled, a little smaller, and now and then gone."""
    rng, ducts = slide.rng("ck5"), slide.find("duct")
    ducts = ducts[rng.random(len(ducts)) >= CK5_MISSING_SHARE]
    phase = rng.uniform(0, 7, 2)
    rippled = shapely.transform(
        ducts["geometry"].to_numpy(),
        lambda xy: xy + CK5_RIPPLE_UM / slide.mpp * np.sin(xy[:, ::-1] * slide.mpp / 15 + phase),
    )
    shrunk = shapely.buffer(rippled, -rng.uniform(*CK5_SHRINKAGE_UM, len(ducts)) / slide.mpp)
    outlines = shapely.set_precision(shrunk, 1 / STEPS_PER_PIXEL)
    return reviewed(slide.id, [slide.whole], ducts.assign(geometry=outlines))


# The six tissue classes in and round terminal duct lobular units.

CLASSES = {
    "tissue": "extralobular stroma",
    "lobule": "intralobular stroma",
    "acinus": "epithelium",
    "lumen": "lumen",
    "fat": "fat",
    "vessel": "vessel",
}
OF_NO_CLASS = ("duct", "invasive")
MARGIN_UM = 70.0


def in_boxes(slide: StoredSlide) -> pd.DataFrame:
    boxes = _boxes(slide)
    shapes = pd.concat([_classified(slide), slide.find(*OF_NO_CLASS).assign(label="Ignore*")])
    return reviewed(slide.id, boxes, touching(shapes, shapely.union_all(boxes)))


def everywhere(slide: StoredSlide) -> pd.DataFrame:
    return reviewed(slide.id, [slide.whole], _classified(slide))


def _classified(slide: StoredSlide) -> pd.DataFrame:
    lesions, shapes = slide.find(*OF_NO_CLASS), slide.find(*CLASSES)
    shapes = shapes[~shapes["parent"].isin(lesions["id"])]
    outlines, is_tissue = np.array(shapes["geometry"]), (shapes["label"] == "tissue").to_numpy()
    outlines[is_tissue] = shapely.difference(outlines[is_tissue], shapely.union_all(lesions["geometry"]))
    return shapes.assign(label=shapes["label"].map(CLASSES), geometry=outlines)


def _boxes(slide: StoredSlide) -> list[shapely.Polygon]:
    """A box round each lobule. The one nearest to the lobe of fat is stretched to take some in."""
    subjects, fat = np.array(slide.find("lobule")["geometry"]), slide.find("fat")
    if not len(subjects):  # A small slide may have had no room for one, and must still say what was reviewed.
        return [slide.middle]
    lobe = shapely.union_all(fat.loc[fat["parent"].isin(slide.find("tissue")["id"]), "geometry"])
    if not lobe.is_empty:
        nearest = shapely.distance(subjects, lobe).argmin()
        subjects[nearest] = subjects[nearest].union(shapely.shortest_line(subjects[nearest], lobe))
    corners = shapely.bounds(subjects) + MARGIN_UM / slide.mpp * np.array([-1, -1, 1, 1])
    return [shapely.box(*box) for box in corners.round().clip(0, slide.side)]


# Synthetic readers, who err independently and by known amounts.

COLUMNS = ["slide_id", "object_id", "reader", "label"]
MISSING_SHARE = 0.03
UNGRADABLE_IF_UNCLEAR = 0.6


class Reader(NamedTuple):
    """Reports the true level plus normal noise of this mean and deviation, rounded to the scale."""

    bias: float
    noise: float


class Panel(NamedTuple):
    structure: str
    column: str
    scale: tuple[int, int]
    readers: tuple[Reader, ...]
    unclear_share: float = 0.0

    def reads(self, slide: StoredSlide) -> Iterator[dict[str, str]]:
        rng, found = slide.rng(f"{self.column} reads"), slide.find(self.structure)
        for object_id, level in zip(found["id"], found[self.column], strict=True):
            unclear = rng.random() < self.unclear_share
            for number, reader in enumerate(self.readers, 1):
                seen = np.clip(round(level + rng.normal(reader.bias, reader.noise)), *self.scale)
                label = "ungradable" if unclear and rng.random() < UNGRADABLE_IF_UNCLEAR else str(seen)
                if rng.random() >= MISSING_SHARE:
                    yield dict(zip(COLUMNS, (slide.id, object_id, f"R{number}", label), strict=True))


GRADE_PANEL = Panel("duct", "grade", (1, 3), (Reader(0, 0.3), Reader(0.2, 0.4), Reader(-0.2, 0.5)))
INVOLUTION_PANEL = Panel(
    "lobule",
    "involution",
    (0, 5),
    (Reader(0, 0.35), Reader(0.2, 0.45), Reader(-0.2, 0.55), Reader(0, 0.7)),
    unclear_share=0.05,
)
