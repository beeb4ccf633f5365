"""Recognising an image that was saved as JPEG, resized, mirrored, turned by right angles or slightly cropped.

An image's signature holds the positions of its strongest blobs (nuclei, lumina, ducts), and 64 bits of OpenCV's
ORB descriptor around a few of them, the anchors. Two images with a similar descriptor are candidates. They are
copies if one shift and stretch lays many blobs of one on those of the other. Tissue that merely looks alike has
its blobs elsewhere.

A signature holds no grey level or colour, so no picture can be made from it. Ledgers and models store signatures:
a change to how they are computed needs a new version of both formats.
"""

from base64 import b64decode, b64encode
from collections.abc import Hashable, Sequence
from itertools import product

import cv2
import numpy as np

# Blobs are found with the image resized to squares of these sides, as far as it has the pixels. The finest level
# that two images share tells serial sections apart, which have the same architecture and different nuclei.
LEVELS = (64, 256, 1024)
MOST_ENLARGEMENT = 1.4
BLOBS, BLOB_SIGMA = 32, 1.9
# Curvature, in grey levels per square pixel. The grain of bare glass stays below it.
FAINTEST_BLOB = 0.07
# Two grey levels explain this share of a drawing's variance. Tissue has texture, and stays well below it.
FLATNESS, MOST_FLAT_SHAPES = 0.96, 4

# Anchors lie away from the edges, so that a crop keeps them. Each is also described enlarged, as a crop shows it.
ANCHORS, ANCHOR_MARGIN = 6, 0.22
DESCRIPTORS_PER_ANCHOR, ENLARGED_SIDE = 2, 77
ORB_PATCH, SLOPE_REACH = 31, 6

# Finding candidates. Two descriptors with UNRELATED_BITS different bits are no evidence of a copy.
HASH_TABLES, LARGEST_BUCKET, SMALL_COHORT_BITS = 32, 16, 15
MOST_DIFFERING_BITS, UNRELATED_BITS, LEAST_EVIDENCE = 14, 22, 11
CANDIDATES_PER_IMAGE, PAIRS_AT_ONCE = 6, 20_000

# Confirming them. Positions are bytes, so lengths are in 256ths of the image's side.
GRID = 256
LARGEST_SHIFT, ROUGH_TOLERANCE, COARSE_TOLERANCE, FINE_TOLERANCE, EDGE = 32, 5, 3.5, 2, 8
STRETCHES = np.geomspace(0.76, 1 / 0.76, 15, dtype=np.float32)
FEWEST_ROUGH_MATCHES, FEWEST_COARSE_MATCHES, FEWEST_FINE_MATCHES, SYMMETRIC_BY_CHANCE = 9, 13, 7, 4
LEAST_SHARE = 0.45
# With a crop to fit, coarse blobs alone have more ways to match by chance.
LEAST_SHARE_OF_COARSE_CROP = 0.6
# Without a crop, a large image's copy keeps nearly all its blobs. Another stain of the same tissue keeps fewer.
LEAST_SHARE_OF_WHOLE = 0.8
CONFIRMED_AT_ONCE = 256

# The anchors are the first blobs of the first level. Unused places hold zeros.
SIGNATURE = np.dtype(
    [
        ("descriptors", "<u8", (ANCHORS, DESCRIPTORS_PER_ANCHOR)),
        ("orientations", "u1", ANCHORS),
        ("blobs", "u1", (len(LEVELS), BLOBS, 2)),
    ]
)
# The eight ways to lay down a square. Number 4 * mirrored + quarters takes (x, y) into an anchor's own frame.
ORIENTATIONS = np.array(
    [
        np.diag([mirror, 1]) @ np.linalg.matrix_power([[0, -1], [1, 0]], quarters)
        for mirror, quarters in product((1, -1), range(4))
    ],
    np.int8,
)
# For two anchors' orientations, the one that takes the second's image onto the first's.
_BETWEEN = np.array(
    [[ORIENTATIONS.tolist().index((b @ a.T).tolist()) for b in ORIENTATIONS] for a in ORIENTATIONS], np.uint8
)
_ORB = cv2.ORB.create(nlevels=1, edgeThreshold=0, patchSize=ORB_PATCH)


def image_signature(rgb: np.ndarray) -> str:
    """At most 392 characters of base64. It is empty for an image with too little in it to be known again."""
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    small = _square(grey, LEVELS[0])
    coarse = _blobs(small)
    if len(coarse) < FEWEST_COARSE_MATCHES or _is_a_few_flat_shapes(grey):
        return ""
    near_edge = np.abs(coarse - 0.5).max(axis=1) > 0.5 - ANCHOR_MARGIN
    coarse = coarse[np.argsort(near_edge, kind="stable")]
    finer = [_blobs(_square(grey, side)) for side in LEVELS[1:] if side <= MOST_ENLARGEMENT * min(grey.shape)]
    signature = np.zeros((), SIGNATURE)
    signature["orientations"] = orientations = _orientations(small, coarse[:ANCHORS])
    for column, view in enumerate([small, _square(grey, ENLARGED_SIDE)]):
        signature["descriptors"][:, column] = _descriptors(view, coarse[:ANCHORS], orientations)
    for level, blobs in enumerate([coarse, *finer]):
        signature["blobs"][level, : len(blobs)] = blobs * GRID
    return b64encode(signature.tobytes().rstrip(b"\0")).decode()


def copies_between(signatures: Sequence[str], known: Sequence[str]) -> list[tuple[int, int]]:
    """The positions of each of `signatures` and of its near copies among `known`. None may be empty."""
    if not (signatures and known):
        return []
    sides = [False] * len(signatures) + [True] * len(known)
    return [(new, old - len(signatures)) for new, old in copies_across([*signatures, *known], sides)]


def copies_across(signatures: Sequence[str], groups: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Pairs of positions, the lower first, of near copies that are in different groups. None may be empty.

    Time and memory grow about in proportion to the number of signatures.
    """
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    if len(numbers) < 2:
        return []
    padded = (b64decode(signature).ljust(SIGNATURE.itemsize, b"\0") for signature in signatures)
    images = np.frombuffer(b"".join(padded), SIGNATURE)
    candidates = _candidates(images, np.array([numbers[group] for group in groups]))
    copies = []
    for start in range(0, len(candidates), CONFIRMED_AT_ONCE):
        copies += _confirmed(images, candidates[start : start + CONFIRMED_AT_ONCE])
    return sorted(copies)


def _is_a_few_flat_shapes(grey: np.ndarray) -> bool:
    """The blobs of such a picture all lie along a few rims, and those of any other with like shapes match them."""
    _, bright = cv2.threshold(grey, 0, 1, cv2.THRESH_OTSU)
    share, gap = cv2.mean(bright)[0], cv2.mean(grey, bright)[0] - cv2.mean(grey, 1 - bright)[0]
    if share * (1 - share) * gap**2 < FLATNESS * cv2.meanStdDev(grey)[1].item() ** 2:
        return False
    shapes = bright if share < 0.5 else 1 - bright
    return cv2.connectedComponents(shapes)[0] - 1 <= MOST_FLAT_SHAPES


def _square(grey: np.ndarray, side: int) -> np.ndarray:
    shrinks = max(grey.shape) > side
    return cv2.resize(grey, (side, side), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)


def _blobs(grey: np.ndarray) -> np.ndarray:
    """The strongest peaks of the Hessian's determinant, as x and y from 0 to 1. Edges and shading have none."""
    side = len(grey)
    smooth = cv2.GaussianBlur(grey.astype(np.float32), (0, 0), BLOB_SIGMA)
    xx, yy, xy = (cv2.Sobel(smooth, -1, dx, dy, scale=0.25) for dx, dy in ((2, 0), (0, 2), (1, 1)))
    strength = xx * yy - xy * xy
    is_peak = (strength == cv2.dilate(strength, np.ones((3, 3), np.uint8))) & (strength > FAINTEST_BLOB**2)
    row, column = np.divmod(np.flatnonzero(is_peak[2:-2, 2:-2]), side - 4)
    peaks, strength = (row + 2) * side + column + 2, strength.ravel()
    peaks = peaks[np.argsort(-strength[peaks], kind="stable")[:BLOBS], None]
    # A parabola through each peak and its neighbours places it within its pixel.
    steps = np.array([1, side])
    before, top, after = strength[peaks - steps], strength[peaks], strength[peaks + steps]
    offsets = (after - before) / (2 * (2 * top - before - after) + 1e-9)
    return (peaks // steps % side + 0.5 + offsets) / side


def _orientations(grey: np.ndarray, anchors: np.ndarray) -> list[int]:
    """How to mirror and turn each anchor's surroundings so that they brighten rightwards and a little down."""
    reach = SLOPE_REACH
    wide = cv2.blur(grey.astype(np.float32), (2 * reach + 1, 2 * reach + 1))
    wide = cv2.copyMakeBorder(wide, reach, reach, reach, reach, cv2.BORDER_REPLICATE)
    x, y = (anchors * len(grey)).astype(int).T + reach
    down, across = wide[y + reach, x] - wide[y - reach, x], wide[y, x + reach] - wide[y, x - reach]
    return [
        4 + int((180 - angle) // 90) % 4 if angle % 90 > 45 else int(angle // 90) % 4
        for angle in np.degrees(np.arctan2(down, across)).tolist()
    ]


def _descriptors(grey: np.ndarray, anchors: np.ndarray, orientations: list[int]) -> np.ndarray:
    """ORB turns a patch but can't mirror it, so it is given the image beside its mirror image."""
    side = len(grey)
    points = [
        cv2.KeyPoint((2 - x if way >= 4 else x) * side - 0.5, y * side - 0.5, ORB_PATCH, way % 4 * 90)
        for (x, y), way in zip(anchors.tolist(), orientations, strict=True)
    ]
    _, descriptors = _ORB.compute(cv2.hconcat([grey, cv2.flip(grey, 1)]), points)
    return descriptors.view("<u8")[:, 0]


def _candidates(images: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Rows of an image, its anchor, a later image and its anchor: for each image, its likeliest few copies."""
    centred = images["blobs"][:, 0, :ANCHORS].astype(np.int16) - GRID // 2
    places = np.einsum("iak,iakl->ial", centred, ORIENTATIONS[images["orientations"]])
    anchors = _similar_anchors(images, places, groups)
    first, second = anchors // ANCHORS
    evidence = np.zeros(len(first), np.int64)
    for start in range(0, len(first), PAIRS_AT_ONCE):
        part = slice(start, start + PAIRS_AT_ONCE)
        evidence[part] = _evidence(images, places, anchors[:, part])
    # Two images may share several anchors, and a neighbour can pass for one. The closest pair aligns them.
    own, its = images["descriptors"].reshape(-1, DESCRIPTORS_PER_ANCHOR)[anchors]
    order = np.lexsort((_differing_bits(own, its), -evidence))[: np.count_nonzero(evidence >= LEAST_EVIDENCE)]
    order = order[_earlier_equals(first[order] * len(images) + second[order]) == 0]
    order = order[_earlier_equals(first[order]) < CANDIDATES_PER_IMAGE]
    return np.column_stack([*np.divmod(anchors[0, order], ANCHORS), *np.divmod(anchors[1, order], ANCHORS)])


def _similar_anchors(images: np.ndarray, places: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Two rows of anchors, numbered across all images, that look alike and lie alike.

    This is locality-sensitive hashing: descriptors are sorted by a random choice of their bits, and only those
    that agree on all of them are compared. More images take more bits, which keeps the buckets small.
    """
    descriptors, places = images["descriptors"].ravel(), places.reshape(-1, 2)
    random, numbers = np.random.RandomState(0), np.arange(len(descriptors), dtype=np.uint64)
    # The more images, the more descriptors are close by chance. This keeps those to a few for each image.
    excess = max(0, len(descriptors).bit_length() - SMALL_COHORT_BITS)
    key_bits, most_differing = len(descriptors).bit_length() + excess // 2, MOST_DIFFERING_BITS - excess
    found = []
    for _ in range(HASH_TABLES):
        mask = sum(1 << bit for bit in random.permutation(64)[:key_bits].tolist())
        # The bucket goes in the high half and the number in the low half: sorting is far quicker than argsort.
        mixed = (descriptors & np.uint64(mask)) * np.uint64(0x9E3779B97F4A7C15)
        keyed = np.sort(mixed >> 32 << 32 | numbers)
        buckets, order = keyed >> 32, keyed.astype(np.uint32)
        in_order, starts = descriptors[order], np.arange(len(order) - 1)
        for step in range(1, LARGEST_BUCKET):
            starts = starts[starts + step < len(order)]
            starts = starts[buckets[starts] == buckets[starts + step]]
            differing = np.bitwise_count(in_order[starts] ^ in_order[starts + step])
            alike = starts[differing <= most_differing]
            a, b = order[alike] // DESCRIPTORS_PER_ANCHOR, order[alike + step] // DESCRIPTORS_PER_ANCHOR
            kept = _lie_alike(places[a], places[b]) & (groups[a // ANCHORS] != groups[b // ANCHORS])
            found.append(a[kept].astype(np.int64) * len(places) + b[kept])
    return np.array(np.divmod(np.unique(np.concatenate(found)), len(places)))


def _lie_alike(places: np.ndarray, others: np.ndarray) -> np.ndarray:
    near = np.abs(places - others) <= LARGEST_SHIFT
    return near[..., 0] & near[..., 1]


def _evidence(images: np.ndarray, places: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """For pairs of anchors, how well their images' anchors match when the images are turned as those two say."""
    (first, second), (own, its) = np.divmod(anchors, ANCHORS)
    pairs = np.arange(len(first))
    between = _BETWEEN[images["orientations"][first, :, None], images["orientations"][second, None]]
    agree = between == between[pairs, own, its, None, None]
    pair, a, b = np.nonzero(agree & _lie_alike(places[first, :, None], places[second, None]))
    bits = _differing_bits(images["descriptors"][first[pair], a], images["descriptors"][second[pair], b])
    return np.bincount(pair, UNRELATED_BITS - bits.clip(max=UNRELATED_BITS), len(pairs))


def _differing_bits(own: np.ndarray, its: np.ndarray) -> np.ndarray:
    """For pairs of anchors, between their closest descriptors."""
    return np.bitwise_count(own[:, :, None] ^ its[:, None]).min(axis=(1, 2))


def _earlier_equals(values: np.ndarray) -> np.ndarray:
    """For each value, how many before it are the same."""
    order, counts = np.argsort(values, kind="stable"), np.empty(len(values), np.int64)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts


def _confirmed(images: np.ndarray, candidates: np.ndarray) -> list[tuple[int, int]]:
    """The pairs of images that are copies. Nearly all others fail a rough test, which takes them all at once."""
    first, anchor, second, its_anchor = candidates.T
    pairs, orientations = np.arange(len(candidates)), images["orientations"]
    turns = ORIENTATIONS[_BETWEEN[orientations[first, anchor], orientations[second, its_anchor]]]
    own, its = _positions(images["blobs"][first, 0]), _positions(images["blobs"][second, 0]) @ turns
    own_anchors, its_anchors = own[pairs, anchor], its[pairs, its_anchor]
    votes = _votes(own - own_anchors[:, None], its - its_anchors[:, None])
    stretches = STRETCHES[np.column_stack(np.divmod(votes.argmax(axis=1), len(STRETCHES)))]
    shifts = own_anchors - stretches * its_anchors
    return [
        (int(first[pair]), int(second[pair]))
        for pair in np.flatnonzero(votes.max(axis=1) >= FEWEST_ROUGH_MATCHES)
        if _coincide(
            _positions(images["blobs"][first[pair]]),
            _positions(images["blobs"][second[pair]]) @ turns[pair],
            stretches[pair],
            shifts[pair],
        )
    ]


def _positions(blobs: np.ndarray) -> np.ndarray:
    """From the image's centre. Unused places become NaN, which matches nothing."""
    return np.where(blobs > 0, blobs - np.float32((GRID - 1) / 2), np.float32("nan"))


def _votes(own: np.ndarray, its: np.ndarray) -> np.ndarray:
    """For each pair of images, how many blobs coincide at each combination of stretches along x and y."""
    reach = ROUGH_TOLERANCE + (STRETCHES[-1] - 1) * np.abs(its)
    in_x, in_y = (np.abs(own[:, :, None, k] - its[:, None, :, k]) < reach[:, None, :, k] for k in (0, 1))
    pair, a, b = np.unravel_index(np.flatnonzero(in_x & in_y), in_x.shape)
    in_x, in_y = (
        np.abs(own[pair, a, k, None] - its[pair, b, k, None] * STRETCHES) < ROUGH_TOLERANCE for k in (0, 1)
    )
    both = (in_x[:, :, None] & in_y[:, None]).reshape(len(pair), -1).view(np.uint8)
    # Every pair has a row here, since its two anchors coincide.
    return np.add.reduceat(both, np.searchsorted(pair, np.arange(len(own))), dtype=np.uint8)


def _coincide(own: np.ndarray, its: np.ndarray, stretch: np.ndarray, shift: np.ndarray) -> bool:
    """Whether two images' blobs match at the finest level of both, once the stretch and shift are refined."""
    for tolerance in (1.3 * ROUGH_TOLERANCE, COARSE_TOLERANCE):
        in_own, in_its = _matches(own[0], its[0] * stretch + shift, tolerance)
        if len(in_own) < FEWEST_FINE_MATCHES:
            return False
        stretch, shift = _fitted(own[0, in_own], its[0, in_its])
    level = np.flatnonzero(np.isfinite(own[:, 0, 0] + its[:, 0, 0]))[-1]
    matched, share = _matched(own[0], its[0], stretch, shift, COARSE_TOLERANCE)
    is_cropped = (np.abs(stretch - 1) * GRID / 2 + np.abs(shift)).max() > COARSE_TOLERANCE
    if level:
        matched, fine_share = _matched(own[level], its[level], stretch, shift, FINE_TOLERANCE)
        is_alike = (
            fine_share >= LEAST_SHARE if is_cropped else (share + fine_share) / 2 >= LEAST_SHARE_OF_WHOLE
        )
    else:
        is_alike = share >= (LEAST_SHARE_OF_COARSE_CROP if is_cropped else LEAST_SHARE)
    fewest = FEWEST_FINE_MATCHES if level else FEWEST_COARSE_MATCHES
    if not is_alike or len(matched) < fewest:
        return False
    # A regular pattern, such as the rim of a disc or the grid of a tissue microarray, matches others of its kind.
    return len(matched) - max(0, _symmetric_count(matched) - SYMMETRIC_BY_CHANCE) >= fewest


def _matched(
    own: np.ndarray, its: np.ndarray, stretch: np.ndarray, shift: np.ndarray, tolerance: float
) -> tuple[np.ndarray, float]:
    """The blobs of `own` that have a match, and their share. Blobs that a crop has cut off don't count as missed."""
    matched = own[np.unique(_matches(own, its * stretch + shift, tolerance)[0])]
    in_view = min(_count_inside(its * stretch + shift), _count_inside((own - shift) / stretch))
    return matched, len(matched) / max(1, in_view)


def _symmetric_count(points: np.ndarray) -> int:
    """The most points that fall on other points when the whole set is mirrored or turned, and then shifted."""
    shifts = (points[:, None] - (points @ ORIENTATIONS[1:])[:, None]).reshape(len(ORIENTATIONS) - 1, -1, 2)
    most = 0
    # Equal shifts may lie either side of a cell's edge, so the grid is laid in four places.
    for offset in product((0, 0.5), repeat=2):
        cells = (
            np.floor(shifts / COARSE_TOLERANCE + offset) @ (1, GRID)
            + np.arange(len(shifts))[:, None] * GRID**2
        )
        most = max(most, int(np.unique(cells, return_counts=True)[1].max()))
    return most


def _fitted(own: np.ndarray, its: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The stretch and shift along x and y that take `its` points to `own`, by least squares."""
    a, b = own - own.mean(axis=0), its - its.mean(axis=0)
    # The ones give a stretch of 1 to points that lie in a line.
    stretch = (((a * b).sum(axis=0) + 1) / ((b * b).sum(axis=0) + 1)).clip(STRETCHES[0], STRETCHES[-1])
    return stretch, own.mean(axis=0) - stretch * its.mean(axis=0)


def _matches(own: np.ndarray, its: np.ndarray, tolerance: float) -> tuple[np.ndarray, ...]:
    return np.nonzero(np.square(own[:, None] - its).sum(axis=2) < tolerance**2)


def _count_inside(points: np.ndarray) -> int:
    return int(np.count_nonzero(np.abs(points).max(axis=1) < GRID / 2 - EDGE))
