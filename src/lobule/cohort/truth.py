"""Which rows of a cohort hold predictions that nobody has reviewed. They may be trained on, but are not truth."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from lobule.cohort.checks import Problem
from lobule.cohort.inventory import Inventory
from lobule.cohort.manifest import Cohort, Entry
from lobule.errors import UserError, listed
from lobule.tables import column_name

PREDICTED = "unreviewed predictions"


def predicted_rows(inventory: Inventory, kind: str) -> list[Entry]:
    """The rows whose labels of `kind` ("areas", "points" or "images") a model gave and no person accepted."""
    if kind == "images":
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
    """A classifier writes its probabilities beside the label, in columns p_CLASS."""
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
    """Those of these labelled rows that are truth. It is an error if all of them are predictions."""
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
    what = "labels" if kind == "images" else f"{kind} in {listed(dict.fromkeys(files), 3) or 'the files'}"
    rows = listed(sorted(entry.row for entry in entries))
    return (
        f"{inventory.cohort.path}, row {rows}: the {what} are a model's predictions that nobody has reviewed"
    )


def _remedy(kind: str) -> str:
    accept = (
        "Once you have checked a row's label, clear its probabilities in the columns p_CLASS."
        if kind == "images"
        else "To accept them, correct them in QuPath or draw a region with the class ROI over those that you have "
        "checked, and export them again."
    )
    return f"{accept} To score against them as they are, set predicted_truth=true."
