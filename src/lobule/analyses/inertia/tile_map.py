"""A slide as a grid of tiles, each of one class."""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np
import pandas as pd
import shapely
from scipy.spatial.distance import cdist

from lobule.analyses.inertia.colours import Colours, nearest
from lobule.annotations import IGNORE, AreaRaster, ClassMap
from lobule.cohort.cases import Case
from lobule.errors import UserError, listed
from lobule.frame import Window
from lobule.slides import Tissue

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
