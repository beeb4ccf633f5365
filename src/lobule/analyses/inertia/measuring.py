"""One slide's inertia, read block by block."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely

from lobule.analyses.findings import Exclude
from lobule.analyses.inertia import CLUSTER_COUNTS, Cleanup, InertiaSettings
from lobule.analyses.inertia.colours import Clusters, Colours, nearest
from lobule.analyses.inertia.tile_map import CLASSES, COMPARTMENTS, TileMap
from lobule.analyses.slides import labelled
from lobule.cohort.cases import Case
from lobule.errors import listed
from lobule.frame import Window

BLOCK = 2048


@dataclass(frozen=True)
class Compartment:
    """`pixels` are those left by the clean-up. `halves` are its two centres, if it removed the lighter."""

    pixels: int
    removed: float
    halves: np.ndarray | None
    clusters: dict[int, Clusters]


@dataclass(frozen=True)
class Measured:
    mpp: float
    pixels: int
    compartments: dict[str, Compartment]

    def row(self, k: int, pixel_um: float) -> dict[str, Any]:
        row: dict[str, Any] = {"clusters": k, "mpp": self.mpp}
        for name, part in self.compartments.items():
            inertia = part.clusters[k].inertia
            row |= {
                f"{name}_inertia": inertia,
                f"{name}_per_image": inertia / self.pixels,
                f"{name}_per_compartment": inertia / part.pixels,
                f"{name}_area_um2": part.pixels * pixel_um**2,
                f"{name}_removed": part.removed,
            }
        return row


def tile_maps(case: Case, settings: InertiaSettings) -> tuple[TileMap, TileMap]:
    """The map after the majority filter, and after the clean-up of tiles."""
    areas = labelled(case, settings, "areas", *CLASSES, "ignore", "ignore*")
    areas = areas[shapely.intersects(areas["geometry"].to_numpy(), shapely.box(*case.extent.corners))]
    if absent := [name for name in COMPARTMENTS if name not in set(areas["label"])]:
        raise Exclude(
            f"no {' or '.join(absent)}; its labels are {listed(case.annotations.labels()) or 'none'}"
        )
    filtered = TileMap.of(case, areas, settings.tile_um).by_majority(settings.majority)
    if settings.cleanup != Cleanup.tiles:
        return filtered, filtered
    return filtered, filtered.without_strays(case.slide.read_window(filtered.grid), case.tissue)


def pixel_grid(case: Case, settings: InertiaSettings) -> Window:
    """Raw inertia grows with the number of pixels, and finer pixels vary more, so all slides share a scale."""
    return case.extent.window(settings.pixel_um / case.slide.require_mpp())


def measure(case: Case, settings: InertiaSettings) -> Measured:
    grid, (filtered, cleaned) = pixel_grid(case, settings), tile_maps(case, settings)
    found = dict.fromkeys(COMPARTMENTS, Colours.of(np.empty((0, 3), np.uint8)))
    before = dict.fromkeys(COMPARTMENTS, 0)
    for _, _, block in grid.blocks(BLOCK):
        uncleaned = filtered.under(block)
        counts = {name: int(np.count_nonzero(uncleaned == index)) for name, index in COMPARTMENTS.items()}
        if any(counts.values()):
            classes, rgb = cleaned.under(block), case.slide.read_window(block)
            for name, index in COMPARTMENTS.items():
                found[name] += Colours.of(rgb, classes == index)
                before[name] += counts[name]
    for name, colours in found.items():
        if (area := colours.pixels * settings.pixel_um**2) < settings.min_area_um2 or not area:
            raise Exclude(f"too little {name}: {area:,.0f} µm², with min_area_um2={settings.min_area_um2:g}")
    parts = {name: _clustered(found[name], before[name], settings.cleanup) for name in COMPARTMENTS}
    return Measured(case.slide.require_mpp(), grid.width * grid.height, parts)


def _clustered(colours: Colours, before: int, cleanup: Cleanup) -> Compartment:
    halves = None
    if cleanup == Cleanup.lighter:
        halves = colours.cluster(2).centres
        colours = Colours(colours.counts[nearest(colours.rgb, halves) == 0])
    clusters = {k: colours.cluster(k) for k in CLUSTER_COUNTS}
    return Compartment(colours.pixels, 1 - colours.pixels / before, halves, clusters)
