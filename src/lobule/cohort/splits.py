"""Which patients each fold holds out."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from lobule.cohort.identifiers import file_stem, match_key
from lobule.cohort.inventory import Inventory
from lobule.cohort.ledger import Ledger, cohort_ledger
from lobule.cohort.manifest import Cohort
from lobule.cohort.own_split import TEST, own_split
from lobule.cohort.stratify import deal, draw, strata
from lobule.digests import digest
from lobule.errors import UserError, listed
from lobule.settings import Settings, SplitBy
from lobule.tables import write_table


@dataclass(frozen=True)
class Fold:
    name: str
    repeat: int
    training: tuple[str, ...]
    held_out: tuple[str, ...]


@dataclass(frozen=True)
class Split:
    """For each repeat, every patient's fold. Sealed patients have the fold "test" and are in no `Fold`."""

    cohort_name: str
    cohort_id: str
    repeats: list[dict[str, str]]

    @property
    def development(self) -> list[str]:
        return [patient for patient, fold in self.repeats[0].items() if fold != TEST]

    @property
    def fingerprint(self) -> str:
        return digest(self.repeats)

    def folds(self) -> Iterator[Fold]:
        for repeat, assigned in enumerate(self.repeats):
            suffix = f"_repeat_{repeat}" if len(self.repeats) > 1 else ""
            for fold in sorted(set(assigned.values()) - {TEST}, key=lambda name: (name.zfill(9), name)):
                training = tuple(patient for patient in assigned if assigned[patient] not in (fold, TEST))
                held_out = tuple(patient for patient in assigned if assigned[patient] == fold)
                yield Fold(f"fold_{file_stem(fold)}{suffix}", repeat, training, held_out)

    def write(self, path: Path) -> None:
        rows = [(*item, repeat) for repeat, assigned in enumerate(self.repeats) for item in assigned.items()]
        table = pd.DataFrame(rows, columns=["patient_id", "fold", "repeat"])
        write_table(path, table if len(self.repeats) > 1 else table.drop(columns="repeat"))


def split_cohort(inventory: Inventory, settings: Settings, root: Path, save: bool = True) -> Split:
    cohort = inventory.cohort
    own = own_split(cohort, Path(settings.splits) if settings.splits else None)
    if settings.repeats > 1 and (own or settings.split_by != SplitBy.kfold):
        raise UserError("repeats: only k-fold splits that Lobule draws can be repeated. Leave `repeats` out.")
    with cohort_ledger(inventory, root, save) as ledger:
        sealed = _sealed(cohort, own[0] if own else {}, ledger, settings)
        rest = cohort.only(set(cohort.patients) - sealed)
        if settings.split_by != SplitBy.kfold:
            repeats = [_leave_one_out(rest, settings.split_by)]
        else:
            repeats = own or [_k_fold(rest, ledger, settings, repeat) for repeat in range(settings.repeats)]
        repeats = [{p: TEST if p in sealed else assigned[p] for p in cohort.patients} for assigned in repeats]
        if any(len(set(assigned.values()) - {TEST}) < 2 for assigned in repeats):
            raise UserError(
                f"{cohort.path}: cross-validation needs at least two folds, and this split has fewer."
            )
    return Split(ledger.name, ledger.cohort_id, repeats)


def _sealed(cohort: Cohort, own: dict[str, str], ledger: Ledger, settings: Settings) -> set[str]:
    """The user's word comes first. Otherwise a sealed patient stays sealed, whatever later runs ask."""
    said = {e.patient_id: e.split == TEST for e in cohort.entries if e.split}
    for patient, fold in own.items():
        if said.get(patient) and fold != TEST:
            raise UserError(
                f"Patient {patient} has split=test in {cohort.path} and also fold {fold}. Keep one."
            )
        said[patient] = fold == TEST
    before = set(ledger.test)
    sealed = {patient for patient in cohort.patients if said.get(patient, match_key(patient) in before)}
    # Once a fraction has been drawn, only newcomers can join it.
    settled = set(ledger.development) if ledger.test_fraction else set()
    ledger.test_fraction = settings.test_fraction or ledger.test_fraction
    if ledger.test_fraction:
        taken = sealed | said.keys()
        free = {
            p: stratum
            for p, stratum in strata(cohort).items()
            if p not in taken and match_key(p) not in settled
        }
        wanted = max(1, round(ledger.test_fraction * len(cohort.patients)))
        sealed |= draw(free, wanted - len(sealed), ("test", settings.split_seed))
        if settings.test_fraction and not sealed:
            raise UserError(
                f"test_fraction: no patient of {cohort.path} is free to be sealed, since each has a `split` or "
                "`fold` already. Mark the test patients there, or leave those cells empty."
            )
    ledger.test = sorted(before - set(map(match_key, said)) | set(map(match_key, sealed)))
    ledger.development = sorted({*ledger.development, *map(match_key, cohort.patients)} - set(ledger.test))
    return sealed


def _k_fold(cohort: Cohort, ledger: Ledger, settings: Settings, repeat: int) -> dict[str, str]:
    scheme = f"folds={settings.folds} split_seed={settings.split_seed} repeat={repeat}"
    remembered = ledger.folds.setdefault(scheme, {})
    placed = {p: remembered[match_key(p)] for p in cohort.patients if match_key(p) in remembered}
    assigned = deal(strata(cohort), placed, settings.folds, scheme)
    if empty := sorted(set(range(settings.folds)) - set(assigned.values())):
        raise UserError(
            f"{cohort.path}: fold {listed(empty)} would be empty, with {len(assigned)} patients outside the test "
            f"set and folds={settings.folds}. Add patients, lower `folds`, or draw again with another `split_seed`."
        )
    remembered.update({match_key(patient): fold for patient, fold in sorted(assigned.items())})
    return {patient: str(fold) for patient, fold in assigned.items()}


def _leave_one_out(cohort: Cohort, unit: SplitBy) -> dict[str, str]:
    assigned = {}
    for patient, entries in cohort.patients.items():
        names = {patient} if unit == SplitBy.patient else {entry.site or "" for entry in entries}
        if len(names) > 1 or "" in names:
            raise UserError(
                f"{cohort.path}, row {listed(entry.row for entry in entries)}: split_by=site needs one site for "
                f"patient {patient}, but found {listed(name or 'none' for name in sorted(names))}. Fill in `site`."
            )
        name = names.pop()
        assigned[patient] = f"{unit.value} {name}" if name == TEST else name
    return assigned
