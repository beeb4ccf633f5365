"""A data set's own train, validation and test lists or folders, which often split images and not patients."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from lobule.cohort.identifiers import match_key
from lobule.cohort.importers.source import Found, Request
from lobule.cohort.manifest.entries import Entry, Side
from lobule.cohort.train_test import Role, role_of, roles_mentioned


def apply_published_lists(found: Found, lists: Mapping[str, Collection[str]]) -> None:
    """Record which published lists name each image, report leaks, and seal the patients of the list `test`.

    Args:
        found: The importer's result, which is changed in place.
        lists: The images' file names under the name of each list, such as `train`, `val` and `test`.
    """
    if not lists:
        return
    of_image: dict[str, set[str]] = defaultdict(set)
    of_patient: dict[str, set[str]] = defaultdict(set)
    for name, images in lists.items():
        for image in images:
            of_image[image].add(name)
    for entry in found.entries:
        of_patient[match_key(entry.patient_id)] |= of_image.get(entry.image.name, set())
    present = {entry.image.name for entry in found.entries}
    leaks = {
        f"{entry.patient_id} ({' and '.join(sorted(names))})"
        for entry in found.entries
        if len(names := of_patient[match_key(entry.patient_id)]) > 1
    }
    found.report("Patients who leak between the published lists, and whom Lobule keeps on one side", leaks)
    found.report("Images in a published list but not in the folder", of_image.keys() - present)
    found.report("Images in no published list", present - of_image.keys())
    for position, entry in enumerate(found.entries):
        extra = {**entry.extra, "published_split": ";".join(sorted(of_image[entry.image.name]))}
        side: Side = "test" if "test" in of_patient[match_key(entry.patient_id)] else "train"
        found.entries[position] = replace(entry, extra=extra, split=side if "test" in lists else entry.split)
    if "test" in lists:
        found.notes.append("Every image of a patient in the published test list has split=test.")


def apply_folder_sides(found: Found, request: Request) -> None:
    """Seal the patients whose files lie in a folder such as `test`, unless the source gave sides itself."""
    if any(entry.split or "published_split" in entry.extra for entry in found.entries):
        return
    roles = _roles([_names(entry, request) for entry in found.entries])
    held_out = "test" if "test" in roles else "validation"
    if held_out not in roles:
        return
    of_patient: dict[str, set[Role | None]] = defaultdict(set)
    for entry, role in zip(found.entries, roles, strict=True):
        of_patient[match_key(entry.patient_id)].add(role)
    leaks = set()
    for position, entry in enumerate(found.entries):
        own = of_patient[match_key(entry.patient_id)] - {None}
        if own:
            found.entries[position] = replace(entry, split="test" if held_out in own else "train")
        if held_out in own and len(own) > 1:
            leaks.add(entry.patient_id)
    sealed = {entry.patient_id for entry in found.entries if entry.split == "test"}
    found.report(f"Patients with split=test, since their files' paths say {held_out}", sealed)
    found.report("Of those, patients who also have training files, all of which are sealed", leaks)
    if held_out == "validation":
        found.notes.append("To cross-validate them with the rest, change their split before the first run.")


def _names(entry: Entry, request: Request) -> tuple[list[str], list[str]]:
    """The folders of a row's files below those that the user gave, and the files' stems."""
    files = [entry.image, *entry.annotations]
    roots = [root for root in (request.annotations, request.path) if root]
    folders = [part for file in files for part in _below(file.parent, roots)]
    return folders, [file.stem for file in files]


def _below(folder: Path, roots: list[Path]) -> tuple[str, ...]:
    return next((folder.parts[len(r.parts) :] for r in roots if folder.parts[: len(r.parts)] == r.parts), ())


def _roles(names: list[tuple[list[str], list[str]]]) -> list[Role | None]:
    """Each row's role. A name that all rows share divides nobody."""
    common = set.intersection(*({*folders, *stems} for folders, stems in names)) if names else set()
    loose = [
        _one_role(mentioned for name in folders if name not in common for mentioned in _mentioned(name))
        or _one_role(mentioned for name in stems if name not in common for mentioned in roles_mentioned(name))
        for folders, stems in names
    ]
    # `HER2 test` or `test_3.png` may mean anything, unless `train` is there to match.
    if "train" in loose:
        return loose
    return [_one_role(role_of(name) for name in folders if name not in common) for folders, _ in names]


def _mentioned(folder: str) -> set[Role]:
    role = role_of(folder, weak=True)
    return {role} if role else roles_mentioned(folder)


def _one_role(roles: Iterable[Role | None]) -> Role | None:
    """Of `train/val/1.png`, validation. Where a path says test at all, that is the safe reading."""
    found = set(roles)
    order: tuple[Role, ...] = ("test", "validation", "train")
    return next((role for role in order if role in found), None)
