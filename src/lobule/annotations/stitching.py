"""From label images, seen a block at a time, to whole pixel-exact polygons."""

import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
import shapely

from lobule.annotations.geometry import moved, polygons_in_bulk, repaired
from lobule.frame import Window

# rasterio silences this itself, but in a way that fails when several threads trace outlines at once.
warnings.filterwarnings("ignore", "Dataset has no geotransform", module="rasterio")

PIECES_HELD = 10_000
MOVED_AT_ONCE = 10_000


def outline_pixels(objects: np.ndarray, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """A polygon for each side-connected patch of one non-zero int32 value, and those values."""
    from rasterio.features import shapes
    from rasterio.transform import Affine

    placement = Affine(window.downsample, 0, window.x, 0, window.downsample, window.y)
    found = list(shapes(np.ascontiguousarray(objects), mask=objects != 0, transform=placement))
    polygons = polygons_in_bulk([outline["coordinates"] for outline, _ in found])
    invalid = ~shapely.is_valid(polygons)
    polygons[invalid] = repaired(polygons[invalid])
    return polygons, np.array([value for _, value in found], np.int64)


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


class ObjectStitcher:
    """Traces the objects of a label image that arrives in blocks, and joins those that cross a seam.

    Blocks must come in the order of `grid.blocks`. Only a row of seams, and the outlines that `take` has not yet
    returned, are held in memory.
    """

    def __init__(self, grid: Window) -> None:
        self._grid = grid
        self._nodes = 1  # every block's ids are numbered on from the last block's; 0 is no object
        self._open_pieces = 0
        self._pieces: list[np.ndarray] = []
        self._piece_nodes: list[np.ndarray] = []
        self._votes: list[np.ndarray] = []
        self._links: list[np.ndarray] = [np.empty((2, 0), np.int64)]
        self._seams: dict[tuple[int, int], list[tuple[Any, np.ndarray]]] = defaultdict(list)

    def add(self, column: int, row: int, objects: np.ndarray, classes: np.ndarray) -> None:
        """Add the next block.

        Args:
            column, row: The block's corner, in the grid's pixels.
            objects: An object number per pixel, or 0. It has one more row and column than `classes`, which overlap
                the next blocks and say which of their objects continue these.
            classes: A class per pixel.
        """
        height, width = classes.shape
        if objects.shape != (height + 1, width + 1):
            raise ValueError(f"objects must have shape {(height + 1, width + 1)}, not {objects.shape}")
        for passed in [corner for corner in self._seams if corner < (row, column)]:
            del self._seams[passed]
        if not objects.any():
            return

        def nodes(ids: np.ndarray) -> np.ndarray:
            return np.where(ids > 0, ids.astype(np.int64) + self._nodes - 1, 0)

        inner = objects[:height, :width].astype(np.int32, copy=False)
        for edge, claimed in self._seams.pop((row, column), []):
            pairs = np.stack([claimed, nodes(inner[edge])])
            self._links.append(np.unique(pairs[:, pairs.all(axis=0)], axis=1))
        self._seams[row, column + width].append((np.s_[:, 0], nodes(objects[:height, width])))
        self._seams[row + height, column].append((np.s_[0, :], nodes(objects[height, :width])))
        self._seams[row + height, column + width].append((np.s_[0, :1], nodes(objects[height, width:])))
        if inner.any():
            pieces, ids = outline_pixels(inner, Window(column, row, width, height))
            self._pieces.append(pieces)
            self._piece_nodes.append(nodes(ids))
            ids, voted, lengths = _runs(inner, classes)
            self._votes.append(_summed_votes(nodes(ids), voted, lengths))
        self._nodes += int(objects.max())

    def take(self, last: bool) -> tuple[np.ndarray, np.ndarray]:
        """The level-0 geometry and majority class of objects that no later block can extend, from the top down.

        Before the `last` block it waits until there are enough of them to be worth the search.
        """
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        held = sum(map(len, self._pieces))
        if not held or (not last and held < 2 * self._open_pieces + PIECES_HELD):
            return np.empty(0, object), np.empty(0, np.int64)
        pieces, piece_nodes = np.concatenate(self._pieces), np.concatenate(self._piece_nodes)
        links, votes = np.hstack(self._links), np.vstack(self._votes)
        claims = [claimed for seams in self._seams.values() for _, claimed in seams if not last]
        claimed = np.unique(np.concatenate([piece_nodes[:0], *claims]))
        nodes = np.unique(np.concatenate([piece_nodes, links.ravel(), claimed]))
        graph = coo_array(
            (np.ones(links.shape[1], bool), tuple(nodes.searchsorted(links))), shape=(len(nodes),) * 2
        )
        _, components = connected_components(graph, directed=False)

        def object_of(some: np.ndarray) -> np.ndarray:
            return components[nodes.searchsorted(some)]

        open_piece, open_vote, open_link = (
            np.isin(object_of(some), object_of(claimed)) for some in (piece_nodes, votes[:, 0], links[0])
        )
        self._pieces, self._piece_nodes = [pieces[open_piece]], [piece_nodes[open_piece]]
        self._votes, self._links = [votes[open_vote]], [links[:, open_link]]
        self._open_pieces = open_piece.sum()
        geometries = united(pieces[~open_piece], object_of(piece_nodes[~open_piece]))
        node, voted, pixels = votes[~open_vote].T
        classes = _majorities(object_of(node), voted, pixels)

        # An order, and a first vertex, that don't depend on where the seams fell.
        left, top, right, bottom = shapely.bounds(geometries).T
        order = np.lexsort((shapely.area(geometries), right, bottom, left, top))
        geometries, grid = geometries[order], self._grid
        for start in range(0, len(geometries), MOVED_AT_ONCE):
            batch = slice(start, start + MOVED_AT_ONCE)
            geometries[batch] = moved(shapely.normalize(geometries[batch]), (grid.x, grid.y), grid.downsample)
        return geometries, classes[order]


def _summed_votes(nodes: np.ndarray, classes: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """A row of (node, class, pixels) for each pair of node and class."""
    codes, found = pd.factorize(classes)
    pair_of_vote, pairs = pd.factorize(nodes * len(found) + codes)
    node, code = np.divmod(pairs, len(found))
    return np.column_stack([node, found[code], np.bincount(pair_of_vote, pixels)]).astype(np.int64)


def _majorities(objects: np.ndarray, classes: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """The class with the most pixels in each object, in the objects' sorted order. The lowest wins a tie."""
    objects, classes, pixels = _summed_votes(objects.astype(np.int64), classes, pixels).T
    ranked = np.lexsort((classes, -pixels, objects))
    return classes[ranked[np.unique(objects[ranked], return_index=True)[1]]]


def _runs(objects: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(object, class, length) of each run of equal pixels in an object: far fewer to count than pixels."""
    objects, classes = objects.ravel(), classes.ravel()
    starts = np.flatnonzero(np.append(True, (objects[1:] != objects[:-1]) | (classes[1:] != classes[:-1])))
    lengths, inside = np.diff(starts, append=objects.size), objects[starts] > 0
    return objects[starts[inside]], classes[starts[inside]].astype(np.int64), lengths[inside]
