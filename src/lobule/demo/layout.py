"""Laying out a synthetic slide: where each structure goes. Lengths are in microns."""

from collections import Counter

import numpy as np
import shapely
from numpy.random import Generator
from shapely import Polygon

from lobule.demo.clinical import Patient
from lobule.demo.geometry import as_points, blob, lattice, rounded
from lobule.demo.structures import (
    ACINUS_PITCH_UM,
    Structure,
    make_duct,
    make_fat,
    make_invasive_field,
    make_lobule,
    make_vessel,
)

SMALLEST_DUCT_RADIUS_UM = 50.0
CLOSE_GAP_UM = 8.0


class FreeStroma:
    """The stroma that no structure has taken yet. A lattice of probes records how much room there is at each."""

    def __init__(self, rng: Generator, tissue: Polygon) -> None:
        self.rng = rng
        self.free = tissue.buffer(-6)
        self.probes = lattice(rng, self.free, 20)
        self.points = shapely.points(self.probes)
        self.clearance = shapely.distance(self.points, self.free.simplify(2).boundary)

    def claim(self, outline: Polygon) -> Polygon:
        """Mark an outline as taken, and return it."""
        self.free = self.free.difference(outline.buffer(CLOSE_GAP_UM, quad_segs=3))
        self.clearance = np.minimum(self.clearance, shapely.distance(self.points, outline.simplify(2)))
        return outline

    def place(
        self, radius: float, *, least: float, stretch: float, wobble: float, beside: Polygon | None = None
    ) -> list[Polygon]:
        """Claim an oval, shrunk to fit and moulded to its neighbours. Returns a list of it, or an empty list.

        Args:
            radius: The radius that is wanted.
            least: The smallest radius that will do.
            stretch: The oval's length over its width.
            wobble: How uneven its outline is.
            beside: An outline to place it next to.
        """
        radius = min(radius, self.clearance.max() - CLOSE_GAP_UM)
        if radius < least:
            return []
        if beside is None:
            # Snug spots come first, which keeps large spaces for large structures.
            spare = self.clearance - radius - CLOSE_GAP_UM + 1e-6
            cost = np.where(spare >= 0, np.abs(spare - 18) + self.rng.uniform(0, 40, len(spare)), np.inf)
        else:
            cost = np.where(self.clearance >= 0.9 * radius, shapely.distance(self.points, beside), np.inf)
        oval = blob(self.rng, self.probes[cost.argmin()], radius, stretch=stretch, wobble=wobble)
        return [self.claim(rounded(oval.intersection(self.free), 0.45 * radius))]


def lay_out(rng: Generator, patient: Patient, side: float, name: str) -> Structure:
    """Lay out a square slide of `side` microns, and return its tissue. The structures' ids start with `name`."""
    tissue = Structure("tissue", _tissue_outline(rng, side))
    room = FreeStroma(rng, tissue.outline)
    scale, area_mm2 = min(side / 1024, 1.0), (side / 1024) ** 2
    parts = tissue.parts

    parts += _fat(rng, room, tissue.outline, scale)
    parts += _ducts(rng, room, [patient.grade] * 2, side, touching=True)
    parts += _lobule(rng, room, patient, side)
    if patient.group == "adjacent":
        for outline in room.place(rng.uniform(125, 160) * scale, least=30, stretch=1.4, wobble=0.1):
            parts.append(make_invasive_field(rng, outline, patient.grade))
    for count in range(max(round(rng.uniform(4.5, 7.5) * area_mm2), 1)):
        grade = max(patient.grade - (rng.random() < 0.3), 1)
        parts += _ducts(rng, room, [grade], side)
        if count % 6 == 1:
            parts += _lobule(rng, room, patient, side)
        if count % 6 == 0:
            radius = (90 if patient.group == "pure" else 50) * scale
            found = room.place(radius, least=20, stretch=1.4, wobble=0.1)
            parts += [Structure("lymphoid cluster", outline) for outline in found]
    for _ in range(round(2 + 6 * area_mm2)):
        found = room.place(rng.uniform(7, 13), least=7, stretch=rng.uniform(1, 2.5), wobble=0.04)
        parts += [make_vessel(rng, outline) for outline in found]
    _assign_ids(tissue, name)
    return tissue


def _tissue_outline(rng: Generator, side: float) -> Polygon:
    """A squarish, ragged piece that leaves glass on every side."""
    turn = np.linspace(0, 2 * np.pi, 240, endpoint=False)
    orders = np.arange(2, 30)[:, None]
    waves = rng.normal(0, 0.07 / orders**1.1) * np.cos(orders * turn + rng.uniform(0, 7, orders.shape))
    radius = (np.cos(turn) ** 4 + np.sin(turn) ** 4) ** -0.25 * np.exp(waves.sum(axis=0))
    ring = as_points(radius * np.exp(1j * turn))
    ring = (ring - ring.min(axis=0)) / np.ptp(ring, axis=0)
    return Polygon((0.03 + 0.94 * ring) * side)


def _fat(rng: Generator, room: FreeStroma, tissue: Polygon, scale: float) -> list[Structure]:
    edge = shapely.get_coordinates(tissue.exterior.interpolate(rng.random(), normalized=True))[0]
    oval = blob(rng, edge, rng.uniform(170, 240) * scale, stretch=1.3, wobble=0.1)
    lobe = make_fat(rng, rounded(oval.intersection(room.free), 12))
    if not lobe.parts:
        return []
    room.claim(lobe.outline)
    return [lobe]


def _ducts(
    rng: Generator, room: FreeStroma, grades: list[int], side: float, touching: bool = False
) -> list[Structure]:
    ducts: list[Structure] = []
    for grade in grades:
        radius = min(rng.triangular(54, 66, 128), 0.14 * side)
        beside = ducts[-1].outline if touching and ducts else None
        stretch = rng.uniform(1, 1.6)
        found = room.place(radius, least=SMALLEST_DUCT_RADIUS_UM, stretch=stretch, wobble=0.05, beside=beside)
        ducts += [make_duct(rng, outline, grade) for outline in found]
    return ducts


def _lobule(rng: Generator, room: FreeStroma, patient: Patient, side: float) -> list[Structure]:
    packing = "loose" if rng.random() < 0.5 else "tight"
    acini = patient.acini_per_lobule * rng.lognormal(0, 0.18)
    radius = min(10 + ACINUS_PITCH_UM[packing] * (acini * 0.866 / np.pi) ** 0.5, 0.15 * side)
    # A lobule is left out rather than shrunk much, or crowding would hide the effect of age.
    found = room.place(radius, least=0.85 * radius, stretch=rng.uniform(1, 1.4), wobble=0.05)
    return [make_lobule(rng, outline, packing) for outline in found]


def _assign_ids(tissue: Structure, name: str) -> None:
    counts: Counter[str] = Counter()
    for structure in tissue.walk():
        counts[structure.label] += 1
        structure.id = f"{name}-{structure.label.replace(' ', '-')}-{counts[structure.label]}"
        for part in structure.parts:
            part.parent = structure.id
