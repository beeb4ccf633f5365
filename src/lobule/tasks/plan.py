"""Classes, scale and patch size: given by the user, or worked out from the training patients' annotations."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np

from lobule.annotations import ClassMap
from lobule.cohort.inventory import Inventory, RowFacts, class_name
from lobule.data.tiling import Scale
from lobule.errors import UserError, listed
from lobule.settings import PATCH_MULTIPLE, Settings

# The smallest class's objects get one to two times this many pixels across.
OBJECT_PIXELS = 32
# Nuclei are clear at 20x; finer costs four times as much for little.
FINEST_MPP, COARSEST_MPP = 0.5, 16.0
NUCLEUS_UM = 8.0
OBJECTS_PER_PATCH = 2.5
# A labelled image is shrunk to fit one patch of this side, unless that would lose its cells.
IMAGE_PIXELS, MOST_SHRINKING = 256, 4
# Cells and tiles of tissue are classified at 20x, and lesions graded at 10x.
PATCH_MPP, PATCH_PIXELS = {"classification": 0.5, "grading": 1.0}, {"classification": 64, "grading": 192}
SMALLEST_PATCH, LARGEST_PATCH = 96, 512


@dataclass(frozen=True)
class Plan:
    task: str
    class_map: ClassMap
    scale: Scale
    patch: int
    diameters: dict[str, float]
    """Each class's typical object, in the model's pixels."""
    labels: str | None = None
    """The kind of label, for a task that can learn from several."""
    options: dict[str, float] = field(default_factory=dict)
    """The settings of this task alone that shape its labels or its predictions."""

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"class_map": self.class_map.to_json(), "scale": vars(self.scale)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Plan":
        parts: dict[str, Any] = {
            "class_map": ClassMap.from_json(stored["class_map"]),
            "scale": Scale(**stored["scale"]),
        }
        return cls(**stored | parts)


def make_plan(
    inventory: Inventory, patients: Collection[str], class_map: ClassMap, kind: str, settings: Settings
) -> Plan:
    entries = [
        entry for entry, _ in inventory.rows() if entry.patient_id in patients and entry.has_labels(kind)
    ]
    present = sorted({name for entry in entries for name in inventory.classes(entry, class_map, kind)})
    if not present:
        what = "`label`" if kind == "images" else f"{kind} in their `annotations`"
        raise UserError(
            f"{inventory.cohort.path}: the training patients have no {what} of any class "
            f"({listed(class_map.names) or 'none found'}). Check that column, and that the model suits it."
        )
    rows, in_microns = (
        [inventory.facts[entry.slide_id] for entry in entries],
        _works_in_microns(inventory, kind, settings),
    )
    native = median(facts.mpp or 1.0 for facts in rows) if in_microns else 1.0
    task = settings.model.task
    in_patches = task in PATCH_MPP and kind != "images"
    if in_patches:
        sizes, suited = {}, PATCH_MPP[task]
    elif kind == "images":
        side = median(max(facts.extent[2:]) for facts in rows)
        sizes = dict.fromkeys(present, side * native)
        suited = native * min(2.0 ** math.ceil(math.log2(side / IMAGE_PIXELS)), MOST_SHRINKING)
    else:
        sizes = (
            dict.fromkeys(present, NUCLEUS_UM)
            if kind == "points"
            else _typical_diameters(rows, class_map, in_microns)
        )
        suited = 2.0 ** math.floor(math.log2(min(sizes.values()) / OBJECT_PIXELS))

    if not in_microns:
        scale = Scale(None, 1.0 if settings.scale == "pixels" else max(1.0, suited))
    else:
        scale = Scale(
            float(settings.scale or max(min(max(suited, FINEST_MPP), COARSEST_MPP), float(f"{native:.2g}")))
        )
    diameters = {name: round(size / (scale.mpp or scale.pixels), 1) for name, size in sizes.items()}
    patch = settings.patch or (PATCH_PIXELS[task] if in_patches else _patch(max(diameters.values()), kind))
    labels = kind if task in PATCH_MPP else None
    return Plan(task, class_map, scale, patch, diameters, labels, _options(settings, class_map, kind, scale))


def _options(settings: Settings, class_map: ClassMap, kind: str, scale: Scale) -> dict[str, float]:
    task, border = (settings.model.task, kind), settings.border
    if task == ("classification", "areas"):
        return {"largest_tile": settings.largest_tile}
    if task == ("grading", "areas"):
        learnt = bool(settings.loss.agreement and (settings.readers or settings.data.readers))
        return {"margin_um": settings.margin_um, "crops": settings.crops, "reader_agreement": learnt}
    if task[0] != "segmentation" or border.of is None:
        return {}
    if not class_name(class_map, border.of):
        raise UserError(
            f"border.of: '{border.of}' is none of the classes ({listed(class_map.names)}). "
            "Name the class of the acini, or set border.of=null."
        )
    return {
        "border_class": class_map.index(border.of) or 0,
        "border_pixels": max(1.0, scale.pixels_in(border.um)),
    }


def _patch(largest: float, kind: str) -> int:
    if kind == "images":
        return min(PATCH_MULTIPLE * max(2, math.ceil(largest / PATCH_MULTIPLE)), IMAGE_PIXELS)
    patch = PATCH_MULTIPLE * round(OBJECTS_PER_PATCH * largest / PATCH_MULTIPLE)
    return min(max(patch, SMALLEST_PATCH), LARGEST_PATCH)


def _works_in_microns(inventory: Inventory, kind: str, settings: Settings) -> bool:
    """Plain images that all lack a pixel size are taken as they are. A mixture can't be."""
    needed = kind == "points" or (settings.model.task, kind) == ("grading", "areas")
    if settings.scale == "pixels":
        if needed:
            raise UserError(
                "scale=pixels: this task measures in microns. Give the images' pixel size as `mpp` instead."
            )
        return False
    rows = [(entry, facts) for entry, facts in inventory.rows() if entry.has_labels(kind)]
    if not (needed or settings.scale) and not any(facts.mpp or facts.whole_slide for _, facts in rows):
        return False
    lacking = [entry for entry, facts in rows if not facts.mpp]
    try:
        return not lacking or bool(inventory.case(lacking[0]).slide.require_mpp())
    except UserError as error:
        place = f"{inventory.cohort.path}, row {listed(entry.row for entry in lacking)}"
        alternative = "" if needed else " Or work in pixels, with scale=pixels."
        raise UserError(f"{place}: {error}{alternative}") from error


def _typical_diameters(rows: list[RowFacts], class_map: ClassMap, in_microns: bool) -> dict[str, float]:
    """The size of the object that a class's median pixel is in, which specks in a mask don't sway.

    Objects weigh by their pixels and not their area in microns, so one image with too large a pixel size can't either.
    """
    samples: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for facts in rows:
        unit = facts.mpp if in_microns and facts.mpp else 1.0
        for label, diameters in facts.diameters.items():
            if name := class_name(class_map, label):
                objects_each = facts.labels["areas"][label] / len(diameters)
                samples[name] += [(size * unit, objects_each * size**2) for size in diameters]
    typical = {}
    for name in sorted(samples):
        sizes, weights = np.transpose(samples[name])
        typical[name] = float(np.quantile(sizes, 0.5, weights=weights, method="inverted_cdf"))
    return typical
