"""The parts of a synthetic breast section. Lengths are in microns."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import cv2
import numpy as np
import shapely
from numpy.random import Generator
from scipy.spatial import KDTree
from shapely import Polygon

# Organic outlines and point patterns. Lengths are in microns.


def blob(
    rng: Generator, centre: np.ndarray, radius: float, *, stretch: float = 1.0, wobble: float = 0.05
) -> Polygon:
    """A smooth, uneven oval of about the area of a circle, `stretch` times as long as it is wide."""
    turn = np.linspace(0, 2 * np.pi, int(np.clip(radius, 16, 64)), endpoint=False)
    orders = np.arange(2, 7)[:, None]
    waves = rng.normal(0, 2 * wobble / orders) * np.cos(orders * turn + rng.uniform(0, 7, orders.shape))
    oval = np.cos(turn) * stretch**0.5 + 1j * np.sin(turn) / stretch**0.5
    ring = radius * np.exp(waves.sum(axis=0)) * oval * np.exp(1j * rng.uniform(0, np.pi))
    return Polygon(centre + as_points(ring))


def rounded(shape: shapely.Geometry, radius: float, inset: float = 0.0) -> Polygon:
    """The largest piece of a shape once it is inset and its corners are rounded. It may be empty."""
    core = shapely.get_parts(shapely.buffer(shape, -radius - inset, quad_segs=4))
    return max(core, key=shapely.area).buffer(radius, quad_segs=6)


def lattice(rng: Generator, region: Polygon, pitch: float, jitter: float = 0.15) -> np.ndarray:
    """Evenly packed points in a region: a turned hexagonal lattice, shaken by a share of its pitch."""
    if region.is_empty:
        return np.empty((0, 2))
    left, top, right, bottom = region.bounds
    reach = int(np.hypot(right - left, bottom - top) / pitch * 0.6) + 1
    row, column = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1)
    grid = (column + row % 2 / 2 + 1j * row * 0.866) * np.exp(1j * rng.uniform(0, np.pi))
    points = (as_points(grid) + rng.normal(0, jitter, (len(grid), 2))) * pitch
    points += (left + right) / 2, (top + bottom) / 2
    return points[shapely.contains_xy(region, *points.T)]


def jostled(rng: Generator, region: Polygon, pitch: float) -> np.ndarray:
    """Points packed as cells are, evenly but in no rows, with the outermost lining the region's edge."""
    points = lattice(rng, region.buffer(0.55 * pitch, quad_segs=2), pitch, jitter=0.5)
    for _ in range(6):
        first, second = KDTree(points).query_pairs(pitch, output_type="ndarray").T
        offset = points[second] - points[first]
        push = 0.45 * offset * (pitch / np.linalg.norm(offset, axis=1, keepdims=True).clip(1e-6) - 1)
        np.add.at(points, second, push)
        np.add.at(points, first, -push)
        strayed = ~shapely.contains_xy(region, *points.T)
        ways_back = shapely.shortest_line(shapely.points(points[strayed]), region)
        points[strayed] = shapely.get_coordinates(ways_back)[1::2]
    return points


def around(
    rng: Generator, shape: Polygon, inset: float, pitch: float, jitter: float
) -> tuple[np.ndarray, np.ndarray]:
    """Points in single file just inside an outline, and the outline's direction at each."""
    ring = shapely.get_coordinates(shape.exterior) @ np.array([1, 1j])
    travelled = np.r_[0, np.abs(np.diff(ring)).cumsum()]
    count = max(int((travelled[-1] - 2 * np.pi * inset) / pitch), 1)
    stops = (np.arange(count) + rng.random() + rng.normal(0, jitter, count)) * travelled[-1] / count
    behind, here, ahead = (np.interp((stops + step) % travelled[-1], travelled, ring) for step in (-3, 0, 3))
    direction = np.angle(ahead - behind)
    inward = 1j * np.exp(1j * direction) * (1 if shape.exterior.is_ccw else -1)
    return as_points(here + inset * inward), direction


def mosaic(points: np.ndarray, region: Polygon) -> np.ndarray:
    """Share a region out among the points in it, each taking what is nearest."""
    tiles = shapely.voronoi_polygons(shapely.multipoints(points), extend_to=region)
    return shapely.intersection(shapely.get_parts(tiles), region)


def as_points(plane: np.ndarray) -> np.ndarray:
    """Complex numbers, which are easy to turn, as (x, y)."""
    return np.stack([plane.real, plane.imag], axis=-1)


# The parts of a breast section, and what each holds. Lengths are in microns.

PATTERNS = ("solid", "cribriform", "comedo")
PATTERN_ODDS_BY_GRADE = {1: (0.3, 0.6, 0.1), 2: (0.4, 0.35, 0.25), 3: (0.3, 0.1, 0.6)}
ACINUS_PITCH_UM = {"tight": 30.0, "loose": 35.0}


@dataclass(eq=False)
class Structure:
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
        return [structure for structure in self.walk() if structure.label in labels]

    @property
    def solid(self) -> Polygon:
        """What the parts leave free."""
        return self.outline.difference(shapely.union_all([part.outline for part in self.parts]))


def duct(rng: Generator, outline: Polygon, grade: int) -> Structure:
    pattern = PATTERNS[rng.choice(len(PATTERNS), p=PATTERN_ODDS_BY_GRADE[grade])]
    radius = shapely.maximum_inscribed_circle(outline, 1.0).length
    parts = []
    if pattern == "comedo":
        core = outline.buffer(-radius * rng.uniform(0.42, 0.58))
        ragged = blob(rng, shapely.get_coordinates(core.centroid)[0], (core.area / 2.8) ** 0.5, wobble=0.12)
        parts = [Structure("necrosis", rounded(core.intersection(ragged), 7))]
    if pattern == "cribriform":
        inner = outline.buffer(-14)
        for tile in mosaic(lattice(rng, outline.buffer(-18), rng.uniform(34, 42)), inner):
            room = shapely.maximum_inscribed_circle(tile, 0.5)
            size = max(room.length - 4, 4) * rng.uniform(0.7, 1.05)
            hole = blob(rng, shapely.get_coordinates(room)[0], size, stretch=rng.uniform(1, 1.3), wobble=0.03)
            parts.append(Structure("lumen", rounded(hole.intersection(tile), 2)))
    parts = [part for part in parts if not part.outline.is_empty]
    return Structure("duct", outline, parts, pattern=pattern if parts else "solid", grade=grade)


def invasive(rng: Generator, outline: Polygon, grade: int) -> Structure:
    """A field of small, crooked nests and cords."""
    nests = []
    for tile in mosaic(lattice(rng, outline.buffer(-12), 58, jitter=0.25), outline):
        heading = rng.uniform(0, 7) + rng.normal(0, 0.7, 9).cumsum()
        path = as_points((9 * np.exp(1j * heading)).cumsum())
        path += shapely.get_coordinates(tile.centroid) - path.mean(axis=0)
        cells = shapely.buffer(shapely.points(path), rng.uniform(9, 19, len(path)), quad_segs=4)
        nest = rounded(shapely.union_all(cells).intersection(tile.buffer(-4.5)), 7.5)
        if nest.area > 250:
            nests.append(Structure("nest", nest, grade=grade))
    return Structure("invasive", outline, nests, grade=grade)


def lobule(rng: Generator, outline: Polygon, packing: str) -> Structure:
    """Acini, now and then a dilated one or a fat cell, and capillaries in the stroma between them."""
    pitch = ACINUS_PITCH_UM[packing]
    centres = lattice(rng, outline.buffer(-10), pitch, jitter=0.13)
    if len(centres) > 15 and rng.random() < 0.4:
        distance = np.linalg.norm(centres - centres[rng.integers(len(centres))], axis=1)
        centres = centres[(distance == 0) | (distance > 1.15 * pitch)]
    made = Structure("lobule", outline)
    for tile in mosaic(centres, outline):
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
        capillary = vessel(rng, blob(rng, centre, 4, stretch=1.15, wobble=0.01))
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


def vessel(rng: Generator, outline: Polygon) -> Structure:
    wall = outline.area**0.5 * rng.uniform(0.1, 0.16)
    return Structure("vessel", outline, [Structure("blood", rounded(outline, 0.5, inset=wall))])


def fat(rng: Generator, outline: Polygon) -> Structure:
    tiles = mosaic(lattice(rng, outline, rng.uniform(44, 56), jitter=0.2), outline)
    cells = [rounded(tile, tile.area**0.5 * rng.uniform(0.2, 0.32), inset=0.7) for tile in tiles]
    cells = [cell for cell in cells if not cell.is_empty]
    lobe = shapely.union_all(shapely.buffer(cells, 8, quad_segs=3)).buffer(-7, quad_segs=3)
    return Structure("fat", lobe, [Structure("adipocyte", cell) for cell in cells])


# Quantities that vary smoothly over a slide, held on a coarse grid.

GRID_UM = 2.0
SUBPIXEL_BITS = 4


def noise(rng: Generator, side: int, grain: float) -> np.ndarray:
    """A square of smooth noise with a deviation near 1, whose features are `grain` pixels wide."""
    knots = min(int(side / grain) + 2, side)
    coarse = (rng.random((knots, knots), dtype=np.float32) - np.float32(0.5)) * np.float32(4)
    return cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC)


def fixed_point(points_um: np.ndarray, mpp: float) -> np.ndarray:
    """Coordinates as OpenCV draws them: it puts a pixel's centre, not its corner, at whole numbers."""
    return np.rint((points_um / mpp - 0.5) * 2**SUBPIXEL_BITS).astype(np.int32)


def fill(canvas: np.ndarray, shape: shapely.Geometry, value: int, mpp: float) -> None:
    rings = shapely.get_rings(shapely.get_parts(shape))
    points = [fixed_point(shapely.get_coordinates(ring), mpp) for ring in rings]
    cv2.fillPoly(canvas, points, (value,), shift=SUBPIXEL_BITS)


def at(field: np.ndarray, points_um: np.ndarray) -> np.ndarray:
    column, row = np.clip((points_um / GRID_UM).astype(int), 0, len(field) - 1).T
    return field[row, column]


def distance_to(structures: list[Structure], side_um: float) -> np.ndarray:
    """Microns to the nearest of some structures, and the slide's side where there are none."""
    outside = np.ones((round(side_um / GRID_UM),) * 2, np.uint8)
    for structure in structures:
        fill(outside, structure.outline, 0, GRID_UM)
    return np.minimum(cv2.distanceTransform(outside, cv2.DIST_L2, 5), side_um / GRID_UM) * GRID_UM


def fibre_directions(rng: Generator, tissue: Structure, side_um: float) -> np.ndarray:
    """The angle of the collagen, which sweeps across open stroma and wraps round whatever lies in it."""
    distance = distance_to(tissue.find("duct", "lobule", "fat", "nest"), side_um)
    down, across = np.gradient(cv2.GaussianBlur(distance, (0, 0), 2))
    # A fibre has no head or tail, so directions are blended as doubled angles.
    wrapping = (down - 1j * across) ** 2 * 4 * np.exp(-distance / 22)
    sweep = rng.uniform(0, 7) + 1.3 * noise(rng, len(distance), 170 / GRID_UM)
    return np.angle(wrapping + np.cos(sweep) + 1j * np.sin(sweep)) / 2
