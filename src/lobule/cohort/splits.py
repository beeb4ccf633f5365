"""Which patients each fold holds out."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from lobule.cohort.identifiers import file_stem, match_key
from lobule.cohort.inventory import Inventory
from lobule.cohort.ledger import Place, cohort_ledger
from lobule.cohort.manifest import Cohort
from lobule.cohort.own_split import TEST, in_order, own_split, with_marked_sides
from lobule.cohort.patients import read_patients
from lobule.cohort.sealed import seal
from lobule.cohort.stratify import deal, strata
from lobule.digests import digest
from lobule.errors import UserError, listed
from lobule.settings import SplitBy, Splitting
from lobule.tables import write_table


@dataclass(frozen=True)
class Fold:
    name: str
    label: str
    """As in splits.csv."""
    repeat: int
    training: tuple[str, ...]
    held_out: tuple[str, ...]


@dataclass(frozen=True)
class Split:
    """For each repeat, every patient's fold. Sealed patients have the fold "test" and are in no `Fold`."""

    cohort_name: str
    cohort_id: str
    repeats: list[dict[str, str]]
    is_users_own: bool

    @property
    def development(self) -> list[str]:
        return [patient for patient, fold in self.repeats[0].items() if fold != TEST]

    @property
    def fingerprint(self) -> str:
        return digest(self.repeats)

    def folds(self) -> Iterator[Fold]:
        for repeat, assigned in enumerate(self.repeats):
            suffix = f"_repeat_{repeat}" if len(self.repeats) > 1 else ""
            for fold in in_order(set(assigned.values()) - {TEST}):
                training = tuple(patient for patient in assigned if assigned[patient] not in (fold, TEST))
                held_out = tuple(patient for patient in assigned if assigned[patient] == fold)
                yield Fold(f"fold_{file_stem(fold)}{suffix}", fold, repeat, training, held_out)

    def write(self, path: Path) -> None:
        rows = [(*item, repeat) for repeat, assigned in enumerate(self.repeats) for item in assigned.items()]
        table = pd.DataFrame(rows, columns=["patient_id", "fold", "repeat"])
        write_table(path, table if len(self.repeats) > 1 else table.drop(columns="repeat"))


def split_cohort(inventory: Inventory, settings: Splitting, root: Path, save: bool = True) -> Split:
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


def _remember(own: dict[str, str], places: dict[str, Place], settings: Splitting) -> None:
    """The user's k folds become the study's, for other manifests of these patients, unless it has k already."""
    names = in_order(set(own.values()))
    for patient, fold in own.items():
        places[patient].folds.setdefault(_scheme(len(names), settings, 0), names.index(fold))


def _k_fold(cohort: Cohort, places: dict[str, Place], settings: Splitting, repeat: int) -> dict[str, str]:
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
