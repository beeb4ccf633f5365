"""Which prediction belongs to which row of a cohort."""

from dataclasses import replace

from lobule.cohort import probabilities
from lobule.cohort.identifiers import match_key
from lobule.cohort.manifest import Cohort, Entry
from lobule.errors import UserError, listed


def paired_rows(
    eligible: list[Entry], cohort: Cohort, predictions: Cohort, kind: str, side: str
) -> list[tuple[Entry, Entry]]:
    """Each true row beside the same row with the predicted files. A patient is scored whole or not at all."""

    def key(entry: Entry) -> tuple[str, str]:
        return match_key(entry.patient_id), match_key(entry.slide_id)

    known = set(map(key, cohort.entries))
    if strangers := [entry.row for entry in predictions.entries if key(entry) not in known]:
        raise UserError(
            f"{predictions.path}, row {listed(strangers)}: {cohort.path} has no such patient_id and slide_id. "
            "Make them agree."
        )
    rows = {key(entry): entry for entry in predictions.entries if entry.has_labels(kind)}
    patients = {key(entry)[0] for entry in predictions.entries}
    eligible = [entry for entry in eligible if key(entry)[0] in patients]
    if missing := [entry.slide_id for entry in eligible if key(entry) not in rows]:
        raise UserError(
            f"{predictions.path} has no prediction for slide {listed(missing)}. "
            "Where nothing was found, list a file with no shapes."
        )
    if not eligible:
        raise UserError(
            f"{predictions.path} has none of the annotated {side} patients of {cohort.path}. "
            "Test patients need split=test."
        )
    with_maps = all(rows[key(entry)].extra.get(probabilities.COLUMN) for entry in eligible)
    pairs = []
    for entry in eligible:
        row = rows[key(entry)]
        scores = predictions.resolve(str(row.extra[probabilities.COLUMN])) if with_maps else ""
        extra: dict = {
            **row.extra,
            "model": row.extra.get("model") or row.extra.get("fold", ""),
            probabilities.COLUMN: scores,
        }
        pairs.append(
            (entry, replace(entry, annotations=row.annotations, label=row.label, row=row.row, extra=extra))
        )
    return pairs
