"""Checks that no image, bag or patient appears under two names."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from lobule.cohort.bags import refuse_mixed_bags
from lobule.cohort.checks import Problem, at_row
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Entry
from lobule.cohort.near_copies import copies_across
from lobule.errors import UserError, listed
from lobule.frame import Box


def image_problems(inventory: Inventory) -> Iterator[Problem]:
    """Report the images and bags that would make a split unsound: unreadable ones, duplicates and near copies."""
    for entry in inventory.cohort.entries:
        if entry.slide_id in inventory.unreadable:
            yield at_row(inventory, entry, "unreadable", inventory.unreadable[entry.slide_id])
    by_content: dict[str, list[Entry]] = defaultdict(list)
    for entry, facts in inventory.rows():
        # Plain glass is the same for everyone and says nothing of a patient.
        if entry.has_image and not facts.blank:
            by_content[facts.content].append(entry)
    repeated = set()
    for entries in by_content.values():
        if len(entries) > 1:
            for first, second in _overlaps([Box(*inventory.facts[e.slide_id].extent) for e in entries]):
                repeated.add(entries[second].slide_id)
                yield _duplicate(inventory, entries[first], entries[second])
    yield from _near_copies(inventory, inventory.signatures.keys() - repeated)
    yield from _repeated_bags(inventory, repeated)
    yield from _mixed_bags(inventory)


def _repeated_bags(inventory: Inventory, reported: set[str]) -> Iterator[Problem]:
    """Report rows whose bag is an earlier row's, or was made from an earlier row's slide."""
    first_with: dict[str, Entry] = {}
    for entry, facts in sorted(inventory.rows() if inventory.bags else [], key=lambda row: row[0].row):
        bag = inventory.bags.get(entry.slide_id)
        if facts.blank or entry.slide_id in reported:
            continue
        contents = [
            *([bag.content, bag.header.image] if bag else []),
            None if entry.region else facts.content,
        ]
        firsts = [first_with.setdefault(content, entry) for content in contents if content]
        if first := next((each for each in firsts if each is not entry), None):
            text = (
                f"{entry.sources[-1].name} is of the same slide as {first.sources[-1].name} in row {first.row}, "
                f"under patients {entry.patient_id} and {first.patient_id}. Remove a row or correct it."
            )
            yield at_row(inventory, entry, "duplicate", text)


def _mixed_bags(inventory: Inventory) -> Iterator[Problem]:
    rows = sorted((e for e in inventory.cohort.entries if e.slide_id in inventory.bags), key=lambda e: e.row)
    headers = {f"row {entry.row}": inventory.bags[entry.slide_id].header for entry in rows}
    try:
        refuse_mixed_bags(headers)
    except UserError as error:
        yield Problem("mixed bags", f"{inventory.cohort.path}: {error}")
        return
    unnamed = [row for row, header in headers.items() if not header.encoder]
    encoder = next((header.encoder for header in headers.values() if header.encoder), None)
    if unnamed and encoder:
        text = (
            f"{inventory.cohort.path}, {listed(unnamed, 5)}: the bags don't name their encoder, and the others are "
            f"from {encoder}. Make sure that these are too: many encoders have the same width."
        )
        yield Problem("mixed bags", text, severity="warning")


def _near_copies(inventory: Inventory, slides: set[str]) -> Iterator[Problem]:
    """Report near copies under different patients. One patient's images stay on one side of any split anyway."""
    entries = sorted((e for e in inventory.cohort.entries if e.slide_id in slides), key=lambda e: e.row)
    signatures = [inventory.signatures[entry.slide_id] for entry in entries]
    pairs = copies_across(signatures, [entry.patient_id for entry in entries])
    originals = {entries[later]: entries[earlier] for earlier, later in reversed(pairs)}
    for copy, original in sorted(originals.items(), key=lambda pair: pair[0].row):
        text = (
            f"{copy.image.name} is a near copy of {original.image.name} in row {original.row} (the same picture "
            f"saved again, resized, flipped or cropped), under patients {copy.patient_id} and {original.patient_id}. "
            "Remove a row or correct its patient. If they do show different tissue, set check_copies=false."
        )
        yield at_row(inventory, copy, "near copy", text)


def _overlaps(boxes: list[Box]) -> Iterator[tuple[int, int]]:
    """For each box that shares area with an earlier one: the position of the first of those, and its own."""
    starts, ends = np.hsplit(np.array([box.corners for box in boxes]), 2)
    unreported = np.arange(len(boxes))
    for first in range(len(boxes)):
        later = unreported[unreported > first]
        sharing = ((starts[later] < ends[first]) & (starts[first] < ends[later])).all(axis=1)
        yield from ((first, second) for second in later[sharing].tolist())
        unreported = later[~sharing]


def _duplicate(inventory: Inventory, first: Entry, second: Entry) -> Problem:
    text = f"{second.image.name} shows the same pixels as {first.image.name} in row {first.row}"
    if first.patient_id == second.patient_id:
        text += ", so they would count twice. Keep one row, with all its annotation files."
    else:
        text += f", under patients {second.patient_id} and {first.patient_id}. Remove a row or correct its patient."
    if first.region or second.region:
        text += " Regions of one image must not overlap."
    return at_row(inventory, second, "duplicate", text)
