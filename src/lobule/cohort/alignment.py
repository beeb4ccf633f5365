"""Measuring whether annotations sit on what their image shows.

Whatever an outline is drawn around, a nucleus, a duct or the tissue, the stain changes where the outline runs, and a
cell's point lies on a spot that is darker than its surroundings. So the shapes are painted, and the edges of that
painting are correlated with the edges of the image. If the correlation is poor, it is measured again for each usual
mistake: flipped, turned, x and y swapped, another scale. `plausibility.py` judges the results.

Only a few small blocks of the image are read, at a resolution that suits the shapes.
"""

import math
from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any, NamedTuple, cast

import cv2
import numpy as np
import pandas as pd
import shapely

from lobule.annotations import is_region
from lobule.annotations.classes import label_key
from lobule.annotations.geometry import PolygonPainter
from lobule.cohort.cases import Case
from lobule.frame import Box, Window
from lobule.slides.tissue import TYPICAL_MPP

# The image is read in square blocks of this many working pixels, of which the richest few are compared.
BLOCK, MOST_BLOCKS = 256, 3
# In working pixels: the width of an edge, the least radius of a typical object, and the side of one vote's square.
EDGE_SIGMA, OBJECT_RADIUS, VOTE_SIDE = 3.0, 2.5, 8
EDGE_KERNEL = 15
LOOSENESS = 4  # how much coarser large regions are compared as well
STRONG_EDGE = 6.0  # in grey levels
NUCLEUS_RADIUS_UM, LARGEST_CELL_RADIUS_UM = 4.0, 15.0
MOST_LABELS, MOST_SHAPES_SAMPLED, MOST_ANCHORS = 3, 500, 2000
# A mistake is considered only if undoing it leaves this share of the shapes on the image.
LEAST_ON_IMAGE = 0.75
# No mistake is looked for at this correlation and this many standard errors, since none would fit clearly better.
GOOD_CORRELATION, GOOD_Z = 0.5, 3.0
CUES = ("darkness", "blueness")
"""What may change at an outline. Nuclei and tissue are darker than their surroundings; lobules and tumour, bluer."""


class Fit(NamedTuple):
    """How well shapes follow one cue. The correlation is positive if they are darker, or bluer, than the rest."""

    correlation: float
    error: float
    """Its standard error, which falls with the length of outline that was compared."""

    @property
    def z(self) -> float:
        return self.correlation / self.error

    @property
    def is_good(self) -> bool:
        return abs(self.correlation) >= GOOD_CORRELATION and abs(self.z) >= GOOD_Z


NO_FIT = Fit(0.0, 1.0)
View = tuple[str | None, str, bool]


class Alignment(NamedTuple):
    """How one label's shapes in one file follow one cue."""

    file: int
    """The file's position in the manifest's row."""
    label: str | None
    """None stands for all the points."""
    cue: str
    loose: bool
    """Whether they were compared coarsely, which forgives outlines drawn some way from the edge."""
    cells: int
    """How many shapes there are, if they are points or as small as cells; otherwise 0."""
    given: Fit
    undone: dict[str, Fit]
    """The fit once each mistake is undone. Empty if anything in the file fits well as given."""
    surrounds: bool
    """Whether this is the only label of a mask, and covers most of the image's border as a background does."""

    @property
    def view(self) -> View:
        """The key under which records from different files can be compared."""
        return self.label, self.cue, self.loose

    def to_json(self) -> list[Any]:
        """The record as the inventory's cache stores it."""
        undone = {mistake: list(fit) for mistake, fit in self.undone.items()}
        return [
            self.file,
            self.label,
            self.cue,
            self.loose,
            self.cells,
            list(self.given),
            undone,
            self.surrounds,
        ]

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> "Alignment":
        """Read what `to_json` gave."""
        file, label, cue, loose, cells, given, undone, surrounds = stored
        fits = {mistake: Fit(*fit) for mistake, fit in undone.items()}
        return cls(file, label, cue, loose, cells, Fit(*given), fits, surrounds)


class Correction(NamedTuple):
    """A way to move shapes on their image: swap x and y, then scale, then mirror."""

    swap: bool = False
    mirror_x: bool = False
    mirror_y: bool = False
    scale: float = 1.0

    def apply(self, xy: np.ndarray, frame: Box) -> np.ndarray:
        """Where points go. `frame` is the image's scanned bounds."""
        xy = xy - frame[:2]
        xy = (xy[:, ::-1] if self.swap else xy) * self.scale
        return np.where([self.mirror_x, self.mirror_y], frame[2:] - xy, xy) + frame[:2]

    def source(self, window: Window, frame: Box) -> Window:
        """The window that `apply` moves onto this one."""
        corners = np.reshape(window.corners, (2, 2)) - frame[:2]
        corners = np.where([self.mirror_x, self.mirror_y], frame[2:] - corners, corners) / self.scale
        (x, y), width, height = corners.min(axis=0), window.width, window.height
        if self.swap:
            x, y, width, height = y, x, height, width
        return Window(frame.x + x, frame.y + y, width, height, window.downsample / self.scale)

    def turn(self, picture: np.ndarray) -> np.ndarray:
        """A picture of the `source` window, as it lies once it is moved."""
        picture = picture.T if self.swap else picture
        return picture[:: -1 if self.mirror_y else 1, :: -1 if self.mirror_x else 1]


AS_GIVEN = Correction()
# Each mistake, as a message describes it, and the correction that undoes it.
TURNS = {
    "are flipped left to right": Correction(mirror_x=True),
    "are flipped top to bottom": Correction(mirror_y=True),
    "are turned by 180 degrees": Correction(mirror_x=True, mirror_y=True),
    "have x and y swapped": Correction(swap=True),
    "are turned by 90 degrees anticlockwise": Correction(swap=True, mirror_x=True),
    "are turned by 90 degrees clockwise": Correction(swap=True, mirror_y=True),
    "are turned by 90 degrees and flipped": Correction(swap=True, mirror_x=True, mirror_y=True),
}
SCALES = {
    **{f"are at 1/{n} of the image's scale": Correction(scale=n) for n in (2, 4, 8, 16, 32, 64)},
    **{f"are at {n} times the image's scale": Correction(scale=1 / n) for n in (2, 4)},
}
IN_MICRONS = "are in microns, not pixels"


def measure_alignment(case: Case) -> list[Alignment]:
    """Measure how well the main labels in each of a row's annotation files follow its image."""
    image, records = _Image(case), []
    for file, shapes in case.annotations.shapes.groupby("file"):
        given, good = {}, False
        for layer in _layers(shapes, case):
            given[layer] = _fits(layer, AS_GIVEN, image)
            # Seen coarsely, a roundish section fits its own outline whichever way that is turned.
            if good := not layer.loose and any(fit.is_good for fit in given[layer]):
                break
        is_plain_mask = file in case.annotations.masks and shapes["label"].nunique() == 1
        surrounds = is_plain_mask and _covers_border(shapes["geometry"].to_numpy(), image.frame)
        for layer, fits in given.items():
            mistakes = {} if good else _possible_mistakes(layer, case)
            undone = {name: _fits(layer, correction, image) for name, correction in mistakes.items()}
            for number, cue in enumerate(CUES):
                of_cue = {name: each[number] for name, each in undone.items()}
                records.append(
                    Alignment(
                        cast(int, file),
                        layer.label,
                        cue,
                        layer.loose,
                        layer.cells,
                        fits[number],
                        of_cue,
                        surrounds,
                    )
                )
    return records


class _Points:
    """All the points of a file. Each is taken to mark a nucleus.

    Like `_Areas` it has `anchors`, a sample of its coordinates that says which blocks are worth reading.
    """

    label, loose = None, False

    def __init__(self, geometries: np.ndarray, mpp: float) -> None:
        self.cells, self._xy = len(geometries), shapely.get_coordinates(geometries)
        self.anchors = _evenly(self._xy, MOST_ANCHORS)
        self._radius = NUCLEUS_RADIUS_UM / mpp

    def downsample(self, scale: float) -> float:
        """A nucleus is as large in the image whatever scale the points were written at."""
        return self._radius / 2

    def paint(self, window: Window) -> np.ndarray:
        columns, rows = np.floor((self._xy - window[:2]) / window.downsample).astype(int).T
        inside = (columns >= 0) & (columns < window.width) & (rows >= 0) & (rows < window.height)
        picture = np.zeros((window.height, window.width), np.float32)
        picture[rows[inside], columns[inside]] = 1
        return cv2.GaussianBlur(picture, (0, 0), 1.2)


class _Areas:
    """The areas of one label in a file."""

    def __init__(self, geometries: np.ndarray, label: str, mpp: float) -> None:
        self.label, self.loose = label, False
        sample = _evenly(geometries, MOST_SHAPES_SAMPLED)
        self.anchors = _evenly(shapely.get_coordinates(sample), MOST_ANCHORS)
        # Half the width of a typical object. Holes count as objects, as in a mask of the stroma between ducts.
        rings = shapely.length(shapely.get_rings(shapely.get_parts(sample)))
        of_rings = np.quantile(rings, 0.5, weights=rings, method="inverted_cdf") / (2 * math.pi)
        radius = min(of_rings, 2 * shapely.area(sample).sum() / rings.sum())
        self.cells = len(geometries) if of_rings * mpp <= LARGEST_CELL_RADIUS_UM else 0
        # About one block for all the shapes, unless typical objects would vanish at that.
        self._coarsest = radius / OBJECT_RADIUS
        self._downsample = min(np.ptp(self.anchors, axis=0).max() / (0.7 * BLOCK), self._coarsest)
        self._painter = PolygonPainter(geometries)

    def downsample(self, scale: float) -> float:
        return scale * self._downsample

    def loosely(self) -> "_Areas | None":
        """The same areas for a coarse comparison, if they are large enough for one."""
        loose = copy(self)
        loose.loose, loose._downsample = True, LOOSENESS * max(1.0, self._downsample)
        return loose if loose._downsample <= self._coarsest else None

    def paint(self, window: Window) -> np.ndarray:
        return (self._painter.paint(window) > 0).astype(np.float32)


def _layers(shapes: pd.DataFrame, case: Case) -> Iterator[_Points | _Areas]:
    """The labels with the most outline, and then the points. Regions of interest follow nothing in the image."""
    geometries, labels = shapes["geometry"].to_numpy(), shapes["label"].to_numpy()
    if case.entry.region:
        # A tissue microarray's cores share one file.
        own = case.reaches(geometries)
        geometries, labels = geometries[own], labels[own]
    dimensions, lengths = shapely.get_dimensions(geometries), shapely.length(geometries)
    mpp = case.slide.mpp or TYPICAL_MPP
    drawn = {
        label: (dimensions == 2) & (labels == label)
        for label in sorted(set(labels[dimensions == 2]))
        if not is_region(label) and not label_key(label).startswith("ignore")
    }
    for label in sorted(drawn, key=lambda label: -lengths[drawn[label]].sum())[:MOST_LABELS]:
        areas = _Areas(geometries[drawn[label]], label, mpp)
        yield areas
        if loose := areas.loosely():
            yield loose
    if (dimensions == 0).any():
        yield _Points(geometries[dimensions == 0], mpp)


def _possible_mistakes(layer: _Points | _Areas, case: Case) -> dict[str, Correction]:
    frame, mpp, mistakes = case.slide.bounds, case.slide.mpp, TURNS | SCALES
    # At 0.25 or 0.5 µm per pixel, microns are one of the scales already.
    if mpp and all(abs(correction.scale * mpp - 1) > 1e-4 for correction in mistakes.values()):
        mistakes[IN_MICRONS] = Correction(scale=1 / mpp)
    # Shapes at too large a scale spill off the image. Trying that for all would mean reading finer levels.
    spills = not _within(layer.anchors, frame).all()
    return {
        name: correction
        for name, correction in mistakes.items()
        if (spills or correction.scale >= 1 or name == IN_MICRONS)
        and _within(correction.apply(layer.anchors, frame), frame).mean() >= LEAST_ON_IMAGE
    }


def _covers_border(geometries: np.ndarray, frame: Box) -> bool:
    left, top, right, bottom = frame.corners
    if shapely.area(geometries).sum() < 0.1 * frame.width * frame.height:
        return False
    border = shapely.box(left + 0.5, top + 0.5, right - 0.5, bottom - 0.5).exterior
    spots = shapely.line_interpolate_point(border, np.linspace(0, 1, 100, endpoint=False), normalized=True)
    _, covered = shapely.STRtree(spots).query(geometries, predicate="intersects")
    return len(set(covered)) > len(spots) / 2


class _Image:
    """The edges of an image, in blocks that are read once however many corrections are tried."""

    def __init__(self, case: Case) -> None:
        self.slide, self.frame = case.slide, case.slide.bounds
        self._edges: dict[Window, np.ndarray] = {}

    def blocks_at(self, anchors: np.ndarray, downsample: float) -> list[Window]:
        """The blocks that hold the most anchors."""
        whole = self.frame.window(2.0 ** math.floor(math.log2(max(1.0, downsample))))
        places = (anchors[_within(anchors, self.frame)] - self.frame[:2]) // (BLOCK * whole.downsample)
        across = whole.width // BLOCK + 1
        numbers, counts = np.unique((places @ [1, across]).astype(int), return_counts=True)
        blocks = []
        for number in numbers[np.argsort(-counts, kind="stable")[:MOST_BLOCKS]].tolist():
            row, column = (BLOCK * index for index in divmod(number, across))
            # The last pixel may reach past the image, where it would be read as white.
            width = min(BLOCK, int(self.frame.width // whole.downsample) - column)
            height = min(BLOCK, int(self.frame.height // whole.downsample) - row)
            if min(width, height) >= VOTE_SIDE:
                blocks.append(whole.part(column, row, width, height))
        return blocks

    def edges(self, block: Window) -> np.ndarray:
        """float32 (cue, height, width)."""
        if block not in self._edges:
            red, green, blue = cv2.split(self.slide.read_window(block).astype(np.float32))
            # The logarithm lets the step from glass to pale tissue count as much as that from tissue to a nucleus.
            darkness = 30 * np.log(270 - (red + green) / 2)
            edges = np.stack([_edges(darkness), _edges(blue - red)])
            # Strong edges are flattened, or a pen stroke would outweigh all the tissue.
            self._edges[block] = STRONG_EDGE * np.tanh(edges / STRONG_EDGE)
        return self._edges[block]


def _fits(layer: _Points | _Areas, correction: Correction, image: _Image) -> list[Fit]:
    """A fit for each cue.

    Each small square votes with its part of the covariance. Misplaced shapes get as many votes against as for, so
    the root of the votes' sum of squares is the standard error, whatever the tissue looks like, and no single dark
    spot can pass for evidence.
    """
    anchors = correction.apply(layer.anchors, image.frame)
    covariance, variance, image_energy = np.zeros((3, len(CUES)))
    drawn_energy = 0.0
    for block in image.blocks_at(anchors, layer.downsample(correction.scale)):
        painted = correction.turn(layer.paint(correction.source(block, image.frame)))
        drawn, seen = _edges(np.ascontiguousarray(painted)), image.edges(block)
        rows, columns = (np.arange(0, side, VOTE_SIDE) for side in drawn.shape)
        votes = np.add.reduceat(np.add.reduceat(drawn * seen, columns, axis=2), rows, axis=1)
        covariance += votes.sum(axis=(1, 2))
        variance += np.square(votes).sum(axis=(1, 2))
        # Only the image near the shapes counts, since a user may have outlined one object in a hundred.
        near = np.abs(drawn) > max(0.1 * np.abs(drawn).max(), 1e-3)
        drawn_energy += float(np.square(drawn).sum())
        image_energy += np.square(seen * near).sum(axis=(1, 2))
    fits = []
    for total, squares, energy in zip(covariance, variance, image_energy, strict=True):
        # Under one grey level in all, the image is flat there, and what is left is rounding.
        if energy < 1 or not squares:
            fits.append(NO_FIT)
        else:
            norm = math.sqrt(drawn_energy * energy)
            fits.append(Fit(round(float(total) / norm, 4), max(round(math.sqrt(squares) / norm, 4), 1e-4)))
    return fits


def _edges(picture: np.ndarray) -> np.ndarray:
    """Positive just inside the edge of something, negative just outside it, and 0 where nothing changes."""
    return picture - cv2.GaussianBlur(picture, (EDGE_KERNEL, EDGE_KERNEL), EDGE_SIGMA)


def _within(xy: np.ndarray, frame: Box) -> np.ndarray:
    left, top, right, bottom = frame.corners
    x, y = xy.T
    return (x >= left) & (x <= right) & (y >= top) & (y <= bottom)


def _evenly(items: np.ndarray, most: int) -> np.ndarray:
    return items[:: math.ceil(len(items) / most)]
