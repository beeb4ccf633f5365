"""Checks of a cohort's labels and tables, and counts of what it holds."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import shapely

from lobule.annotations import ClassMap, is_region
from lobule.annotations.table import unknown_id_advice
from lobule.cohort.cases import NO_IMAGE, Case
from lobule.cohort.identifiers import match_key
from lobule.cohort.inventory import Inventory, RowFacts, class_name
from lobule.cohort.manifest import Cohort, Entry, is_image_label
from lobule.cohort.patients import scan_patients, unmatched_patients
from lobule.cohort.readers import read_readers
from lobule.cohort.splits import Split
from lobule.errors import UserError, listed
from lobule.tables import column_name

MOST_PROBLEMS_SHOWN = 40
# A few stray shapes are common; more mean that the file belongs to another image, frame or scale.
STRAY_SHARE = 0.25

PREDICTED = "unreviewed predictions"


class Problem(NamedTuple):
    """Something wrong with a cohort. An "error" stops training, and a "warning" deserves a look."""

    kind: str
    message: str
    slide_id: str | None = None
    severity: str = "error"


def refuse_errors(problems: Iterable[Problem]) -> None:
    """Raise one `UserError` that lists all the errors among the problems, if there are any."""
    errors = [problem.message for problem in problems if problem.severity == "error"]
    if len(errors) > 1:
        lines = "".join(f"\n  - {error}" for error in errors[:MOST_PROBLEMS_SHOWN])
        rest = "\n  `lobule check` lists the rest." if len(errors) > MOST_PROBLEMS_SHOWN else ""
        raise UserError(f"{len(errors)} problems to fix:{lines}{rest}")
    if errors:
        raise UserError(errors[0])


def at_row(inventory: Inventory, entry: Entry, kind: str, text: str, severity: str = "error") -> Problem:
    """A problem whose message starts with the manifest's path and the entry's row."""
    return Problem(kind, f"{inventory.cohort.path}, row {entry.row}: {text}", entry.slide_id, severity)


# Quick checks, which need only the inventory.


def missing_image_problems(cohort: Cohort) -> Iterator[Problem]:
    """Report the rows that have a bag of features but no image. Commands that read pixels refuse them."""
    if rows := sorted(entry.row for entry in cohort.entries if not entry.has_image):
        yield Problem("no image", f"{cohort.path}, row {listed(rows, 5)}: there are {NO_IMAGE}")


def label_problems(inventory: Inventory, class_map: ClassMap, kind: str) -> Iterator[Problem]:
    """Check the labels of `kind` ("areas", "points" or "images"): their place, meaning and review."""
    if not is_image_label(kind):
        yield from _misplaced_shapes(inventory)
        yield from _palette_conflicts(inventory)
    yield from _unmapped_labels(inventory, class_map, kind)
    if not is_image_label(kind) and not inventory.reading.unmarked:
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


def _palette_conflicts(inventory: Inventory) -> Iterator[Problem]:
    """Paletted masks that pair indices and colours differently, so that their classes may be swapped.

    Image optimisers renumber each file's palette on its own, and no single file shows that they did.
    """
    first_seen: dict[tuple[int, str], tuple[Entry, str]] = {}
    for entry, facts in inventory.rows():
        for name, index, colour in facts.palette:
            first_seen.setdefault((index, colour), (entry, name))
    by_index: dict[int, tuple[int, str]] = {}
    by_colour: dict[str, tuple[int, str]] = {}
    for pair, (entry, name) in first_seen.items():
        for other in (by_index.setdefault(pair[0], pair), by_colour.setdefault(pair[1], pair)):
            # One file may give two indices the same colour, and then only the indices tell its classes apart.
            if first_seen[other] != (entry, name):
                other_entry, other_name = first_seen[other]
                text = (
                    f"the masks' palettes disagree, so their classes may be swapped: index {pair[0]} is {pair[1]} in "
                    f"{name}, but index {other[0]} is {other[1]} in {other_name} (row {other_entry.row}). Set "
                    "masks=colour if the colours are the classes, as after an image optimiser, or masks=index if "
                    "the numbers are."
                )
                yield at_row(inventory, entry, "palettes differ", text)
                return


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
    def has_regions(facts: RowFacts) -> bool:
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


def _outside(inventory: Inventory, entry: Entry, facts: RowFacts) -> Problem:
    many = len(facts.outside) > STRAY_SHARE * facts.shapes
    text = (
        f"{len(facts.outside)} of {facts.shapes} shapes in {listed(path.name for path in entry.annotations)} lie "
        f"outside {entry.image.name} (ids {listed(facts.outside, 5)}). Were they drawn on this image, at full size?"
    )
    return at_row(inventory, entry, "outside slide", text, "error" if many else "warning")


def fold_problems(inventory: Inventory, split: Split, class_map: ClassMap, kind: str) -> Iterator[Problem]:
    """Check that every fold has patients to train on, and every class on both of its sides."""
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


# Checks that open every slide or another table, which `lobule check` adds to the quick ones.


def shape_problems(inventory: Inventory, case: Case) -> Iterator[Problem]:
    """Warn of shapes that were repaired or left out, and of shapes that lie off the tissue."""
    facts, shapes = inventory.facts[case.entry.slide_id], case.annotations.shapes
    for note in facts.notes:
        yield at_row(inventory, case.entry, "repaired or left out", note, "warning")
    own = case.reaches(shapes["geometry"].to_numpy())
    shapes = shapes[own & ~shapes["label"].map(is_region).to_numpy(bool)]
    on_glass = shapes["id"][~case.tissue_within(shapely.bounds(shapes["geometry"].to_numpy()))]
    if len(on_glass) and not facts.no_tissue:
        text = (
            f"{len(on_glass)} of {len(shapes)} shapes lie off the tissue of {case.entry.image.name} "
            f"(ids {listed(on_glass, 5)}). Look at its picture: are they shifted, scaled or another slide's?"
        )
        yield at_row(inventory, case.entry, "off tissue", text, "warning")


def patient_table_problems(path: Path, id_column: str | None, cohort: Cohort) -> Iterator[Problem]:
    """Doubtful columns of the clinical table, and patients that it or the manifest lacks. Raises if unreadable."""
    table, warnings = scan_patients(path, id_column)
    yield from (Problem("patients table", text, severity="warning") for text in warnings)
    only_in_table, only_in_cohort = unmatched_patients(table, cohort)
    if cohort.patients and len(only_in_cohort) == len(cohort.patients):
        text = (
            f"{path} has none of the patients of {cohort.path}: its ids are {listed(only_in_table, 3)}, and the "
            f"manifest's are {listed(only_in_cohort, 3)}. "
            "Make them agree, or name the right column as `patient_column`."
        )
        yield Problem("unmatched patient", text)
        return
    if only_in_table:
        text = f"{path}: patient {listed(only_in_table)} is not in the manifest. Compare the ids' spelling."
        yield Problem("unmatched patient", text, severity="warning")
    if only_in_cohort:
        text = (
            f"{path} has no row for patient {listed(only_in_cohort)}. Add one, or compare the ids' spelling."
        )
        yield Problem("unmatched patient", text, severity="warning")


def reader_table_problems(path: Path, object_ids: Mapping[str, set[str]]) -> Iterator[Problem]:
    """Check that every read names a slide and a shape that exist.

    `object_ids` maps each slide's id to its shapes' ids, all as `match_key`s.
    """
    reads = read_readers(path).drop_duplicates("row")
    unmatched: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for row, slide, name in zip(reads["row"], reads["slide_id"], reads["object_id"], strict=True):
        if match_key(name) not in object_ids.get(match_key(slide), ()):
            unmatched[slide].append((row, name))
    for slide, misses in unmatched.items():
        rows, names = zip(*misses, strict=True)
        lack = f"slide {slide} has no object {listed(dict.fromkeys(names), 5)}. Its picture shows the ids"
        if match_key(slide) not in object_ids:
            lack = f"the manifest has no slide {slide}. Use its slide_id"
        advice = unknown_id_advice(names, object_ids.get(match_key(slide), ()))
        yield Problem("unmatched read", f"{path}, row {listed(rows, 5)}: {lack}.{advice}")


# How many patients, images and objects a cohort has.


def describe_slides(inventory: Inventory, class_map: ClassMap) -> list[dict[str, Any]]:
    """A record per image for check.json. Objects are counted by class, or by label if they have none."""
    slides = []
    for entry, facts in inventory.rows():
        objects: Counter[str] = Counter()
        for labels in facts.labels.values():
            for label, count in labels.items():
                objects[class_name(class_map, label) or label] += count
        bag = inventory.bags.get(entry.slide_id)
        slides.append(
            {
                "slide_id": entry.slide_id,
                "patient_id": entry.patient_id,
                "site": entry.site,
                "label": entry.label,
                "row": entry.row,
                "width": facts.extent[2] if entry.has_image else None,
                "height": facts.extent[3] if entry.has_image else None,
                "patches": bag and bag.header.patches,
                "mpp": facts.mpp,
                "scanner": facts.scanner,
                "annotated": bool(entry.annotations),
                "objects": {name: count for name, count in objects.items() if count},
            }
        )
    return slides


def count_groups(slides: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Total the records of `describe_slides` by class, label, site, scanner and patient."""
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


# Predictions that nobody has reviewed. They may be trained on, but are not truth.


def predicted_rows(inventory: Inventory, kind: str) -> list[Entry]:
    """The rows whose labels of `kind` ("areas", "points" or "images") a model gave and no person accepted."""
    if is_image_label(kind):
        return [entry for entry in inventory.cohort.entries if _has_probability(entry)]
    rows = inventory.rows()
    # Where a model found nothing its file is empty, and only the manifest that `predict` wrote says whose it is.
    from_predict = any(kind in facts.unreviewed and entry.extra.get("model") for entry, facts in rows)
    return [
        entry
        for entry, facts in rows
        if kind in facts.unreviewed
        or (from_predict and entry.annotations and entry.extra.get("model") and not facts.shapes)
    ]


def _has_probability(entry: Entry) -> bool:
    """Whether a classifier gave this label, which shows in its probabilities in the columns p_CLASS."""
    return bool(entry.label and entry.extra.get(column_name(f"p_{entry.label}")))


def all_accepted(inventory: Inventory) -> Inventory:
    """The same cohort, with every label counted as a person's."""
    entries = (
        replace(entry, extra={name: cell for name, cell in entry.extra.items() if not name.startswith("p_")})
        for entry in inventory.cohort.entries
    )
    facts = {slide: replace(each, unreviewed={}) for slide, each in inventory.facts.items()}
    return replace(inventory, cohort=Cohort(inventory.cohort.path, tuple(entries)), facts=facts)


def scorable_rows(inventory: Inventory, entries: Sequence[Entry], kind: str) -> list[Entry]:
    """Leave out the entries whose labels are unreviewed predictions. Raises if that leaves none."""
    predicted = {entry.slide_id for entry in predicted_rows(inventory, kind)}
    kept = [entry for entry in entries if entry.slide_id not in predicted]
    if entries and not kept:
        raise UserError(
            f"{_described(inventory, entries, kind)}, so there is no truth to score against. {_remedy(kind)}"
        )
    return kept


def prediction_problems(inventory: Inventory, kind: str, predicted_truth: bool) -> Iterator[Problem]:
    """A warning that says which rows are unreviewed predictions, and what becomes of them."""
    if predicted := predicted_rows(inventory, kind):
        fate = (
            "They are scored against, since predicted_truth=true."
            if predicted_truth
            else f"They are trained on, but not scored against. {_remedy(kind)}"
        )
        yield Problem(PREDICTED, f"{_described(inventory, predicted, kind)}. {fate}", severity="warning")


def scored_against_predictions(images: int) -> str:
    """The warning on a page of results under `predicted_truth=true`."""
    return (
        f"For {images:,} of the images, the truth is a model's predictions that nobody has reviewed "
        "(predicted_truth=true). There the scores measure agreement between two models, not accuracy."
    )


def _described(inventory: Inventory, entries: Sequence[Entry], kind: str) -> str:
    readable = (inventory.facts[entry.slide_id] for entry in entries if entry.slide_id in inventory.facts)
    files = (name for facts in readable for name in facts.unreviewed.get(kind, ()))
    what = "labels" if is_image_label(kind) else f"{kind} in {listed(dict.fromkeys(files), 3) or 'the files'}"
    rows = listed(sorted(entry.row for entry in entries))
    return (
        f"{inventory.cohort.path}, row {rows}: the {what} are a model's predictions that nobody has reviewed"
    )


def _remedy(kind: str) -> str:
    accept = (
        "Once you have checked a row's label, clear its probabilities in the columns p_CLASS."
        if is_image_label(kind)
        else "To accept them, correct them in QuPath or draw a region with the class ROI over those that you have "
        "checked, and export them again."
    )
    return f"{accept} To score against them as they are, set predicted_truth=true."
