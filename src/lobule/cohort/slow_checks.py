"""The checks that open every slide or another table, which `lobule check` adds to the quick ones."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import shapely

from lobule.annotations import is_region
from lobule.annotations.ids import unknown_id_advice
from lobule.cohort.cases import Case
from lobule.cohort.checks import Problem, at_row
from lobule.cohort.identifiers import match_key
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Cohort
from lobule.cohort.patients import scan_patients, unmatched_patients
from lobule.cohort.readers import read_readers
from lobule.errors import listed


def shape_problems(inventory: Inventory, case: Case) -> Iterator[Problem]:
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
    """`object_ids` holds every slide's ids, with both kinds of id folded by `match_key`."""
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
