"""Reading a manifest, and finding where its rows contradict each other."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from lobule.cohort.identifiers import match_key
from lobule.cohort.manifest.entries import Cohort, Entry
from lobule.cohort.manifest.rows import Rows
from lobule.cohort.manifest.slide_ids import slide_ids
from lobule.errors import UserError, listed

_PROBLEMS_SHOWN = 20

Clash = tuple[Sequence[Entry], str]


def read_manifest(path: Path | str) -> Cohort:
    cohort, problems = scan_manifest(path)
    if len(problems) > _PROBLEMS_SHOWN:
        more = len(problems) - _PROBLEMS_SHOWN
        problems[_PROBLEMS_SHOWN:] = [f"... and {more:,} more. `lobule check cohort={path}` lists them all."]
    if problems:
        raise UserError("\n".join(problems))
    return cohort


def scan_manifest(path: Path | str) -> tuple[Cohort, list[str]]:
    """The rows that can be used, and every problem with the rest. Raises only if there is no such table."""
    rows = Rows(Path(path))
    entries = list(rows.entries())
    for entry, slide_id in zip(entries, slide_ids(entries, rows.folder), strict=True):
        # Nobody holds these entries yet, and copying them all would add a third to the time.
        object.__setattr__(entry, "slide_id", slide_id)
    problems = [f"{path}, row {row}: {text}" for row in sorted(rows.problems) for text in rows.problems[row]]
    unusable = set(rows.problems)
    with_patient = [entry for entry in entries if entry.patient_id]
    sound = [entry for entry in entries if entry.row not in unusable]
    for clashing, text in (*_two_sides(with_patient), *_shared_images(sound), *_repeated_ids(sound)):
        problems.append(f"{path}, rows {listed(entry.row for entry in clashing)}: {text}")
        unusable.update(entry.row for entry in clashing)
    if not entries:
        problems.append(f"{path} lists no images. Add a row per image below the header.")
    # One marked row speaks for the whole patient, or their other slides would be trained on.
    sides = {entry.patient_id: entry.split for entry in entries if entry.split}
    usable = (
        entry if entry.split == sides.get(entry.patient_id) else replace(entry, split=sides[entry.patient_id])
        for entry in entries
        if entry.row not in unusable
    )
    return Cohort(Path(rows.folder.folder, Path(path).name), tuple(usable)), problems


def _repeats(entries: Sequence[Entry], keys: Iterable[Hashable]) -> list[list[Entry]]:
    keys = list(keys)
    if len(set(keys)) == len(keys):
        return []
    groups = defaultdict(list)
    for key, entry in zip(keys, entries, strict=True):
        groups[key].append(entry)
    return [group for group in groups.values() if len(group) > 1]


def _two_sides(entries: Sequence[Entry]) -> Iterator[Clash]:
    for group in _repeats(entries, (entry.patient_id for entry in entries)):
        if {entry.split for entry in group} >= {"train", "test"}:
            yield group, f"patient {group[0].patient_id} is marked both train and test. Choose one side."


def _shared_images(entries: Sequence[Entry]) -> Iterator[Clash]:
    for of_image in _repeats(entries, (str(entry.image) for entry in entries)):
        regions = [entry.region for entry in of_image]
        for group in _repeats(of_image, regions) if all(regions) else [of_image]:
            patients = sorted({entry.patient_id for entry in group})
            if len(patients) > 1:
                remedy = "Correct the rows or, for a tissue microarray, give each its own region."
                yield group, f"{group[0].image.name} is listed under patients {listed(patients)}. {remedy}"


def _repeated_ids(entries: Sequence[Entry]) -> Iterator[Clash]:
    for group in _repeats(entries, (match_key(entry.slide_id) for entry in entries)):
        if len({(entry.image, entry.region) for entry in group}) == 1:
            remedy = "Keep one row; it can list several annotation files, separated by semicolons."
            yield group, f"{group[0].image.name} is listed more than once. {remedy}"
        else:
            yield group, f"the slide_id {group[0].slide_id} is used more than once. Make it unique or blank."
