"""Mistakes in files that read without complaint: wrong pixel sizes, blank slides and misplaced annotations.

The thresholds for alignment are measured by benchmarks/plausibility.py.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, median, median_low
from typing import NamedTuple

from lobule.annotations import ClassMap
from lobule.cohort.alignment import CUES, SCALES, Alignment, Fit, View
from lobule.cohort.checks import Problem, at_row
from lobule.cohort.inventory import Inventory, class_name
from lobule.cohort.manifest import Entry, is_image_label
from lobule.errors import listed

PIXEL_SIZE = "pixel size"
# From a camera on a 100x objective to the overview of a slide.
SMALLEST_MPP, LARGEST_MPP = 0.02, 32.0
MAGNIFICATIONS = (10, 20, 25, 40, 50, 60, 63, 80, 100, 200, 400)
LONGEST_SLIDE_MM = 200
# Scans at 40x and 5x are 8 times apart, and a slipped decimal point makes 10.
WIDEST_MPP_RATIO = 8.5

# Undoing a mistake must give one of these correlations, at its number of standard errors from 0,
CONVINCING = ((0.75, 3.0), (0.4, 4.0), (0.15, 6.0))
# and this many times the correlation of the shapes as given.
LEAST_GAIN = 1.6
# A mask is paler than its surroundings below this correlation with darkness, at this many standard errors.
PALE_CORRELATION, PALE_Z = -0.15, -3.0
# Classes that may well be paler than what they surround.
PALE_CLASS = re.compile("strom|fat|adipo|glass|lum[ei]n|mucin|necro|collagen|fibro|empty|background", re.I)
# A file of many cells that fits nothing is compared with the cohort's other files, if those fit well.
MANY_CELLS, FEWEST_PEERS, PEERS_CORRELATION, SOME_FIT_Z = 20, 3, 0.4, 4.0

OVERRULE = (
    "If the picture in the report of `lobule check` shows that they are right, set check_alignment=false."
)

Measured = tuple[Entry, list[Alignment]]


def pixel_size_problems(inventory: Inventory) -> Iterator[Problem]:
    """Pixel sizes that no image has, or that are far from the rest of the cohort's."""
    rows_with: dict[tuple[float, str], list[Entry]] = defaultdict(list)
    believed = []
    for entry, facts in inventory.rows():
        if facts.mpp is None:
            continue
        is_typed = facts.mpp in (entry.mpp, inventory.reading.mpp)
        if objection := _objection(facts.mpp, is_typed, max(facts.extent[2:])):
            rows_with[facts.mpp, objection].append(entry)
        else:
            believed.append((entry, facts.mpp))
    usual = median_low(mpp for _, mpp in believed) if believed else 1.0
    for entry, mpp in believed:
        if not 1 / WIDEST_MPP_RATIO <= mpp / usual <= WIDEST_MPP_RATIO:
            rows_with[mpp, f"is far from the {usual:.4g} of the cohort's other images"].append(entry)
    for (mpp, objection), entries in rows_with.items():
        is_setting = entries[0].mpp is None and mpp == inventory.reading.mpp
        text = (
            f"{inventory.cohort.path}, row {listed(sorted(entry.row for entry in entries))}: a pixel size of "
            f"{mpp:.4g} µm {objection}. In {'the setting `mpp`' if is_setting else 'the column `mpp`'}, give the "
            "scanner's microns per pixel, which is about 0.25 at 40x and 0.5 at 20x."
        )
        yield Problem(PIXEL_SIZE, text, entries[0].slide_id)


def _objection(mpp: float, is_typed: bool, longest_side: int) -> str | None:
    if is_typed and mpp in MAGNIFICATIONS:
        really = f" (if the pixels really are that large, write {mpp + 0.01:g})" if mpp < LARGEST_MPP else ""
        return f"looks like the magnification {mpp:g}x{really}"
    if not SMALLEST_MPP <= mpp <= LARGEST_MPP:
        return f"can't be right: images of slides have {SMALLEST_MPP:g} to {LARGEST_MPP:g}"
    if mpp * longest_side > 1000 * LONGEST_SLIDE_MM:
        return f"can't be right: it makes the slide over {LONGEST_SLIDE_MM} mm long"
    return None


def tissue_problems(inventory: Inventory, kind: str) -> Iterator[Problem]:
    """Report slides with no tissue. For a labelled whole slide it is an error: a classifier needs tissue."""
    for entry, facts in inventory.rows():
        if facts.no_tissue:
            where = f"this row's region of {entry.image.name}" if entry.region else entry.image.name
            text = f"no tissue was found on {where}."
            if is_image_label(kind) and entry.label and facts.whole_slide:
                yield at_row(inventory, entry, "no tissue", f"{text} Remove its row, or clear its label.")
            else:
                advice = "If its scan failed, remove its row."
                yield at_row(inventory, entry, "no tissue", f"{text} {advice}", "warning")


class _File(NamedTuple):
    """One annotation file on one row's image."""

    entry: Entry
    path: Path
    records: list[Alignment]


def stored_alignment(inventory: Inventory) -> list[Measured]:
    """Each row with what `measure_alignment` found when it was read."""
    return [(entry, list(map(Alignment.from_json, facts.alignment))) for entry, facts in inventory.rows()]


def alignment_problems(
    manifest: Path, rows: Sequence[Measured], class_map: ClassMap, masks: str
) -> list[Problem]:
    """A cohort's annotation files that are inverted, turned, at another scale, or fit nothing in their image."""
    problems = misplacement_problems(manifest, rows, class_map, masks)
    explained = {problem.slide_id for problem in problems}
    unexplained = [file for file in _files(rows) if file.entry.slide_id not in explained]
    return problems + [_problem(manifest, *found) for found in _unlike_their_peers(unexplained)]


def misplacement_problems(
    manifest: Path, rows: Sequence[Measured], class_map: ClassMap, masks: str
) -> list[Problem]:
    """Report only the files whose mistake can be named. This suits predictions, which may simply be poor."""
    files = _files(rows)
    return [_problem(manifest, *found) for found in (*_inverted(files, class_map, masks), *_moved(files))]


def _files(rows: Sequence[Measured]) -> list[_File]:
    return [
        _File(entry, list(dict.fromkeys(entry.annotations))[number], [r for r in records if r.file == number])
        for entry, records in rows
        for number in sorted({record.file for record in records})
    ]


def _problem(manifest: Path, file: _File, text: str) -> Problem:
    return Problem("misaligned", f"{manifest}, row {file.entry.row}: {text}", file.entry.slide_id)


def _inverted(files: list[_File], class_map: ClassMap, masks: str) -> Iterator[tuple[_File, str]]:
    """Masks whose marked part surrounds everything else and is paler than it, as a background is."""
    if masks == "binary":  # The user has said that white is the object.
        return
    pale: dict[str, list[tuple[_File, bool]]] = defaultdict(list)
    for file in files:
        fits = [record.given for record in file.records if record.cue == CUES[0]]
        # A loose outline runs through the glass, so it seems pale at close range, but fits better as dark.
        limit = min(PALE_CORRELATION, -max(fit.correlation for fit in fits))
        first = file.records[0]
        if first.label and any(fit.z <= PALE_Z and fit.correlation <= limit for fit in fits):
            pale[first.label].append((file, first.surrounds))
    for label, found in pale.items():
        suspects, name = [file for file, surrounds in found if surrounds], class_name(class_map, label)
        # If most masks of the class outline pale things in the ordinary way, the suspects merely have much of it.
        if not name or PALE_CLASS.search(name) or 2 * len(suspects) < len(found):
            continue
        remedy = (
            "Under masks=inverted every mask must be black on white, so invert this one."
            if masks == "inverted"
            else "If all masks are black on white, set masks=inverted; if only some are, invert those. "
            "If the pale part really is the class, set masks=binary."
        )
        for file in suspects:
            text = (
                f"{file.path.name} is inverted: it marks the pale background of {file.entry.image.name}, "
                f"and leaves out the stained objects. {remedy}"
            )
            yield file, text


class _Evidence(NamedTuple):
    """How much better one label follows one cue once a mistake is undone, in one or more files."""

    z: float
    undone: float
    given: float

    @classmethod
    def of(cls, records: Sequence[Alignment], mistake: str) -> "_Evidence":
        fits = [record.undone[mistake] for record in records]
        return cls(
            abs(sum(fit.z for fit in fits)) / math.sqrt(len(fits)),
            abs(fmean(fit.correlation for fit in fits)),
            abs(fmean(record.given.correlation for record in records)),
        )

    @property
    def convinces(self) -> bool:
        fits = any(self.undone >= correlation and self.z >= z for correlation, z in CONVINCING)
        return fits and self.undone >= LEAST_GAIN * self.given


def _moved(files: list[_File]) -> Iterator[tuple[_File, str]]:
    """Files that fit their image clearly better once a mistake is undone.

    A file with a few shapes proves little, but one tool made the same mistake in all its files. So the files that
    are not convincing alone are also judged together.
    """
    doubtful = []
    for file in files:
        if found := _best_mistake([file]):
            yield file, _moved_text(file, *found)
        elif file.records[0].undone:
            doubtful.append(file)
    if len(doubtful) > 1 and (found := _best_mistake(doubtful)):
        mistake, evidence = found
        for file in doubtful:
            undone = [record.undone[mistake] for record in file.records if mistake in record.undone]
            if _closest(undone) > _closest([record.given for record in file.records]):
                yield file, _moved_text(file, mistake, evidence)


def _closest(fits: list[Fit]) -> float:
    return max((abs(fit.correlation) for fit in fits), default=0.0)


def _best_mistake(files: list[_File]) -> tuple[str, _Evidence] | None:
    tried: dict[tuple[str, View], list[Alignment]] = defaultdict(list)
    given: dict[View, list[float]] = defaultdict(list)
    for record in (record for file in files for record in file.records):
        given[record.view].append(record.given.z)
        for mistake in record.undone:
            tried[mistake, record.view].append(record)
    # One label that fits as given vouches for its whole file.
    to_beat = max(abs(sum(scores)) / math.sqrt(len(scores)) for scores in given.values())
    found = [(mistake, _Evidence.of(records, mistake)) for (mistake, _), records in tried.items()]
    convincing = [pair for pair in found if pair[1].convinces and pair[1].z > to_beat]
    return max(convincing, key=lambda pair: pair[1].z * pair[1].undone, default=None)


def _moved_text(file: _File, mistake: str, evidence: _Evidence) -> str:
    cause = "Export them again in the pixels of this image at full size, with x to the right and y down."
    if mistake in SCALES:
        cause = f"Were they drawn on another level or copy of it, or written in microns? {cause}"
    return (
        f"the shapes in {file.path.name} {mistake}. As given they don't follow {file.entry.image.name} "
        f"(correlation {evidence.given:.2f}), and with that undone they do ({evidence.undone:.2f}). "
        f"{cause} {OVERRULE}"
    )


def _unlike_their_peers(files: list[_File]) -> Iterator[tuple[_File, str]]:
    """Files of many cells that follow nothing, in a cohort whose other files follow their images closely.

    Nuclei are always visible. Regions are not judged so, since one may really look like its surroundings.
    """
    peers: dict[View, list[float]] = defaultdict(list)
    for record in (record for file in files for record in file.records):
        peers[record.view].append(abs(record.given.correlation))
    usual = {key: median(found) for key, found in peers.items() if len(found) > FEWEST_PEERS}
    for file in files:
        if any(abs(record.given.z) >= SOME_FIT_Z for record in file.records):
            continue
        for record in file.records:
            expected, fit = usual.get(record.view, 0), record.given
            at_best = abs(fit.correlation) + 2 * fit.error
            if record.cells >= MANY_CELLS and expected >= max(PEERS_CORRELATION, 2 * at_best):
                text = (
                    f"the shapes in {file.path.name} follow nothing in {file.entry.image.name} (correlation "
                    f"{abs(fit.correlation):.2f}, where the other rows have {expected:.2f}). Are they shifted, or "
                    f"another image's? Pair them with the image that they were drawn on. {OVERRULE}"
                )
                yield file, text
                break
