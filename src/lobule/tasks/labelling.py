"""Fitting a task to a cohort: which of its labels are learnt, the classes that they make, and the plan."""

from collections.abc import Collection
from typing import Any

from lobule.annotations import ClassMap
from lobule.cohort.inventory import Inventory
from lobule.data.tiling import Scale
from lobule.errors import UserError, listed
from lobule.settings import Settings
from lobule.tasks import load_task, task_variants
from lobule.tasks.base import PixelTask
from lobule.tasks.plan import Plan, TrainingImages

# Nuclei are clear at 20x; finer costs four times as much for little.
FINEST_MPP, COARSEST_MPP = 0.5, 16.0


def suited_task(name: str, preferred: str | None, inventory: Inventory) -> PixelTask:
    """The task on the `preferred` kind of label if the cohort has any, else on the first kind that it has."""
    variants = sorted(task_variants(name), key=lambda task: task.label_kind != preferred)
    usable = (
        task for task in variants if any(inventory.labels(e, task.label_kind) for e, _ in inventory.rows())
    )
    return next(usable, variants[0])


def find_classes(
    inventory: Inventory, patients: Collection[str], classes: Any, kind: str, task: str = ""
) -> ClassMap:
    """The classes that these patients' labels of one kind make under the `classes` setting.

    Args:
        task: The name of the task, if it is to have its say, as grading does in their order.
    """
    entries = [entry for entry, _ in inventory.rows() if entry.patient_id in patients]
    labels = {label for entry in entries for label in inventory.labels(entry, kind)}
    return (
        load_task(task, kind).class_map(labels, classes) if task else ClassMap.build(classes, sorted(labels))
    )


def make_plan(
    inventory: Inventory, patients: Collection[str], class_map: ClassMap, task: PixelTask, settings: Settings
) -> Plan:
    """The scale and patch size that the user gave, or else those that suit the training `patients`."""
    kind, name = task.label_kind, settings.model.task
    entries = [
        entry for entry, _ in inventory.rows() if entry.patient_id in patients and entry.has_labels(kind)
    ]
    present = sorted({found for entry in entries for found in inventory.classes(entry, class_map, kind)})
    if not present:
        what = f"{kind} in their `annotations`" if task.has_shapes else "`label`"
        raise UserError(
            f"{inventory.cohort.path}: the training patients have no {what} of any class "
            f"({listed(class_map.names) or 'none found'}). Check that column, and that the model suits it."
        )
    facts = [inventory.facts[entry.slide_id] for entry in entries]
    images = TrainingImages(facts, class_map, present, _works_in_microns(inventory, task, settings))
    sizes = task.sizes(images)
    if images.in_microns:
        # No finer than the images themselves.
        suited = max(min(max(sizes.pixel, FINEST_MPP), COARSEST_MPP), float(f"{images.mpp:.2g}"))
        scale = Scale(float(settings.scale or suited))
    else:
        scale = Scale(None, 1.0 if settings.scale == "pixels" else max(1.0, sizes.pixel))
    diameters = {key: round(size / (scale.mpp or scale.pixels), 1) for key, size in sizes.diameters.items()}
    patch = settings.patch or task.default_patch(diameters)
    options = task.spec.read_options(settings.task_options) | task.plan_options(settings, class_map, scale)
    return Plan(
        name, class_map, scale, patch, diameters, kind if len(task_variants(name)) > 1 else None, options
    )


def _works_in_microns(inventory: Inventory, task: PixelTask, settings: Settings) -> bool:
    """Plain images that all lack a pixel size are taken as they are. If only some lack one, that is an error."""
    if settings.scale == "pixels":
        if task.needs_microns:
            raise UserError(
                "scale=pixels: this task measures in microns. Give the images' pixel size as `mpp` instead."
            )
        return False
    rows = [(entry, facts) for entry, facts in inventory.rows() if entry.has_labels(task.label_kind)]
    if not (task.needs_microns or settings.scale or any(facts.mpp or facts.whole_slide for _, facts in rows)):
        return False
    lacking = [entry for entry, facts in rows if not facts.mpp]
    try:
        return not lacking or bool(inventory.case(lacking[0]).slide.require_mpp())
    except UserError as error:
        place = f"{inventory.cohort.path}, row {listed(entry.row for entry in lacking)}"
        alternative = "" if task.needs_microns else " Or work in pixels, with scale=pixels."
        raise UserError(f"{place}: {error}{alternative}") from error
