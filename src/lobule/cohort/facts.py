"""The little that checks, splits and plans need to know about one manifest row."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import shapely

from lobule.annotations import IGNORE, ClassMap, is_region
from lobule.annotations.table import DIMENSIONS
from lobule.cohort.alignment import Alignment, measure_alignment
from lobule.cohort.cases import Case
from lobule.cohort.image_identity import ImageIdentity
from lobule.digests import digest, digest_files
from lobule.errors import UserError, listed

DIAMETERS_KEPT = 50
# A plain image up to this side, with nothing drawn on it, is a tile, and a set of tiles has blank ones.
LARGEST_TILE = 1024
GLANCE_SIDE = 256


@dataclass(frozen=True)
class Facts:
    content: str
    """Of the pixels, so that an image saved again in another lossless format is still known."""
    inputs: str
    """Of the image's and annotations' bytes and the pixel size."""
    blank: bool
    extent: list[int]
    mpp: float | None
    whole_slide: bool
    scanner: str | None
    labels: dict[str, dict[str, int]] = field(default_factory=dict)
    """Shapes per label, under "areas" and "points"."""
    diameters: dict[str, list[float]] = field(default_factory=dict)
    """Evenly spaced quantiles of each area label's equivalent diameters, in level-0 pixels."""
    shapes: int = 0
    in_region: int = 0
    outside: list[str] = field(default_factory=list)
    """Ids of shapes that lie wholly off the image."""
    region_labels: list[str] = field(default_factory=list)
    masked: bool = False
    notes: list[str] = field(default_factory=list)
    no_tissue: bool = False
    """Never set for a tile."""
    alignment: list[Any] = field(default_factory=list)
    """Records for `Alignment.from_json`."""
    unreviewed: dict[str, list[str]] = field(default_factory=dict)
    """Under "areas" and "points", the names of the files with such predictions that nobody has accepted."""


def class_name(class_map: ClassMap, label: str) -> str | None:
    """The foreground class that a label maps to, if it does."""
    index = class_map.index(label) or 0
    return class_map.names[index - 1] if 0 < index < IGNORE else None


def gather_facts(case: Case, identity: ImageIdentity) -> Facts:
    slide, entry = case.slide, case.entry
    if not case.extent.width or not case.extent.height:
        raise UserError(f"the region lies outside {entry.image}, which is {slide.width} x {slide.height} px.")
    alignment = measure_alignment(case) if entry.annotations else []
    return Facts(
        content=identity.of_pixels,
        inputs=digest(identity.of_files, digest_files(entry.annotations), slide.mpp),
        blank=identity.blank,
        extent=list(case.extent),
        mpp=slide.mpp,
        whole_slide=slide.whole_slide,
        scanner=slide.scanner,
        no_tissue=_lacks_tissue(case, alignment),
        alignment=[record.to_json() for record in alignment],
        **(_annotation_facts(case) if entry.annotations else {}),
    )


def _lacks_tissue(case: Case, alignment: list[Alignment]) -> bool:
    is_small = not case.slide.whole_slide and max(case.extent[2:]) <= LARGEST_TILE
    if is_small and not alignment:
        return False
    # Shapes that follow their image closely show that there is something to follow.
    if any(record.given.is_good for record in alignment):
        return False
    # Finding tissue takes a second on a whole slide, and a glance at its pink and purple spares that for most.
    rgb, _ = case.slide.thumbnail(GLANCE_SIDE, case.extent)
    sample = rgb[::2, ::2].reshape(-1, 3)
    red, green, blue = (np.quantile(sample, 0.99, axis=0) - sample).T
    stained = (green > red + 10) & (green > blue + 10) & (sample.max(axis=1) > 120)
    return bool(stained.mean() < 0.01 and not case.tissue.mask.any())


def _annotation_facts(case: Case) -> dict:
    annotations = case.annotations
    shapes, notes = annotations.shapes, list(annotations.notes)
    geometries, names = shapes["geometry"].to_numpy(), shapes["label"].to_numpy()
    dimensions, own = shapely.get_dimensions(geometries), case.reaches(geometries)
    labels = {}
    for kind, dimension in DIMENSIONS.items():
        anywhere, here = set(names[dimensions == dimension]), Counter(names[own & (dimensions == dimension)])
        labels[kind] = {label: here[label] for label in sorted(anywhere) if not is_region(label)}
    diameters = {
        label: _diameters(geometries[own & (dimensions == DIMENSIONS["areas"]) & (names == label)])
        for label, count in labels["areas"].items()
        if count
    }
    unreviewed: dict[str, list[str]] = {}
    for file in annotations.unreviewed:
        predicted = own & ((shapes["file"] == file) & (shapes["origin"] == "predicted")).to_numpy()
        for kind, dimension in DIMENSIONS.items():
            if (dimensions[predicted] == dimension).any():
                unreviewed.setdefault(kind, []).append(annotations.files[file].name)
    if (lines := dimensions == 1).any():
        notes.append(
            f"lines are neither areas nor points, and play no part: {listed(shapes['id'][lines], 5)}"
        )
    return {
        "labels": labels,
        "diameters": diameters,
        "shapes": len(shapes),
        "in_region": int(own.sum()),
        "outside": case.shapes_off_image(),
        "region_labels": sorted(filter(is_region, set(names))),
        "masked": bool(annotations.masks),
        "notes": notes,
        "unreviewed": unreviewed,
    }


def _diameters(outlines: np.ndarray) -> list[float]:
    kept = min(len(outlines), DIAMETERS_KEPT)
    return np.quantile(2 * np.sqrt(shapely.area(outlines) / np.pi), (np.arange(kept) + 0.5) / kept).tolist()
