"""From label images, seen a block at a time, to whole pixel-exact polygons."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import shapely

from lobule.annotations.tracing import OBJECT, WEIGHT, X, Y, find_corners, summed_corners, trace
from lobule.frame import Window

CORNERS_HELD = 100_000

Outlines = tuple[np.ndarray, np.ndarray]
"""Geometries in level-0 pixels, and the class of each."""


def outline_pixels(objects: np.ndarray, window: Window) -> Outlines:
    """A polygon for each side-connected patch of one non-zero value, and those values."""
    from skimage.measure import label

    patches = label(objects, connectivity=1)
    corners = find_corners(patches)
    values = _class_table(corners, patches, objects)[1:]
    return trace(corners, window[:2], window.downsample, None), values


def united(pieces: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Merge the pieces that have the same owner. Gives a geometry per owner, in the owners' sorted order."""
    pieces = pieces[np.argsort(owners, kind="stable")]
    counts = np.unique(owners, return_counts=True)[1]
    starts = np.cumsum(counts) - counts
    wholes = pieces[starts]
    for row in np.flatnonzero(counts > 1):
        whole = shapely.union_all(pieces[starts[row] : starts[row] + counts[row]])
        wholes[row] = shapely.simplify(whole, 0)  # drops the vertices that seams left on straight edges
    return wholes


def top_down(geometries: np.ndarray, classes: np.ndarray) -> Outlines:
    """Outlines in an order that depends on nothing but their places."""
    left, top, right, bottom = shapely.bounds(geometries).T
    order = np.lexsort((shapely.area(geometries), right, bottom, left, top))
    return geometries[order], classes[order]


class SeamPieces(NamedTuple):
    """The objects of one block that may go on in another. Places are (row, column) in the grid.

    Attributes:
        corners: As `find_corners` gives them, in the grid's pixels.
        votes: Rows of object, class and pixels.
        edges: The objects along the block's first row, and along its first column.
        claims: For each later block, which of its `edges` meets these objects, and which object at each pixel.
    """

    place: tuple[int, int]
    corners: np.ndarray
    votes: np.ndarray
    edges: tuple[np.ndarray, np.ndarray]
    claims: dict[tuple[int, int], tuple[int, np.ndarray]]


class ObjectStitcher:
    """Traces the objects of a label image that arrives in blocks, and joins those that cross a seam.

    `add` each block, in the order of `grid.blocks`, and `take` the outlines. Or else `split` the blocks in any
    process, and `join` here only what lies on the seams. Only a row of seams is held in memory.

    Args:
        decimals: To which level-0 coordinates are rounded, if at all.
    """

    def __init__(self, grid: Window, decimals: int | None = None) -> None:
        self._grid, self._decimals = grid, decimals
        self._whole: list[Outlines] = []
        self._nodes = 0  # every block's objects are numbered on from the last block's
        self._held = self._still_open = 0  # counts of corners
        self._corners: list[np.ndarray] = []
        self._votes: list[np.ndarray] = []
        self._links: list[np.ndarray] = [np.empty((2, 0), np.int64)]
        self._claims: dict[tuple[int, int], list[tuple[int, np.ndarray]]] = defaultdict(list)

    def add(self, column: int, row: int, objects: np.ndarray, classes: np.ndarray) -> None:
        """Add the next block. The arguments are those of `split`."""
        whole, pieces = self.split(column, row, objects, classes)
        self._whole.append(whole)
        self.join(pieces)

    def take(self, last: bool) -> Outlines:
        """The objects that no later block can extend, each once, from the top down."""
        found, self._whole = [*self._whole, self.joined(last)], []
        return top_down(*map(np.concatenate, zip(*found, strict=True)))

    def split(
        self, column: int, row: int, objects: np.ndarray, classes: np.ndarray
    ) -> tuple[Outlines, SeamPieces]:
        """A block's whole objects, and those on its seams. It changes nothing in the stitcher.

        Args:
            column, row: The block's corner, in the grid's pixels.
            objects: An object number per pixel, or 0. It has one more row and column than `classes`, which overlap
                the next blocks and say which of their objects continue these.
            classes: A class per pixel, which is the same throughout an object.
        """
        height, width = classes.shape
        if objects.shape != (height + 1, width + 1):
            raise ValueError(f"objects must have shape {(height + 1, width + 1)}, not {objects.shape}")
        inner = objects[:height, :width]
        edges = inner[0] * (row > 0), inner[:, 0] * (column > 0)
        claims = {
            (row, column + width): (1, objects[:height, width].copy()),
            (row + height, column): (0, objects[height, :width].copy()),
            (row + height, column + width): (0, objects[height, width:].copy()),
        }
        corners = find_corners(inner)
        class_of = _class_table(corners, inner, classes)
        pixels = np.bincount(corners[OBJECT], corners[X] * corners[Y] * corners[WEIGHT]).astype(np.int64)
        on_seam = np.isin(
            np.arange(len(pixels)), np.concatenate([*edges, objects[height], objects[:, width]])
        )
        whole, cut = np.flatnonzero(~on_seam & (pixels > 0)), np.flatnonzero(on_seam & (pixels > 0))
        corners[X] += column
        corners[Y] += row
        is_cut = on_seam[corners[OBJECT]]
        votes = np.array([cut, class_of[cut], pixels[cut]])
        return (
            (self._traced(corners.compress(~is_cut, axis=1)), class_of[whole]),
            SeamPieces((row, column), corners.compress(is_cut, axis=1), votes, edges, claims),
        )

    def join(self, pieces: SeamPieces) -> None:
        """Add what lies on the seams of the next block."""
        for passed in [place for place in self._claims if place < pieces.place]:
            del self._claims[passed]

        def nodes(objects: np.ndarray) -> np.ndarray:
            return np.where(objects > 0, objects.astype(np.int64) + self._nodes, 0)

        for edge, claimed in self._claims.pop(pieces.place, []):
            pairs = np.stack([claimed, nodes(pieces.edges[edge][: len(claimed)])])
            self._links.append(pairs[:, pairs.all(axis=0) & np.diff(pairs, prepend=0).any(axis=0)])
        for place, (edge, objects) in pieces.claims.items():
            self._claims[place].append((edge, nodes(objects)))
        self._corners.append(np.vstack([nodes(pieces.corners[OBJECT]), pieces.corners[X:]]))
        self._votes.append(np.vstack([nodes(pieces.votes[0]), pieces.votes[1:]]))
        self._held += pieces.corners.shape[1]
        numbers = pieces.votes[0], *(objects for _, objects in pieces.claims.values())
        self._nodes += int(np.concatenate(numbers).max())

    def joined(self, last: bool) -> Outlines:
        """The objects from seams that no later block can extend, each with the class of most of its pixels.

        Before the `last` block it waits until there are enough of them to be worth the search.
        """
        if not self._held or (not last and self._held < 2 * self._still_open + CORNERS_HELD):
            return np.empty(0, object), np.empty(0, np.int64)
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        corners, votes, links = map(np.hstack, (self._corners, self._votes, self._links))
        claims = [claimed for seams in self._claims.values() for _, claimed in seams if not last]
        claimed = np.unique(np.concatenate([votes[0, :0], *claims]))
        nodes = np.unique(np.concatenate([votes[0], links.ravel(), claimed]))
        graph = coo_array(
            (np.ones(links.shape[1], bool), tuple(nodes.searchsorted(links))), shape=(len(nodes),) * 2
        )
        components = connected_components(graph, directed=False)[1]
        is_open = np.isin(components, components[nodes.searchsorted(claimed)])

        def parted(columns: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
            """The columns of objects that are still open, and the others with their object for their node."""
            places = nodes.searchsorted(columns[0])
            closed = np.vstack([components[places], columns[1:]]).compress(~is_open[places], axis=1)
            return [columns.compress(is_open[places], axis=1)], closed

        (self._corners, corners), (self._votes, votes), (self._links, _) = map(
            parted, (corners, votes, links)
        )
        self._held = self._still_open = self._corners[0].shape[1]
        return self._traced(summed_corners(corners)), _majorities(votes)

    def _traced(self, corners: np.ndarray) -> np.ndarray:
        return trace(corners, self._grid[:2], self._grid.downsample, self._decimals)


def _class_table(corners: np.ndarray, objects: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The class for each object's number. Every object has a pixel just right of and below one of its corners."""
    pixels = corners[Y].clip(max=objects.shape[0] - 1), corners[X].clip(max=objects.shape[1] - 1)
    table = np.zeros(corners[OBJECT].max(initial=0) + 1, np.int64)
    table[objects[pixels]] = classes[pixels]
    return table


def _majorities(votes: np.ndarray) -> np.ndarray:
    """The class with the most pixels in each object, in the objects' sorted order. The lowest wins a tie."""
    (objects, classes), pair = np.unique(votes[:2], axis=1, return_inverse=True)
    ranked = np.lexsort((classes, -np.bincount(pair, votes[2]), objects))
    return classes[ranked[np.unique(objects[ranked], return_index=True)[1]]]
