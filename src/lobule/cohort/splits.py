"""Which patients are sealed for testing, and which of the others each fold holds out."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from lobule.cohort.identifiers import file_stem, match_key
from lobule.cohort.inventory import Inventory
from lobule.cohort.ledger import Assignment, Ledger, cohort_ledger
from lobule.cohort.manifest import Cohort
from lobule.cohort.own_split import TEST, in_order, own_split, with_marked_sides
from lobule.cohort.patients import read_patients
from lobule.console import say
from lobule.errors import UserError, listed
from lobule.files import digest
from lobule.settings import SplitBy, Splitting
from lobule.tables import write_table


@dataclass(frozen=True)
class Fold:
    """One fold of cross-validation: the patients to train on, and those to hold out and score."""

    name: str
    label: str
    """The fold as splits.csv names it. `name` is safe as a folder's name."""
    repeat: int
    training: tuple[str, ...]
    held_out: tuple[str, ...]


@dataclass(frozen=True)
class Split:
    """A cohort's split: for each repeat, every patient's fold.

    Sealed patients have the fold "test", and are in no `Fold`. `is_users_own` says that the user assigned the folds.
    """

    cohort_name: str
    cohort_id: str
    repeats: list[dict[str, str]]
    is_users_own: bool

    @property
    def development(self) -> list[str]:
        """The patients outside the test set."""
        return [patient for patient, fold in self.repeats[0].items() if fold != TEST]

    @property
    def fingerprint(self) -> str:
        return digest(self.repeats)

    def folds(self) -> Iterator[Fold]:
        """Yield every fold of every repeat."""
        for repeat, assigned in enumerate(self.repeats):
            suffix = f"_repeat_{repeat}" if len(self.repeats) > 1 else ""
            for fold in in_order(set(assigned.values()) - {TEST}):
                training = tuple(patient for patient in assigned if assigned[patient] not in (fold, TEST))
                held_out = tuple(patient for patient in assigned if assigned[patient] == fold)
                yield Fold(f"fold_{file_stem(fold)}{suffix}", fold, repeat, training, held_out)

    def write(self, path: Path) -> None:
        """Write splits.csv."""
        rows = [(*item, repeat) for repeat, assigned in enumerate(self.repeats) for item in assigned.items()]
        table = pd.DataFrame(rows, columns=["patient_id", "fold", "repeat"])
        write_table(path, table if len(self.repeats) > 1 else table.drop(columns="repeat"))


def split_cohort(inventory: Inventory, settings: Splitting, root: Path, save: bool = True) -> Split:
    """Seal the test patients and give the others folds. Patients whom the study has placed stay where they are.

    Args:
        root: The study's folder.
        save: Whether to record the split in the study's ledger. `lobule check` only looks.
    """
    cohort = with_marked_sides(inventory.cohort, settings.splits, settings.patients, settings.patient_column)
    own = own_split(cohort, settings.splits)
    if settings.repeats > 1 and (own or settings.split_by != SplitBy.kfold):
        raise UserError("repeats: only k-fold splits that Lobule draws can be repeated. Leave `repeats` out.")
    with cohort_ledger(inventory, root, save, settings) as (ledger, places):
        sealed = seal(cohort, own, ledger, places, settings)
        rest = cohort.only(set(cohort.patients) - sealed)
        if settings.split_by != SplitBy.kfold:
            repeats = [_leave_one_out(rest, settings)]
        elif own:
            repeats = own
            _remember({patient: own[0][patient] for patient in rest.patients}, places, settings)
        else:
            repeats = [_k_fold(rest, places, settings, repeat) for repeat in range(settings.repeats)]
        repeats = [{p: TEST if p in sealed else assigned[p] for p in cohort.patients} for assigned in repeats]
        if any(len(set(assigned.values()) - {TEST}) < 2 for assigned in repeats):
            raise UserError(
                f"{cohort.path}: cross-validation needs at least two folds, and this split has fewer."
            )
    return Split(ledger.name, ledger.cohort_id, repeats, bool(own) and settings.split_by == SplitBy.kfold)


def _scheme(folds: int, settings: Splitting, repeat: int) -> str:
    return f"folds={folds} split_seed={settings.split_seed} repeat={repeat}"


def _remember(own: dict[str, str], places: dict[str, Assignment], settings: Splitting) -> None:
    """Record the user's k folds for other manifests of these patients, unless the study has k folds already."""
    names = in_order(set(own.values()))
    for patient, fold in own.items():
        places[patient].folds.setdefault(_scheme(len(names), settings, 0), names.index(fold))


def _k_fold(
    cohort: Cohort, places: dict[str, Assignment], settings: Splitting, repeat: int
) -> dict[str, str]:
    scheme = _scheme(settings.folds, settings, repeat)
    placed = {patient: place.folds[scheme] for patient, place in places.items() if scheme in place.folds}
    assigned = deal(strata(cohort), placed, settings.folds, scheme)
    if empty := sorted(set(range(settings.folds)) - set(assigned.values())):
        raise UserError(
            f"{cohort.path}: fold {listed(empty)} would be empty, with {len(assigned)} patients outside the test "
            f"set and folds={settings.folds}. Add patients, lower `folds`, or draw again with another `split_seed`."
        )
    for patient, fold in assigned.items():
        places[patient].folds[scheme] = fold
    return {patient: str(fold) for patient, fold in assigned.items()}


def _leave_one_out(cohort: Cohort, settings: Splitting) -> dict[str, str]:
    unit = settings.split_by
    names = _sites(cohort, settings) if unit == SplitBy.site else {name: name for name in cohort.patients}
    return {patient: f"{unit.value} {name}" if name == TEST else name for patient, name in names.items()}


def _sites(cohort: Cohort, settings: Splitting) -> dict[str, str]:
    """Each patient's site, from the manifest or the `patients` table. Where both give one, they must agree."""
    in_table = {}
    if settings.patients and "site" in (table := read_patients(settings.patients, settings.patient_column)):
        for patient, site in table["site"].dropna().items():
            # A column of numbered sites is read as floats.
            in_table[match_key(str(patient))] = f"{site:.15g}" if isinstance(site, float) else site
    sites: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for patient, entries in cohort.patients.items():
        stated = [*(entry.site for entry in entries), in_table.get(match_key(patient))]
        names = {spellings.setdefault(_site_key(name), name) for name in stated if name}
        if len(names) != 1:
            also = f" or in {settings.patients}" if settings.patients else " or in a `patients` table"
            raise UserError(
                f"{cohort.path}, row {listed(entry.row for entry in entries)}: split_by=site needs one site for "
                f"patient {patient}, but found {listed(sorted(names)) or 'none'}. "
                f"Give it in a column `site`, here{also}."
            )
        sites[patient] = names.pop()
    return sites


def _site_key(name: str) -> str:
    """The manifest's site `01` is the table's number 1."""
    return match_key(name).lstrip("0")


# The test set: who is in it, and how often it has been scored.


def sealed_patients(inventory: Inventory, settings: Splitting, root: Path) -> set[str]:
    """The cohort's test patients, for a command that needs no folds. Newly marked ones are recorded."""
    if settings.test_fraction:
        raise UserError(
            "test_fraction: a test set is drawn before training, by `lobule split`. Leave it out here."
        )
    cohort = with_marked_sides(inventory.cohort, settings.splits, settings.patients, settings.patient_column)
    with cohort_ledger(inventory, root, save=True, settings=settings) as (ledger, places):
        return seal(cohort, own_split(cohort, settings.splits), ledger, places, settings)


def note_test_scoring(inventory: Inventory, root: Path, what: str) -> int:
    """Record in the study's ledger that `what` scored the test set, and return how many times it has been."""
    with cohort_ledger(inventory, root, save=True) as (ledger, _):
        ledger.test_scorings.append({"when": datetime.now(UTC).isoformat(timespec="seconds"), "what": what})
        return len(ledger.test_scorings)


def seal(
    cohort: Cohort,
    own: list[dict[str, str]],
    ledger: Ledger,
    places: dict[str, Assignment],
    settings: Splitting,
) -> set[str]:
    """Put the patients that the user marked, and any that `test_fraction` draws, in the test set, and return it.

    A sealed patient stays sealed, whatever later runs ask. `ledger` and `places` are updated.
    """
    said = {e.patient_id: e.split == TEST for e in cohort.entries if e.split}
    if own:
        said |= {patient: fold == TEST for patient, fold in own[0].items()}
    if released := [patient for patient, test in said.items() if places[patient].test and not test]:
        raise UserError(
            f"Patient {listed(released)} was sealed for testing, and is now marked for training. Mark them test, "
            f"or give up the test set and folds by deleting splits/{ledger.name}."
        )
    sealed = {patient for patient, place in places.items() if place.test or said.get(patient)}
    # Once a test set has been drawn, only new patients can be drawn into it.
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


# Dealing patients to folds and to the test set, evenly across strata, around those already placed.


class Stratum(NamedTuple):
    """What a split balances: a patient's outcome and sites."""

    outcome: tuple[bool, tuple[str, ...]]
    """Whether the patient is annotated, and their labels."""
    sites: tuple[str, ...]


def strata(cohort: Cohort) -> dict[str, Stratum]:
    """Each patient's stratum."""
    return {
        patient: Stratum(
            (any(e.annotations for e in entries), tuple(sorted({e.label for e in entries if e.label}))),
            tuple(sorted({e.site for e in entries if e.site})),
        )
        for patient, entries in cohort.patients.items()
    }


def deal(
    patients: Mapping[str, Stratum], placed: Mapping[str, int], folds: int, seed: object
) -> dict[str, int]:
    """Give each patient a fold. Outcomes are balanced first, then fold sizes, then sites."""
    assigned = {patient: placed[patient] for patient in patients if patient in placed}
    counts: Counter = Counter()

    def traits(patient: str) -> tuple:
        stratum = patients[patient]
        return ("outcome", stratum.outcome), "everyone", ("stratum", stratum), ("sites", stratum.sites)

    for patient, fold in assigned.items():
        counts.update((trait, fold) for trait in traits(patient))
    for patient in _shuffled_within_strata(patients, seed):
        if patient not in assigned:
            crowding = [[counts[trait, fold] for trait in traits(patient)] for fold in range(folds)]
            assigned[patient] = crowding.index(min(crowding))
            counts.update((trait, assigned[patient]) for trait in traits(patient))
    return assigned


def draw(candidates: Mapping[str, Stratum], count: int, seed: object) -> set[str]:
    """Take `count` patients at even steps through the strata."""
    order = _shuffled_within_strata(candidates, seed)
    count = min(count, len(order))
    return {order[int((index + 0.5) * len(order) / count)] for index in range(count)}


def nested_share(outcomes: Mapping[str, Hashable], fraction: float, seed: object) -> set[str]:
    """This share of the patients, and at least two. It keeps the outcomes' balance, and holds every smaller share."""
    shuffled = sorted(outcomes, key=lambda patient: digest(seed, match_key(patient)))
    sizes, taken, place = Counter(outcomes.values()), Counter[Hashable](), {}
    for patient in shuffled:
        outcome = outcomes[patient]
        place[patient] = taken[outcome] / sizes[outcome]
        taken[outcome] += 1
    return set(sorted(shuffled, key=place.__getitem__)[: max(2, round(fraction * len(outcomes)))])


def _shuffled_within_strata(patients: Mapping[str, Stratum], seed: object) -> list[str]:
    return sorted(patients, key=lambda patient: (patients[patient], digest(seed, match_key(patient))))
