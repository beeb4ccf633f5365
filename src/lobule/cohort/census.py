"""How many patients, images and objects a cohort has, overall and by group."""

from collections import Counter, defaultdict
from typing import Any

from lobule.annotations import ClassMap
from lobule.cohort.facts import class_name
from lobule.cohort.inventory import Inventory


def describe_slides(inventory: Inventory, class_map: ClassMap) -> list[dict[str, Any]]:
    """Objects are counted under their class, or under their label if it has none."""
    slides = []
    for entry, facts in inventory.rows():
        objects: Counter[str] = Counter()
        for labels in facts.labels.values():
            for label, count in labels.items():
                objects[class_name(class_map, label) or label] += count
        slides.append(
            {
                "slide_id": entry.slide_id,
                "patient_id": entry.patient_id,
                "site": entry.site,
                "label": entry.label,
                "row": entry.row,
                "width": facts.extent[2],
                "height": facts.extent[3],
                "mpp": facts.mpp,
                "scanner": facts.scanner,
                "annotated": bool(entry.annotations),
                "objects": {name: count for name, count in objects.items() if count},
            }
        )
    return slides


def count_groups(slides: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, list]] = {
        by: defaultdict(list) for by in ("class", "label", "site", "scanner", "patient")
    }
    for slide in slides:
        for name, count in slide["objects"].items():
            groups["class"][name].append(slide | {"objects": {name: count}})
        for by in ("label", "site", "scanner"):
            groups[by][slide[by] or "not given"].append(slide)
        groups["patient"][slide["patient_id"]].append(slide)
    return {by: {name: _totals(named[name]) for name in sorted(named)} for by, named in groups.items()}


def _totals(slides: list[dict[str, Any]]) -> dict[str, Any]:
    objects: Counter[str] = Counter()
    for slide in slides:
        objects.update(slide["objects"])
    patients = {slide["patient_id"] for slide in slides}
    return {"patients": len(patients), "images": len(slides), "objects": dict(sorted(objects.items()))}
