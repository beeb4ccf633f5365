"""The little that checks, splits and plans need to know about one manifest row."""

from dataclasses import dataclass, field

import numpy as np
import shapely
import xxhash

from lobule.annotations import IGNORE, ClassMap, is_region
from lobule.annotations.table import Kind
from lobule.cohort.cases import Case
from lobule.digests import digest, digest_files
from lobule.errors import UserError, listed
from lobule.frame import Box
from lobule.slides import open_slide

DIMENSIONS: dict[Kind, int] = {"areas": 2, "points": 0}
DIAMETERS_KEPT = 50
SAMPLED_SIDE = 512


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


def class_name(class_map: ClassMap, label: str) -> str | None:
    """The foreground class that a label maps to, if it does."""
    index = class_map.index(label) or 0
    return class_map.names[index - 1] if 0 < index < IGNORE else None


def gather_facts(case: Case, image_digest: str) -> Facts:
    slide, entry = case.slide, case.entry
    if not case.extent.width or not case.extent.height:
        raise UserError(f"the region lies outside {entry.image}, which is {slide.width} x {slide.height} px.")
    content, blank = _content(case, image_digest)
    return Facts(
        content=content,
        inputs=digest(image_digest, digest_files(entry.annotations), slide.mpp),
        blank=blank,
        extent=list(case.extent),
        mpp=slide.mpp,
        whole_slide=slide.whole_slide,
        scanner=slide.scanner,
        **(_annotation_facts(case) if entry.annotations else {}),
    )


def _content(case: Case, image_digest: str) -> tuple[str, bool]:
    """A whole slide is known by a few squares of its pixels, which survive relabelling and anonymising."""
    slide = open_slide(case.entry.image) if case.reading.icc else case.slide
    whole = Box(0, 0, slide.width, slide.height).window(1)
    windows = [block for *_, block in whole.blocks(4096)] if max(whole.width, whole.height) <= 4096 else []
    if not windows:
        x, y, width, height = slide.bounds
        spots = [(x + width * i // 4, y + height * j // 4) for i in (1, 2, 3) for j in (1, 2, 3)]
        windows = [whole.part(column, row, SAMPLED_SIDE, SAMPLED_SIDE) for column, row in spots]
    hasher, blank = xxhash.xxh3_128(), True
    for window in windows:
        pixels = slide.read_window(window)
        hasher.update(pixels.data)
        blank = blank and bool((pixels == pixels[0, 0]).all())
    if blank and slide.whole_slide:
        return image_digest, False
    return digest(hasher.hexdigest(), slide.width, slide.height), blank


def _annotation_facts(case: Case) -> dict:
    annotations = case.annotations
    shapes = annotations.shapes
    geometries = shapes["geometry"].to_numpy()
    dimensions = shapely.get_dimensions(geometries)
    own = shapely.intersects(geometries, shapely.box(*case.extent.corners))
    lines = shapes["id"][dimensions == 1].tolist()
    labels, diameters = {}, {}
    for kind, dimension in DIMENSIONS.items():
        named = (dimensions == dimension) & shapes["label"].isin(annotations.labels(kind)).to_numpy()
        counts = shapes["label"][named & own].value_counts()
        labels[kind] = {label: int(counts.get(label, 0)) for label in sorted(set(shapes["label"][named]))}
    for label, count in labels["areas"].items():
        if count:
            areas = shapely.area(geometries[own & (dimensions == 2) & (shapes["label"] == label).to_numpy()])
            kept = min(count, DIAMETERS_KEPT)
            diameters[label] = np.quantile(
                2 * np.sqrt(areas / np.pi), (np.arange(kept) + 0.5) / kept
            ).tolist()
    return {
        "labels": labels,
        "diameters": diameters,
        "shapes": len(shapes),
        "in_region": int(own.sum()),
        "outside": case.shapes_off_image(),
        "region_labels": sorted(filter(is_region, set(shapes["label"]))),
        "masked": bool(annotations.masks),
        "notes": annotations.notes
        + [f"lines are neither areas nor points, and play no part: {listed(lines, 5)}"] * bool(lines),
    }
