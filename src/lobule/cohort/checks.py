"""The quick checks: everything that the inventory and the tables reveal, all at once."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from lobule.annotations import ClassMap, is_region
from lobule.cohort.facts import Facts
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Entry
from lobule.cohort.splits import Split
from lobule.errors import UserError, listed

MOST_PROBLEMS_SHOWN = 40
# A few stray shapes are common; more mean that the file belongs to another image, frame or scale.
STRAY_SHARE = 0.25


class Problem(NamedTuple):
    """An error stops training; a warning deserves a look."""

    kind: str
    message: str
    slide_id: str | None = None
    severity: str = "error"


def refuse_errors(problems: Iterable[Problem]) -> None:
    errors = [problem.message for problem in problems if problem.severity == "error"]
    if len(errors) > 1:
        lines = "".join(f"\n  - {error}" for error in errors[:MOST_PROBLEMS_SHOWN])
        rest = "\n  `lobule check` lists the rest." if len(errors) > MOST_PROBLEMS_SHOWN else ""
        raise UserError(f"{len(errors)} problems to fix:{lines}{rest}")
    if errors:
        raise UserError(errors[0])


def at_row(inventory: Inventory, entry: Entry, kind: str, text: str, severity: str = "error") -> Problem:
    return Problem(kind, f"{inventory.cohort.path}, row {entry.row}: {text}", entry.slide_id, severity)


def label_problems(inventory: Inventory, class_map: ClassMap, kind: str) -> Iterator[Problem]:
    """What would make the labels of `kind` ("areas", "points" or "images") wrong."""
    if kind != "images":
        yield from _misplaced_shapes(inventory)
    yield from _unmapped_labels(inventory, class_map, kind)
    if kind != "images" and not inventory.reading.unmarked:
        yield from _unreviewed_slides(inventory, class_map)


def _misplaced_shapes(inventory: Inventory) -> Iterator[Problem]:
    rows_of = Counter(
        path for entry in inventory.cohort.entries for path in (entry.image, *entry.annotations)
    )
    for entry, facts in inventory.rows():
        if facts.outside:
            yield _outside(inventory, entry, facts)
        core_with_own_files = rows_of[entry.image] > 1 and all(
            rows_of[path] == 1 for path in entry.annotations
        )
        if core_with_own_files and facts.in_region < (1 - STRAY_SHARE) * facts.shapes:
            text = (
                f"only {facts.in_region} of {facts.shapes} shapes lie in this row's region. Outlines and masks "
                "must be in the whole slide's frame, not the core's. "
                "If the file covers other cores, list it in their rows too."
            )
            yield at_row(inventory, entry, "outside region", text)


def _unmapped_labels(inventory: Inventory, class_map: ClassMap, kind: str) -> Iterator[Problem]:
    found: dict[str, list[Entry]] = defaultdict(list)
    for entry, _ in inventory.rows():
        for label in sorted(inventory.labels(entry, kind)):
            found[label].append(entry)
    for label, entries in found.items():
        if class_map.index(label) is None:
            text = (
                f"the label '{label}' (images: {len(entries)}) is not among the classes ({listed(class_map.names)}). "
                f"Labels found: {listed(sorted(found), 50)}. "
                "In `classes`, map it to a class, background, ignore or skip."
            )
            yield at_row(inventory, entries[0], "unmapped label", text)


def _unreviewed_slides(inventory: Inventory, class_map: ClassMap) -> Iterator[Problem]:
    def has_regions(facts: Facts) -> bool:
        labels = (*facts.region_labels, *facts.labels.get("areas", {}))
        return any(is_region(class_map.target(label)) for label in labels)

    if rows := [
        entry.row
        for entry, facts in inventory.rows()
        if entry.annotations and facts.whole_slide and not (facts.masked or has_regions(facts))
    ]:
        yield Problem(
            "unreviewed",
            f"{inventory.cohort.path}, row {listed(rows)}: whole slides without a region of interest, so what "
            "was reviewed is unknown. Draw regions labelled ROI, or say unmarked=background (everything was "
            "outlined) or unmarked=unknown (only some things were).",
        )


def _outside(inventory: Inventory, entry: Entry, facts: Facts) -> Problem:
    many = len(facts.outside) > STRAY_SHARE * facts.shapes
    text = (
        f"{len(facts.outside)} of {facts.shapes} shapes in {listed(path.name for path in entry.annotations)} lie "
        f"outside {entry.image.name} (ids {listed(facts.outside, 5)}). Were they drawn on this image, at full size?"
    )
    return at_row(inventory, entry, "outside slide", text, "error" if many else "warning")


def fold_problems(inventory: Inventory, split: Split, class_map: ClassMap, kind: str) -> Iterator[Problem]:
    classes_of: dict[str, set[str]] = defaultdict(set)
    annotated = set()
    for entry, _ in inventory.rows():
        classes_of[entry.patient_id] |= inventory.classes(entry, class_map, kind)
        if entry.has_labels(kind):
            annotated.add(entry.patient_id)
    for fold in split.folds():
        for side, patients in (("held-out", fold.held_out), ("training", fold.training)):
            missing = [name for name in class_map.names if not any(name in classes_of[p] for p in patients)]
            if missing and annotated.intersection(patients):
                text = f"{fold.name} has no {listed(missing)} among its {side} patients."
                yield Problem("class missing from fold", text, severity="warning")
        if not annotated.intersection(fold.training):
            yield Problem(
                "empty fold", f"{fold.name} has no annotated patient to train on. Annotate more patients."
            )
