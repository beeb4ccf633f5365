"""Which of a cohort's labels a task learns from, and the classes that they make."""

from collections.abc import Collection, Iterable
from typing import Any

from lobule.annotations import ClassMap
from lobule.cohort.inventory import Inventory
from lobule.errors import UserError, listed
from lobule.evaluation.metrics import grade_number
from lobule.tasks import Task, task_variants


def suited_task(name: str, preferred: str | None, inventory: Inventory) -> Task:
    """The task on the `preferred` kind of label if the cohort has any, else on its first kind that it has."""
    variants = sorted(task_variants(name), key=lambda task: task.label_kind != preferred)
    usable = (
        task for task in variants if any(inventory.labels(e, task.label_kind) for e, _ in inventory.rows())
    )
    return next(usable, variants[0])


def find_classes(
    inventory: Inventory, patients: Collection[str], spec: Any, kind: str, task: str = ""
) -> ClassMap:
    entries = [entry for entry, _ in inventory.rows() if entry.patient_id in patients]
    return classes_of({label for entry in entries for label in inventory.labels(entry, kind)}, spec, task)


def classes_of(labels: Iterable[str], spec: Any, task: str) -> ClassMap:
    class_map = ClassMap.build(spec, sorted(labels))
    if task != "grading" or len(class_map.names) < 2:
        return class_map
    ranks = {name: grade_number(name) for name in class_map.names}
    known = {name: rank for name, rank in ranks.items() if rank is not None}
    if len(set(known.values())) == len(ranks):
        if spec is None and max(known.values()) < 20:
            # Grade 3 is two steps from grade 1, even if no lesion has grade 2.
            spelt = {rank: name for name, rank in known.items()}
            return ClassMap.build([spelt.get(rank, str(rank)) for rank in range(min(spelt), max(spelt) + 1)])
        return ClassMap(tuple(sorted(known, key=known.__getitem__)), class_map.targets)
    if spec is None:
        raise UserError(
            f"The grades' order can't be told from their labels: {listed(class_map.names)}. List them from the "
            "lowest, and leave others out, as in 'classes={mild:mild,severe:severe,ungradable:ignore}'."
        )
    return class_map
