"""Measuring a slide's inertia: the spread of colours in its epithelium and in its stroma.

The slide's outlines become a map of tiles, which is smoothed and cleaned. The colours under each compartment's
tiles are then counted block by block, and clustered by k-means.
"""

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

KMEANS_STARTS, KMEANS_ITERATIONS = 10, 300
# K-means starts run on a histogram of at most this many bins. Only the best is then refined on every colour.
MOST_BINS, POLISHING_STEPS = 1500, 2
CLASSES = ("epithelium", "stroma", "other")
COMPARTMENTS = {"epithelium": 1, "stroma": 2}
OTHER = 3
# A tile whose mean colour is tinted less than this against the glass holds next to no tissue.
FAINTEST_TILE = 9
# A stray tile is this many times nearer in colour to another tissue than to its own. At 1, the clean-up would
# remove up to half of a correctly labelled stroma: whatever is dense or rich in cells.
STRAY_DISTANCE_RATIO = 4
MOST_TILES = 16_000_000
BLOCK = 2048


def _packed(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = (rgb[..., channel].astype(np.uint32) for channel in range(3))
    return red << 16 | green << 8 | blue


def nearest_centre(rgb: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """The index of the cluster centre that is nearest to each colour."""
    return vq(np.asarray(rgb, float), centres, check_finite=False)[0]


@dataclass(frozen=True)
class ColourClusters:
    """K-means centres, from the darkest to the lightest. `inertia` sums every pixel's squared distance to its own."""

    centres: np.ndarray
    inertia: float


@dataclass(frozen=True)
class ColourCounts:
    """The number of pixels of each colour, indexed by 0xRRGGBB. The counts of a slide's blocks can be added.

    Pixels of one colour always share a cluster, so k-means needs each colour only once, weighted by its count.
    """

    counts: pd.Series

    @classmethod
    def of(cls, rgb: np.ndarray, mask: np.ndarray | slice = slice(None)) -> "ColourCounts":
        """Count the colours of an image, or of the pixels that `mask` selects."""
        colours, counts = np.unique(_packed(rgb)[mask], return_counts=True)
        return cls(pd.Series(counts, colours, dtype=float))

    def __add__(self, other: "ColourCounts") -> "ColourCounts":
        return ColourCounts(self.counts.add(other.counts, fill_value=0))

    @property
    def pixels(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def rgb(self) -> np.ndarray:
        return (self.counts.index.to_numpy()[:, None] >> [16, 8, 0] & 255).astype(float)

    def cluster(self, k: int) -> ColourClusters:
        """Run k-means with `k` clusters."""
        centres, weights = self.rgb, self.counts.to_numpy()
        if len(centres) > k:
            means, sizes = self._histogram
            search = KMeans(k, n_init=KMEANS_STARTS, max_iter=KMEANS_ITERATIONS, random_state=0)
            centres = search.fit(means, sample_weight=sizes).cluster_centers_
            for _ in range(POLISHING_STEPS):
                centres, _ = self._means(nearest_centre(self.rgb, centres))
        centres = centres[np.argsort(centres.sum(axis=1))]
        return ColourClusters(centres, float(weights @ vq(self.rgb, centres, check_finite=False)[1] ** 2))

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


@dataclass(frozen=True)
class TileMap:
    """A slide as a grid of tiles, each of one class.

    `classes` has a value for each pixel of `grid`: 1 plus its position in CLASSES, or 0 where nothing is labelled.
    """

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
        """Apply a majority filter of `side` tiles.

        A tie keeps the tile's own class. Unlabelled tiles neither vote nor change.
        """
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
        # Glass goes first, since there may be more of it than of the tissue that it was mistaken for.
        glass, on_tissue = tissue.glass, TileMap(tissue.mask, tissue.window).under(self.grid)
        # The tissue mask includes lumens and fat, which have no colours to measure.
        is_bare = ~on_tissue | ~(glass.tinted(rgb, FAINTEST_TILE) | glass.shaded(rgb))
        classes = np.where(is_bare & (self.classes > 0), OTHER, self.classes).astype(np.uint8)
        masks = [classes == index for index in COMPARTMENTS.values()]
        if not all(mask.any() for mask in masks):
            return replace(self, classes=classes)
        halves = [ColourCounts.of(rgb, mask).cluster(2).centres for mask in masks]
        members = [nearest_centre(rgb[mask], centres) for mask, centres in zip(masks, halves, strict=True)]
        larger = [np.bincount(member).argmax() for member in members]
        typical = np.array(
            [*(centres[half] for centres, half in zip(halves, larger, strict=True)), glass.colour]
        )
        for own, mask in enumerate(masks):
            distances = cdist(rgb[mask], typical)
            stray = (members[own] != larger[own]) & (
                distances.min(axis=1) * STRAY_DISTANCE_RATIO < distances[:, own]
            )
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


@dataclass(frozen=True)
class CompartmentInertia:
    """One compartment's clusters, for each number of clusters.

    `pixels` are those that the clean-up left, and `removed` is the share that it took. With cleanup=lighter,
    `halves` has the centres of the darker and the lighter half.
    """

    pixels: int
    removed: float
    halves: np.ndarray | None
    clusters: dict[int, ColourClusters]


@dataclass(frozen=True)
class SlideInertia:
    """The inertia of a slide's epithelium and stroma. `pixels` is the size of the whole image."""

    mpp: float
    pixels: int
    compartments: dict[str, CompartmentInertia]

    def row(self, k: int, pixel_um: float) -> dict[str, Any]:
        """The slide's row of inertia.csv for `k` clusters."""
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
    """A slide's tile map after the majority filter, and the same map after the clean-up of tiles."""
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
    """The slide at the scale `pixel_um`.

    All slides share one scale, since raw inertia grows with the number of pixels, and finer pixels vary more.
    """
    return case.extent.window(settings.pixel_um / case.slide.require_mpp())


def measure_inertia(case: Case, settings: InertiaSettings) -> SlideInertia:
    """Count and cluster the colours of a slide's epithelium and stroma, reading it block by block."""
    grid, (filtered, cleaned) = pixel_grid(case, settings), tile_maps(case, settings)
    found = dict.fromkeys(COMPARTMENTS, ColourCounts.of(np.empty((0, 3), np.uint8)))
    before = dict.fromkeys(COMPARTMENTS, 0)
    for _, _, block in grid.blocks(BLOCK):
        uncleaned = filtered.under(block)
        counts = {name: int(np.count_nonzero(uncleaned == index)) for name, index in COMPARTMENTS.items()}
        if any(counts.values()):
            classes, rgb = cleaned.under(block), case.slide.read_window(block)
            for name, index in COMPARTMENTS.items():
                found[name] += ColourCounts.of(rgb, classes == index)
                before[name] += counts[name]
    for name, colours in found.items():
        if (area := colours.pixels * settings.pixel_um**2) < settings.min_area_um2 or not area:
            raise Exclude(f"too little {name}: {area:,.0f} µm², with min_area_um2={settings.min_area_um2:g}")
    parts = {name: _clustered(found[name], before[name], settings.cleanup) for name in COMPARTMENTS}
    return SlideInertia(case.slide.require_mpp(), grid.width * grid.height, parts)


def _clustered(colours: ColourCounts, before: int, cleanup: Cleanup) -> CompartmentInertia:
    halves = None
    if cleanup == Cleanup.lighter:
        halves = colours.cluster(2).centres
        colours = ColourCounts(colours.counts[nearest_centre(colours.rgb, halves) == 0])
    clusters = {k: colours.cluster(k) for k in CLUSTER_COUNTS}
    return CompartmentInertia(colours.pixels, 1 - colours.pixels / before, halves, clusters)
