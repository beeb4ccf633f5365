"""A slide's inertia: the spread of colours in its epithelium and in its stroma."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import cv2
import numpy as np
import pandas as pd
import shapely
from scipy.cluster.vq import vq
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from lobule.analyses.findings import Exclude
from lobule.analyses.inertia import CLUSTER_COUNTS, Cleanup, InertiaSettings
from lobule.analyses.slides import labelled
from lobule.annotations import IGNORE, AreaRaster, ClassMap
from lobule.cohort.cases import Case
from lobule.errors import UserError, listed
from lobule.frame import Window
from lobule.slides import Tissue

# K-means on colours. Pixels of one colour always share a cluster, so each colour is kept once, with its count.

STARTS, ITERATIONS = 10, 300
# The starts compete on a histogram of at most this many bins, and only the winner sees every colour.
MOST_BINS, POLISHING_STEPS = 1500, 2


def _packed(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = (rgb[..., channel].astype(np.uint32) for channel in range(3))
    return red << 16 | green << 8 | blue


def nearest(rgb: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return vq(np.asarray(rgb, float), centres, check_finite=False)[0]


@dataclass(frozen=True)
class Clusters:
    """From the darkest to the lightest. `inertia` is every pixel's squared distance to its centre, summed."""

    centres: np.ndarray
    inertia: float


@dataclass(frozen=True)
class Colours:
    """The number of pixels of each colour, indexed by 0xRRGGBB. Those of a slide's blocks add up."""

    counts: pd.Series

    @classmethod
    def of(cls, rgb: np.ndarray, mask: np.ndarray | slice = slice(None)) -> "Colours":
        colours, counts = np.unique(_packed(rgb)[mask], return_counts=True)
        return cls(pd.Series(counts, colours, dtype=float))

    def __add__(self, other: "Colours") -> "Colours":
        return Colours(self.counts.add(other.counts, fill_value=0))

    @property
    def pixels(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def rgb(self) -> np.ndarray:
        return (self.counts.index.to_numpy()[:, None] >> [16, 8, 0] & 255).astype(float)

    def cluster(self, k: int) -> Clusters:
        centres, weights = self.rgb, self.counts.to_numpy()
        if len(centres) > k:
            means, sizes = self._histogram
            search = KMeans(k, n_init=STARTS, max_iter=ITERATIONS, random_state=0)
            centres = search.fit(means, sample_weight=sizes).cluster_centers_
            for _ in range(POLISHING_STEPS):
                centres, _ = self._means(nearest(self.rgb, centres))
        centres = centres[np.argsort(centres.sum(axis=1))]
        return Clusters(centres, float(weights @ vq(self.rgb, centres, check_finite=False)[1] ** 2))

    @cached_property
    def _histogram(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean colour and the size of each bin, at the finest bin width that leaves few enough of them."""
        colours = self.counts.index.to_numpy()
        for bits in range(8):
            bin_of_colour, bins = pd.factorize(colours & (255 >> bits << bits) * 0x010101)
            if len(bins) <= MOST_BINS:
                break
        return self._means(bin_of_colour)

    def _means(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = self.counts.to_numpy()
        sizes = np.bincount(groups, weights)
        sums = np.column_stack([np.bincount(groups, weights * channel) for channel in self.rgb.T])
        return sums[sizes > 0] / sizes[sizes > 0, None], sizes[sizes > 0]


# A slide as a grid of tiles, each of one class.

CLASSES = ("epithelium", "stroma", "other")
COMPARTMENTS = {"epithelium": 1, "stroma": 2}
OTHER = 3
# A tile whose mean colour is tinted less than this against the glass holds next to no tissue.
FAINTEST_TILE = 9
# At 1, the clean-up would take up to half of a correctly labelled stroma: whatever is dense or rich in cells.
NEARER = 4
MOST_TILES = 16_000_000


@dataclass(frozen=True)
class TileMap:
    """`classes` has a position in CLASSES + 1 for each pixel of `grid`, and 0 where nothing is labelled."""

    classes: np.ndarray
    grid: Window

    @classmethod
    def of(cls, case: Case, areas: pd.DataFrame, tile_um: float) -> "TileMap":
        """Each tile takes the class at its centre. A classifier's map keeps the grid that it was made on."""
        extent, corner = case.extent, np.array(case.extent[:2], float)
        mapped = areas[areas["tile_um"].notna()] if "tile_um" in areas else areas[:0]
        if len(mapped):
            sides = pd.to_numeric(mapped["tile_um"], errors="coerce").unique()
            if len(sides) > 1 or not 0 < sides[0] < math.inf:
                raise UserError(
                    f"{case.annotations.title}: tile_um is {listed(mapped['tile_um'].unique())}. "
                    "Keep the map of one classifier, whose tiles have one size."
                )
            tile_um, corner = sides[0], shapely.total_bounds(mapped["geometry"].to_numpy())[:2]
        side = tile_um / case.slide.require_mpp()
        x, y = corner - side * np.ceil((corner - extent[:2]) / side - 1e-6)
        columns, rows = np.ceil((np.array(extent.corners[2:]) - (x, y)) / side - 1e-6).astype(int).tolist()
        if columns * rows > MOST_TILES:
            raise UserError(
                f"{case.entry.image} has {columns * rows:,} tiles of {tile_um:g} µm, and the limit is "
                f"{MOST_TILES:,}. Raise tile_um, or give the manifest a `region`."
            )
        grid = Window(x, y, columns, rows, side)
        classes, _ = AreaRaster(areas, ClassMap.build(CLASSES)).render(grid)
        classes[classes == IGNORE] = 0
        return cls(classes, grid)

    def by_majority(self, side: int) -> "TileMap":
        """A tie keeps the tile's own class. Unlabelled tiles neither vote nor change."""
        members = [(self.classes == index).view(np.uint8) for index in range(1, len(CLASSES) + 1)]
        votes = [
            cv2.boxFilter(member, cv2.CV_16U, (side, side), normalize=False, borderType=cv2.BORDER_CONSTANT)
            * 2
            + member
            for member in members
        ]
        return replace(self, classes=np.where(self.classes, np.argmax(votes, axis=0) + 1, 0).astype(np.uint8))

    def without_strays(self, rgb: np.ndarray, tissue: Tissue) -> "TileMap":
        """Drop glass and ink, and split each compartment in two by its tiles' mean colours, `rgb`.

        Any compartment splits in two, so a tile of the smaller cluster becomes `other` only if it looks much
        more like the other compartment, or like glass, than like the larger cluster.
        """
        # First, since there may be more of it than of the tissue that it was taken for.
        glass, on_tissue = tissue.glass, TileMap(tissue.mask, tissue.window).under(self.grid)
        # The tissue mask includes lumens and fat, which have no colours to measure.
        is_bare = ~on_tissue | ~(glass.tinted(rgb, FAINTEST_TILE) | glass.shaded(rgb))
        classes = np.where(is_bare & (self.classes > 0), OTHER, self.classes).astype(np.uint8)
        masks = [classes == index for index in COMPARTMENTS.values()]
        if not all(mask.any() for mask in masks):
            return replace(self, classes=classes)
        halves = [Colours.of(rgb, mask).cluster(2).centres for mask in masks]
        members = [nearest(rgb[mask], centres) for mask, centres in zip(masks, halves, strict=True)]
        larger = [np.bincount(member).argmax() for member in members]
        typical = np.array(
            [*(centres[half] for centres, half in zip(halves, larger, strict=True)), glass.colour]
        )
        for own, mask in enumerate(masks):
            distances = cdist(rgb[mask], typical)
            stray = (members[own] != larger[own]) & (distances.min(axis=1) * NEARER < distances[:, own])
            classes[mask] = np.where(stray, OTHER, classes[mask])
        return replace(self, classes=classes)

    def under(self, window: Window) -> np.ndarray:
        """The class of each pixel of a window."""

        def tiles(offset: float, pixels: int) -> np.ndarray:
            centres = offset + (np.arange(pixels) + 0.5) * window.downsample
            return (centres // self.grid.downsample).astype(int)

        rows = tiles(window.y - self.grid.y, window.height)
        columns = tiles(window.x - self.grid.x, window.width)
        band = self.classes.take(rows, axis=0, mode="clip")
        return band.take(columns, axis=1, mode="clip")


# One slide's inertia, read block by block.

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
