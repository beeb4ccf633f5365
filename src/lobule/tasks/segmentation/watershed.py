"""A watershed from the top down, which divides touching objects among their cores."""

import math

import numpy as np


def flood(places: np.ndarray, seeds: np.ndarray, heights: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The seed that each of some pixels of a flattened image belongs to. None of them may lie on its border.

    A pixel's level is the lowest height on its best path from a seed, and it joins its neighbour of highest level.
    That gives scikit-image's result but for exact ties. It is far sooner, since most pixels reach a seed by going
    straight uphill, and the rest reach one of a few hills that have no seed.

    Args:
        seeds: At each place, a seed's number or 0. Every place must be connected to a seed.
        heights: At each place, 0 or more.
    """
    count, free = len(places), np.flatnonzero(seeds == 0)
    # An extra last pixel, lower than all, stands for every place that is not listed.
    slots, heights = np.full(math.prod(shape), count, np.int32), np.append(heights, np.float32(-1))
    slots[places] = np.arange(count, dtype=np.int32)
    around = places[free]
    sides = [slots.take(around + step).astype(np.intp) for step in (-shape[1], -1, 1, shape[1])]
    sources = np.arange(count + 1)
    sources[free] = _highest([free, *sides], heights)
    tops = _ends(sources, free)
    is_stranded = np.append(seeds == 0, False)[tops]
    (stranded,) = is_stranded[free].nonzero()
    if not len(stranded):
        return seeds[tops[:-1]]

    pixels, sides = free[stranded], [side[stranded] for side in sides]
    hill_levels, outlets = _passes(pixels, sides, tops, is_stranded, heights)
    levels = heights.copy()
    levels[pixels] = np.minimum(heights[pixels], own_levels := hill_levels[tops[pixels]])
    # All that lies above a hill's pass is flooded through it.
    is_above, beside = heights[pixels] >= own_levels, _highest([sources[pixels], *sides], levels)
    tops[pixels] = np.where(is_above, outlets[tops[pixels]], beside)
    return seeds[_ends(tops, pixels)[:-1]]


def _highest(choices: list[np.ndarray], heights: np.ndarray) -> np.ndarray:
    """The highest of the pixels offered at each position, one by each array in `choices`. The first wins a tie."""
    best, top = choices[0], heights.take(choices[0])
    for other in choices[1:]:
        theirs = heights.take(other)
        # Arithmetic, since `where` is slow when it can't guess its condition.
        best, top = best + (other - best) * (theirs > top), np.maximum(top, theirs)
    return best


def _ends(sources: np.ndarray, moving: np.ndarray) -> np.ndarray:
    """Where each pixel ends up by following `sources`. Only those in `moving` lead anywhere."""
    ends, reached = sources.copy(), sources.take(moving)
    while ((further := ends.take(reached)) != reached).any():
        ends[moving] = reached = further
    return ends


def _passes(
    pixels: np.ndarray,
    sides: list[np.ndarray],
    tops: np.ndarray,
    is_stranded: np.ndarray,
    heights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """At the top of each hill without a seed: the level at which it is flooded, and the pixel that floods it.

    Args:
        pixels: Those of all such hills, and `sides` their four neighbours.
    """
    own, pairs = tops[pixels], []
    for side in sides:
        (crossing,) = ((tops.take(side) != own) & (side != len(tops) - 1)).nonzero()
        pairs.append([pixels[crossing], side[crossing]])
    inside, outside = map(np.concatenate, zip(*pairs, strict=True))
    hills, others, passes = tops[inside], tops[outside], np.minimum(heights[inside], heights[outside])
    levels, outlets = np.where(is_stranded, np.float32(-1), np.float32(np.inf)), np.empty_like(tops)
    while len(better := ((offers := np.minimum(passes, levels[others])) > levels[hills]).nonzero()[0]):
        np.maximum.at(levels, hills[better], offers[better])
        best = better[offers[better] == levels[hills[better]]]
        # Where one pixel is the pass, it joins the highest of its neighbours beyond.
        best = best[np.argsort(np.minimum(heights[outside[best]], levels[others[best]]), kind="stable")]
        outlets[hills[best]] = outside[best]
        # On a flat every pixel is a hill and there are many rounds, so passes that can add nothing are dropped.
        (unsettled,) = (passes > levels[hills]).nonzero()
        hills, others, passes, outside = (each[unsettled] for each in (hills, others, passes, outside))
    return levels, outlets
