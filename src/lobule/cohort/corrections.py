"""Regions that are handed out for correction: their files, and which of them a person has reviewed."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

import pandas as pd
import shapely

from lobule.annotations import SKIP, ClassMap, find_review, is_region, read_annotations
from lobule.annotations.classes import label_key, region_scope
from lobule.annotations.provenance import are_same_shapes
from lobule.annotations.table import Kind, of_kind
from lobule.cohort.cases import Case
from lobule.cohort.identifiers import file_stem
from lobule.errors import UserError, refuse_newer
from lobule.files import write_json

FORMAT_VERSION = 1
RECORD, AS_PROPOSED = "proposals.json", ".as_proposed"
# It names no class, so that a file which is listed in a manifest without being merged counts for nothing.
TO_REVIEW = "ROI: to review"
# Why a region was chosen. Only random ones give an unbiased score.
UNCERTAIN, RANDOM = "uncertain", "random"


@dataclass(frozen=True)
class Proposal:
    """What a folder of proposed regions records.

    Attributes:
        id: Tells one round of corrections from another.
        cohort: The manifest's path, as a cell of a manifest in this folder would give it.
        kind: What the model finds, and `classes` their labels.
        masks: How the cohort's masks were read.
    """

    id: str
    cohort: str
    kind: Kind
    classes: list[str]
    masks: str
    slides: list[str]

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, {"version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            stored = json.loads((folder / RECORD).read_bytes())
            refuse_newer(folder / RECORD, stored.pop("version"), FORMAT_VERSION)
            return cls(**stored)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"proposals: {folder} has no readable {RECORD} ({error}). Give the folder that `lobule propose` wrote."
            ) from error


def as_proposed(folder: Path, slide_id: str) -> Path:
    """The copy of a slide's regions and predictions that nobody edits."""
    return folder / AS_PROPOSED / f"{file_stem(slide_id)}.parquet"


def reviewed_area(case: Case, kind: Kind, classes: Sequence[str]) -> shapely.Geometry:
    """Where a row's files already have the truth. That is everywhere if they have such shapes and no region."""
    areas: list[shapely.Geometry] = []
    for files in filter(None, (case.entry.annotations, case.entry.proposed_regions)):
        annotations = replace(case, entry=replace(case.entry, annotations=files)).annotations
        class_map = ClassMap.build([*classes, *annotations.labels(kind)])
        areas += find_review(annotations, class_map, case.slide, kind, unmarked="unknown").searched
    return shapely.union_all(areas)


def reviewed_regions(proposed: pd.DataFrame, corrected: pd.DataFrame, kind: Kind) -> pd.DataFrame:
    """The regions of a corrected file that count as reviewed, each with its `purpose`.

    A region counts if a person gave it another class of region, such as `ROI`, or changed any shape in it. One that
    has lost all its shapes needs the former, since an export of only the regions looks just the same. Regions that
    were not proposed are passed over: the same QuPath project may hold those of other tasks.
    """
    offered, regions = _regions(proposed), _regions(corrected)
    squares, rows = offered["geometry"].to_numpy(), []
    for region in regions.to_dict("records"):
        shared = shapely.intersection(squares, region["geometry"])
        nearest = int(shapely.area(shared).argmax())
        if shared[nearest].area <= region["geometry"].area / 2:
            continue
        if label_key(region["label"]) == label_key(TO_REVIEW):
            before, after = (shapes_in(each, squares[nearest], kind) for each in (proposed, corrected))
            if after.empty or are_same_shapes(before, after):
                continue
            region["label"] = "ROI"
        # Beyond the square that was proposed there were no predictions to review.
        purpose = offered["name"].iloc[nearest].split()[0]
        rows.append(region | {"geometry": shared[nearest], "purpose": purpose})
    return pd.DataFrame(rows, columns=[*regions.columns, "purpose"])


def shapes_in(shapes: pd.DataFrame, area: shapely.Geometry, kind: Kind) -> pd.DataFrame:
    """The objects of one kind that belong to an area, going by a point inside each."""
    objects = of_kind(shapes[~shapes["label"].map(is_region).to_numpy(bool)], kind)
    return objects[shapely.intersects(area, shapely.point_on_surface(objects["geometry"].to_numpy()))]


def as_truth(
    regions: pd.DataFrame, corrected: pd.DataFrame, kind: Kind, classes: Sequence[str]
) -> pd.DataFrame:
    """Reviewed regions and the shapes in them. A region says what it was searched for, whatever other files hold."""
    every_class = f"ROI: {', '.join(classes)}"
    # A comma in a class's name would split it.
    every_class = every_class if region_scope(every_class) == list(classes) else "ROI"
    labels = [label if region_scope(label) else every_class for label in regions["label"]]
    area, class_map = shapely.union_all(regions["geometry"].to_numpy()), ClassMap.build(classes)
    # What a person drew counts even if only its edge reaches in. A prediction there is the next square's.
    is_known = corrected["label"].map(lambda label: class_map.index(label) not in (None, SKIP)).to_numpy(bool)
    reaches_in = is_known & (corrected["origin"] == "drawn") & shapely.intersects(area, corrected["geometry"])
    inside = corrected[reaches_in | corrected.index.isin(shapes_in(corrected, area, kind).index)]
    regions = regions.assign(label=labels, origin="drawn").drop(columns="purpose").astype(corrected.dtypes)
    return pd.concat([regions, inside], ignore_index=True)


def read_proposed(folder: Path, slide_id: str) -> pd.DataFrame:
    """A slide's regions and predictions as they were handed out."""
    return read_annotations(as_proposed(folder, slide_id)).shapes


def _regions(shapes: pd.DataFrame) -> pd.DataFrame:
    return of_kind(shapes[shapes["label"].map(is_region).to_numpy(bool)], "areas")
