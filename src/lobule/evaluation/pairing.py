"""Which prediction belongs to which annotated image, and what each patient is scored against."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from lobule.cohort.cases import COLUMN as PROBABILITIES
from lobule.cohort.identifiers import match_key
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Cohort, Entry
from lobule.errors import UserError, listed
from lobule.files import digest, digest_files

Pair = tuple[Entry, Entry]
"""A row of the cohort, and the same row with the predicted files or label."""


def matched_rows(cohort: Cohort, predictions: Cohort) -> list[tuple[Entry, Entry]]:
    """Each row of `predictions`, after the cohort's row of the same patient and slide."""
    known = {_key(entry): entry for entry in cohort.entries}
    if strangers := [entry.row for entry in predictions.entries if _key(entry) not in known]:
        raise UserError(
            f"{predictions.path}, row {listed(strangers)}: {cohort.path} has no such patient_id and slide_id. "
            "Make them agree, or give the manifest of the predicted slides as `cohort`."
        )
    return [(known[_key(entry)], entry) for entry in predictions.entries]


def _key(entry: Entry) -> tuple[str, str]:
    return match_key(entry.patient_id), match_key(entry.slide_id)


def paired_rows(annotated: Iterable[Entry], cohort: Cohort, predictions: Cohort, kind: str) -> list[Pair]:
    """The annotated rows of the patients in `predictions`, each with its own. Nobody is paired in part."""
    rows = {_key(entry): row for entry, row in matched_rows(cohort, predictions) if row.has_labels(kind)}
    patients = {_key(entry)[0] for entry in predictions.entries}
    annotated = [entry for entry in annotated if _key(entry)[0] in patients]
    if missing := [entry.slide_id for entry in annotated if _key(entry) not in rows]:
        raise UserError(
            f"{predictions.path} has no prediction for slide {listed(missing)}. "
            "Where nothing was found, list a file with no shapes."
        )
    with_maps = all(rows[_key(entry)].extra.get(PROBABILITIES) for entry in annotated)
    pairs = []
    for entry in annotated:
        row = rows[_key(entry)]
        scores = predictions.resolve(str(row.extra[PROBABILITIES])) if with_maps else ""
        extra: dict = {
            **row.extra,
            "model": row.extra.get("model") or row.extra.get("fold", ""),
            PROBABILITIES: scores,
        }
        pairs.append(
            (entry, replace(entry, annotations=row.annotations, label=row.label, row=row.row, extra=extra))
        )
    return pairs


def truth_fingerprints(inventory: Inventory, scored: Iterable[Entry], has_shapes: bool) -> dict[str, str]:
    """A fingerprint of each patient's labels in the scored rows, by which `compare` pairs two results.

    An annotated image's pixels are left out, so that a run on recoloured copies can still be paired.
    """
    options, truths = inventory.reading, defaultdict(list)
    # The cores of a tissue microarray share their files.
    files = cache(digest_files)
    for entry in scored:
        facts = inventory.facts[entry.slide_id]
        truths[entry.patient_id].append(
            digest(files(entry.annotations), facts.extent, facts.mpp, options.masks, options.unmarked)
            if has_shapes
            else digest(facts.content, facts.extent, entry.label)
        )
    return {patient: digest(sorted(truths[patient])) for patient in sorted(truths)}
