"""A slide's row of measurements.csv: its tissue's area; counts, areas and densities by class; and its uncertainty."""

import shapely

from lobule.annotations.writing import ShapeSpool
from lobule.inference.chain import Chain
from lobule.inference.windows import InferenceRegion
from lobule.tables import column_name
from lobule.tasks.base import PatchTask

MEASUREMENTS, UNCERTAINTY = "measurements.csv", "uncertainty"
DIGITS = 6


def measure(chain: Chain, shapes: ShapeSpool) -> dict[str, float | None]:
    """The measurements of a chain's shapes. A class that was not found has 0, and what is undefined is None."""
    mpp, tissue = chain.region.case.slide.mpp, _tissue_pixels(chain.region)

    def in_mm2(pixels: float) -> float | None:
        return _ratio(pixels * (mpp / 1000) ** 2, 1) if mpp else None

    row = {"tissue_mm2": in_mm2(tissue)}
    for stream in chain.streams:
        for label in stream.classes:
            name, count = column_name(label), shapes.predicted_counts[label]
            # The shapes of a map of tiles are cut at its blocks, so their number means nothing.
            if not (stream.finder and isinstance(stream.finder.task, PatchTask)):
                row[f"{name}_count"] = count
                row[f"{name}_per_mm2"] = _ratio(count, in_mm2(tissue))
            if stream.kind != "points":
                area = shapes.predicted_areas.get(label, 0)
                row[f"{name}_area_mm2"], row[f"{name}_area_fraction"] = in_mm2(area), _ratio(area, tissue)
    # Where a model finds nothing, the little that it expects is all in doubt, and that share would mislead.
    finders = (
        each for each in chain.streams if each.finder and any(map(shapes.predicted_counts.get, each.classes))
    )
    shares = [wrong / found for wrong, found in (chain.errors[each.position] for each in finders) if found]
    return row | {UNCERTAINTY: round(float(max(shares)), 3) if shares else None}


def _tissue_pixels(region: InferenceRegion) -> float:
    """The level-0 area of the outlines to which prediction kept, or else of the tissue that the finder sees."""
    case = region.case
    if region.regions is not None:
        return shapely.union_all(region.regions).intersection(shapely.box(*case.extent.corners)).area
    return float(case.tissue.mask.mean()) * case.extent.width * case.extent.height


def _ratio(part: float, whole: float | None) -> float | None:
    return float(f"{part / whole:.{DIGITS}g}") if whole else None
