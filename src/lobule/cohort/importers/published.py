"""Published train, validation and test lists, which often split images and not patients."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from lobule.cohort.identifiers import match_key
from lobule.cohort.importers.source import Found
from lobule.cohort.manifest.entries import Side


def apply_published_lists(found: Found, lists: Mapping[str, Collection[str]]) -> None:
    """Record which lists name each image's file, report leaks, and seal every patient of the list `test`."""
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
