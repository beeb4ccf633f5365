"""The structures of a synthetic breast section, such as ducts and lobules. Lengths are in microns."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import cv2
import numpy as np
import shapely
from numpy.random import Generator
from shapely import Polygon

from lobule.demo.geometry import GRID_UM, as_points, blob, fill, lattice, noise, rounded, voronoi_tiles

PATTERNS = ("solid", "cribriform", "comedo")
PATTERN_ODDS_BY_GRADE = {1: (0.3, 0.6, 0.1), 2: (0.4, 0.35, 0.25), 3: (0.3, 0.1, 0.6)}
ACINUS_PITCH_UM = {"tight": 30.0, "loose": 35.0}


@dataclass(eq=False)
class Structure:
    """An outlined piece of anatomy, with the structures inside it as its `parts`."""

    label: str
    outline: Polygon
    parts: list["Structure"] = field(default_factory=list)
    pattern: str | None = None
    grade: int | None = None
    involution: int | None = None
    id: str = ""
    parent: str | None = None

    def walk(self) -> Iterator["Structure"]:
        """This structure and all within it, each before its parts."""
        yield self
        for part in self.parts:
            yield from part.walk()

    def find(self, *labels: str) -> list["Structure"]:
        """This structure and those within it that have any of the labels."""
        return [structure for structure in self.walk() if structure.label in labels]

    @property
    def solid(self) -> Polygon:
        """The outline without its parts."""
        return self.outline.difference(shapely.union_all([part.outline for part in self.parts]))


def make_duct(rng: Generator, outline: Polygon, grade: int) -> Structure:
    """A DCIS duct with a solid, cribriform or comedo pattern, whose odds depend on the grade."""
    pattern = PATTERNS[rng.choice(len(PATTERNS), p=PATTERN_ODDS_BY_GRADE[grade])]
    radius = shapely.maximum_inscribed_circle(outline, 1.0).length
    parts = []
    if pattern == "comedo":
        core = outline.buffer(-radius * rng.uniform(0.42, 0.58))
        ragged = blob(rng, shapely.get_coordinates(core.centroid)[0], (core.area / 2.8) ** 0.5, wobble=0.12)
        parts = [Structure("necrosis", rounded(core.intersection(ragged), 7))]
    if pattern == "cribriform":
        inner = outline.buffer(-14)
        for tile in voronoi_tiles(lattice(rng, outline.buffer(-18), rng.uniform(34, 42)), inner):
            room = shapely.maximum_inscribed_circle(tile, 0.5)
            size = max(room.length - 4, 4) * rng.uniform(0.7, 1.05)
            hole = blob(rng, shapely.get_coordinates(room)[0], size, stretch=rng.uniform(1, 1.3), wobble=0.03)
            parts.append(Structure("lumen", rounded(hole.intersection(tile), 2)))
    parts = [part for part in parts if not part.outline.is_empty]
    return Structure("duct", outline, parts, pattern=pattern if parts else "solid", grade=grade)


def make_invasive_field(rng: Generator, outline: Polygon, grade: int) -> Structure:
    """A field of invasive carcinoma, in small, crooked nests and cords."""
    nests = []
    for tile in voronoi_tiles(lattice(rng, outline.buffer(-12), 58, jitter=0.25), outline):
        heading = rng.uniform(0, 7) + rng.normal(0, 0.7, 9).cumsum()
        path = as_points((9 * np.exp(1j * heading)).cumsum())
        path += shapely.get_coordinates(tile.centroid) - path.mean(axis=0)
        cells = shapely.buffer(shapely.points(path), rng.uniform(9, 19, len(path)), quad_segs=4)
        nest = rounded(shapely.union_all(cells).intersection(tile.buffer(-4.5)), 7.5)
        if nest.area > 250:
            nests.append(Structure("nest", nest, grade=grade))
    return Structure("invasive", outline, nests, grade=grade)


def make_lobule(rng: Generator, outline: Polygon, packing: str) -> Structure:
    """A lobule of acini, sometimes with a dilated one or a fat cell, and with capillaries between them."""
    pitch = ACINUS_PITCH_UM[packing]
    centres = lattice(rng, outline.buffer(-10), pitch, jitter=0.13)
    if len(centres) > 15 and rng.random() < 0.4:
        distance = np.linalg.norm(centres - centres[rng.integers(len(centres))], axis=1)
        centres = centres[(distance == 0) | (distance > 1.15 * pitch)]
    made = Structure("lobule", outline)
    for tile in voronoi_tiles(centres, outline):
        radius = tile.area**0.5 * rng.uniform(0.41, 0.52)
        centre = shapely.get_coordinates(tile.centroid)[0]
        oval = blob(rng, centre, radius, stretch=rng.uniform(1, 1.7), wobble=0.04)
        body = oval.intersection(tile.buffer(-1.3))
        inradius = shapely.maximum_inscribed_circle(body, 0.5).length if body.area else 0.0
        body = rounded(body, 0.92 * inradius)
        if inradius < 9 or body.area < 290:
            continue
        if rng.random() < 0.025:
            made.parts.append(Structure("fat", body, [Structure("adipocyte", body.buffer(-0.8))]))
        else:
            lumen = body.buffer(-min(8.3, 0.75 * inradius))
            made.parts.append(Structure("acinus", body, [Structure("lumen", lumen)]))
    acini = len(made.find("acinus"))
    made.involution = _involution(acini, packing)
    gaps = lattice(rng, made.solid.buffer(-4.6, quad_segs=2), 4)
    for centre in rng.permutation(gaps)[: 2 + acini // 8]:
        capillary = make_vessel(rng, blob(rng, centre, 4, stretch=1.15, wobble=0.01))
        if not any(capillary.outline.intersects(part.outline) for part in made.parts):
            made.parts.append(capillary)
    return made


def _involution(acini: int, packing: str) -> int:
    """The six levels of de Bel et al.: by count, and within a pair of levels by packing."""
    if acini > 40:
        return 0
    if acini < 10:
        return 5
    return (1 if acini > 25 else 3) + (packing == "loose")


def make_vessel(rng: Generator, outline: Polygon) -> Structure:
    """A vessel: a wall with blood inside it."""
    wall = outline.area**0.5 * rng.uniform(0.1, 0.16)
    return Structure("vessel", outline, [Structure("blood", rounded(outline, 0.5, inset=wall))])


def make_fat(rng: Generator, outline: Polygon) -> Structure:
    """A lobe of fat cells."""
    tiles = voronoi_tiles(lattice(rng, outline, rng.uniform(44, 56), jitter=0.2), outline)
    cells = [rounded(tile, tile.area**0.5 * rng.uniform(0.2, 0.32), inset=0.7) for tile in tiles]
    cells = [cell for cell in cells if not cell.is_empty]
    lobe = shapely.union_all(shapely.buffer(cells, 8, quad_segs=3)).buffer(-7, quad_segs=3)
    return Structure("fat", lobe, [Structure("adipocyte", cell) for cell in cells])


def distance_to(structures: list[Structure], side_um: float) -> np.ndarray:
    """A field of the distance in microns to the nearest structure, which is at most the slide's side."""
    outside = np.ones((round(side_um / GRID_UM),) * 2, np.uint8)
    for structure in structures:
        fill(outside, structure.outline, 0, GRID_UM)
    return np.minimum(cv2.distanceTransform(outside, cv2.DIST_L2, 5), side_um / GRID_UM) * GRID_UM


def fibre_directions(rng: Generator, tissue: Structure, side_um: float) -> np.ndarray:
    """A field of the collagen's angle. It sweeps across open stroma and wraps around the structures in it."""
    distance = distance_to(tissue.find("duct", "lobule", "fat", "nest"), side_um)
    down, across = np.gradient(cv2.GaussianBlur(distance, (0, 0), 2))
    # A fibre has no head or tail, so directions are blended as doubled angles.
    wrapping = (down - 1j * across) ** 2 * 4 * np.exp(-distance / 22)
    sweep = rng.uniform(0, 7) + 1.3 * noise(rng, len(distance), 170 / GRID_UM)
    return np.angle(wrapping + np.cos(sweep) + 1j * np.sin(sweep)) / 2
