"""Pixel-exact outlines of the objects in a label image, traced for all of them at once.

An outline is settled by its corners. Each has a weight: of the four pixels round it, the object's top left and bottom
right ones count 1, and the other two -1. Weights add up, so the corners of an object that was seen in pieces are the
sum of its pieces' corners.
"""

import numpy as np
import shapely

OBJECT, X, Y, WEIGHT = range(4)
STEP_BITS = 32


def find_corners(objects: np.ndarray) -> np.ndarray:
    """The corners of every non-zero object in a label image, as rows OBJECT, X, Y and WEIGHT with a column each."""
    flat, stride = np.pad(objects, 1).ravel(), objects.shape[1] + 2
    across, down = flat[1:] != flat[:-1], flat[stride:] != flat[:-stride]
    places = np.flatnonzero((across[:-stride] | across[stride:]) & (down[:-1] | down[1:]))
    around = [flat[offset:][places] for offset in (0, 1, stride, stride + 1)]
    found = []
    for quarter, own in enumerate(around):
        same = [(other == own).view(np.int8) for other in around]
        weights = same[0] - same[1] - same[2] + same[3]
        # An object that fills several of the four pixels is counted at the first.
        kept = np.flatnonzero((weights != 0) & (own != 0) & (sum(same[:quarter]) == 0))
        y, x = np.divmod(places[kept], stride)
        found.append([own[kept], x, y, weights[kept]])
    return np.array([np.concatenate(row) for row in zip(*found, strict=True)], np.int64)


def summed_corners(corners: np.ndarray) -> np.ndarray:
    """Add up the corners that an object has at one place. Those of pieces that meet along a seam cancel out."""
    _, first, group = np.unique(_keys(*corners[:WEIGHT]), return_index=True, return_inverse=True)
    summed = corners[:, first]
    summed[WEIGHT] = np.bincount(group, corners[WEIGHT])
    return summed[:, summed[WEIGHT] != 0]


def trace(corners: np.ndarray, origin: tuple[float, float], scale: float, decimals: int | None) -> np.ndarray:
    """A valid geometry for each object, in their sorted order. It is a polygon if its pixels join side to side.

    Args:
        origin, scale: Place the corners in level-0 pixels.
        decimals: To which those are rounded, if at all.
    """
    if not corners.size:
        return np.empty(0, object)
    # In this order, each pair is the top and the bottom of an upright edge. Where two of an object's pixels touch
    # only diagonally, the weight is 2 or -2 and one edge ends where the next begins.
    order = np.argsort(_keys(*corners[:WEIGHT]))
    owners, x, y, weights = corners.take(order.repeat(np.abs(corners[WEIGHT, order])), axis=1)
    descends = weights[::2] > 0
    first_edge, steps_to_first = _rings(owners, x, y, weights, descends)

    is_first = steps_to_first == 0
    ring = (np.cumsum(is_first) - 1)[first_edge]
    lengths = np.bincount(ring)
    ends = np.cumsum(2 * lengths + 1)
    starts = ends - 2 * lengths - 1
    slots = starts[ring] + 2 * np.where(is_first, 0, lengths[ring] - steps_to_first)
    entries = 2 * np.arange(len(ring)) + ~descends
    path = np.empty(ends[-1], np.intp)
    path[slots], path[slots + 1] = entries, entries ^ 1
    path[ends - 1] = path[starts]
    vertices = np.column_stack([x[path] * scale + origin[0], y[path] * scale + origin[1]]).astype(float)

    # An object's leftmost ring is a shell, and comes first.
    firsts = np.flatnonzero(np.diff(owners[::2][is_first], prepend=-1))
    geometries = shapely.from_ragged_array(
        shapely.GeometryType.POLYGON,
        vertices if decimals is None else vertices.round(decimals),
        (np.append(0, ends), np.append(firsts, len(ends))),
    )
    several_shells = np.add.reduceat(descends[is_first], firsts) > 1
    geometries[several_shells] = shapely.build_area(shapely.boundary(geometries[several_shells]))
    return geometries


def _keys(first: np.ndarray, second: np.ndarray, third: np.ndarray) -> np.ndarray:
    """Numbers that sort as the triples do."""
    return (first * (second.max(initial=0) + 1) + second) * (third.max(initial=0) + 1) + third


def _rings(
    owners: np.ndarray, x: np.ndarray, y: np.ndarray, weights: np.ndarray, descends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Link the upright edges by the level ones, and return what `_cycles` does."""
    upper, lower = np.flatnonzero(np.abs(weights) == 2).reshape(-1, 2).T
    keys = 2 * _keys(owners, y, x)
    # At a diagonal touch, the outline first turns round each of the two pixels.
    keys[np.where(weights[upper] > 0, lower, upper)] += 1
    left, right = np.argsort(keys).reshape(-1, 2).T
    partner = np.empty(len(keys), np.intp)
    partner[left], partner[right] = right, left
    exits = 2 * np.arange(len(descends)) + descends
    first_edge, steps = _cycles(partner[exits] // 2)

    # A ring may not touch itself. Turning the other way there parts it into a shell and a hole, or two holes.
    touching = first_edge[upper // 2] == first_edge[lower // 2]
    if not touching.any():
        return first_edge, steps
    swapped = np.arange(len(keys))
    swapped[upper[touching]], swapped[lower[touching]] = lower[touching], upper[touching]
    return _cycles(swapped[partner[swapped[exits]]] // 2)


def _cycles(following: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the closed loops in `following`, which gives the index of each item's successor.

    Returns the lowest index in each item's loop, and the number of steps from the item to it.
    """
    # Each round doubles the number of steps that are searched.
    lowest, reach = np.arange(len(following)) << STEP_BITS, 1
    while ((further := lowest[following] + reach) < lowest).any():
        lowest, following, reach = np.minimum(lowest, further), following[following], 2 * reach
    return lowest >> STEP_BITS, lowest & (2**STEP_BITS - 1)
