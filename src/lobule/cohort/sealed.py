"""The test set: who is in it, and how often it has been scored."""

from datetime import UTC, datetime
from pathlib import Path

from lobule.cohort.inventory import Inventory
from lobule.cohort.ledger import Ledger, Place, cohort_ledger
from lobule.cohort.manifest import Cohort
from lobule.cohort.own_split import TEST, own_split, with_marked_sides
from lobule.cohort.stratify import draw, strata
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.settings import Splitting


def sealed_patients(inventory: Inventory, settings: Splitting, root: Path) -> set[str]:
    if settings.test_fraction:
        raise UserError(
            "test_fraction: a test set is drawn before training, by `lobule split`. Leave it out here."
        )
    cohort = with_marked_sides(inventory.cohort, settings.splits, settings.patients, settings.patient_column)
    with cohort_ledger(inventory, root, save=True, settings=settings) as (ledger, places):
        return seal(cohort, own_split(cohort, settings.splits), ledger, places, settings)


def note_test_scoring(inventory: Inventory, root: Path, what: str) -> int:
    """Log it for the study, and return how many times that now makes."""
    with cohort_ledger(inventory, root, save=True) as (ledger, _):
        ledger.test_scorings.append({"when": datetime.now(UTC).isoformat(timespec="seconds"), "what": what})
        return len(ledger.test_scorings)


def seal(
    cohort: Cohort, own: list[dict[str, str]], ledger: Ledger, places: dict[str, Place], settings: Splitting
) -> set[str]:
    """Those that the user names, and those drawn. A sealed patient stays sealed, whatever later runs ask."""
    said = {e.patient_id: e.split == TEST for e in cohort.entries if e.split}
    for patient, fold in own[0].items() if own else ():
        if said.get(patient) and fold != TEST:
            raise UserError(
                f"Patient {patient} has split=test in {cohort.path} and also fold {fold}. Keep one."
            )
        said[patient] = fold == TEST
    if released := [patient for patient, test in said.items() if places[patient].test and not test]:
        raise UserError(
            f"Patient {listed(released)} was sealed for testing, and is now marked for training. Mark them test, "
            f"or give up the test set and folds by deleting splits/{ledger.name}."
        )
    sealed = {patient for patient, place in places.items() if place.test or said.get(patient)}
    # Once a fraction has been drawn, only newcomers can join it.
    settled = {
        patient for patient, place in places.items() if place.test is not None and ledger.test_fraction
    }
    ledger.test_fraction = settings.test_fraction or ledger.test_fraction
    if ledger.test_fraction:
        taken = sealed | settled | said.keys()
        free = {patient: stratum for patient, stratum in strata(cohort).items() if patient not in taken}
        wanted = max(1, round(ledger.test_fraction * len(cohort.patients)))
        sealed |= draw(free, wanted - len(sealed), ("test", settings.split_seed))
        if settings.test_fraction and not sealed:
            raise UserError(
                f"test_fraction: no patient of {cohort.path} is free to be sealed, since each has a `split` or "
                "`fold` already. Mark the test patients there, or leave those cells empty."
            )
    if used := sorted(patient for patient in sealed if places[patient].test is False):
        say(f"Warning  Sealing {listed(used)}, whom earlier runs may have trained on.", style="yellow")
    for patient, place in places.items():
        place.test = bool(place.test) or patient in sealed
    return {patient for patient, place in places.items() if place.test}
