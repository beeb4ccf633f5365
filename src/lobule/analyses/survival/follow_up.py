"""From the user's tables to a row per patient: their follow-up, and the variables to relate to it."""

import re
from dataclasses import dataclass, fields, replace
from typing import Any

import pandas as pd

from lobule.analyses.findings import Excluded
from lobule.analyses.groups import Design
from lobule.analyses.groups.columns import MOST_LEVELS, PATIENT, Columns, per_patient, read_grouping
from lobule.analyses.slides import NOT_SEALED, SEALED
from lobule.analyses.statistics import refuse_mixed_patients
from lobule.analyses.survival import SurvivalSettings
from lobule.cohort.cases import ReadOptions
from lobule.cohort.identifiers import ROW_NUMBERS, match_key, one_spelling, read_patient_rows
from lobule.cohort.inventory import Inventory
from lobule.cohort.ledger import read_ledgers
from lobule.cohort.manifest import Cohort, Entry
from lobule.cohort.own_split import TEST, with_marked_sides
from lobule.cohort.patients import read_clinical_rows, read_patients
from lobule.cohort.splits import note_test_scoring, sealed_patients
from lobule.cohort.train_test import checked_marks
from lobule.errors import UserError, listed
from lobule.settings import Splitting
from lobule.study import study_root
from lobule.tables import Table, column_name
from lobule.tables.events import read_outcomes

MOST_VALUES = 500
# The columns in which a run writes its predictions.
_PREDICTION = re.compile(r"(clinical_)?(risk|risk_group|predicted|p_.+)")


@dataclass(frozen=True)
class FollowUp:
    """The patients of a survival analysis. Every table is indexed by patient."""

    outcomes: pd.DataFrame
    """`time`, and whether it ended in the `event` or in a `competing` one; and a number for the `stratum`."""
    tested: pd.DataFrame
    """The groups, as a categorical, and then the values."""
    out_of_fold: list[str]
    """The names of the tested columns that hold a run's out-of-fold predictions, such as `risk`."""
    covariates: pd.DataFrame
    strata: list[str]
    batches: pd.DataFrame
    """Sites, scanners and the like, unless they are among the variables or the strata."""
    reading: str
    """How the tables were read, for the user to check."""
    excluded: list[Excluded]
    synthetic: bool


def read_follow_up(settings: SurvivalSettings) -> FollowUp:
    """Join the table with the clinical one, leave out the patients of the other side, and average each one's rows."""
    if len(settings.value) > MOST_VALUES:
        raise UserError(f"value: there are {len(settings.value)} columns, and the limit is {MOST_VALUES}.")
    table = read_patient_rows(
        settings.table, settings.patient, setting="patient", number_rows=not settings.patients
    )
    patients = one_spelling(table.identifiers(PATIENT))
    other_side = _other_side(table, patients, settings)
    patients = patients[~patients.isin(other_side)]
    table = replace(table, frame=table.frame.loc[patients.index])
    clinical = read_patients(settings.patients, settings.patient_column) if settings.patients else None
    columns = Columns(table, patients, clinical)
    outcomes, reading = _outcomes(columns, settings)
    if table.headers[PATIENT] == ROW_NUMBERS:
        reading += " The table names no patients, so each row is taken to be one."
    tested, covariates = _tested(columns, settings), columns.covariates(settings.covariates)
    out_of_fold, by_fold = _out_of_fold(columns, list(tested))
    strata = per_patient([columns.levels(name, "strata") for name in (*settings.strata, *by_fold)], patients)
    named = {column_name(name) for name in (*tested, *covariates, *strata)}
    if clash := named & {column_name(settings.time), column_name(settings.event)}:
        raise UserError(
            f"{listed(clash)} is the outcome. Take it out of group, value, covariates and strata."
        )

    # Whoever lacks one of these is left out altogether. A value or a covariate costs only the models that use it.
    groups = tested.select_dtypes("category")
    needed = strata.rename(columns={name: f"{name} stratum" for name in groups}).join(groups)
    needed[f"{settings.time} or {settings.event}"] = outcomes["time"]
    kept = needed.dropna().index
    outcomes = outcomes.loc[kept].assign(
        stratum=strata.loc[kept].assign(_=0).groupby([*strata, "_"]).ngroup()
    )
    if not outcomes["event"].any():
        raise UserError(f"{table.path}: no patient with the event has all of {listed(needed)}. Fill them in.")
    tested, covariates = tested.loc[kept], covariates.loc[kept]
    if settings.group and tested.iloc[:, 0].nunique() < 2:
        raise UserError(
            f"group: every patient with a follow-up is in {tested.iloc[0, 0]}. Choose another column."
        )
    excluded = [
        *(Excluded(patient, "", reason) for patient, reason in other_side.items()),
        *_lacking(needed, "no {}"),
        *_lacking(tested.combine_first(covariates), "left out only of the models with {}"),
    ]
    batches = columns.batches().table
    batches = batches.loc[kept, [name for name in batches if column_name(name) not in named]]
    synthetic = "synthetic" in (*table.frame, *(() if clinical is None else clinical))
    synthetic = synthetic and columns.typed("synthetic", "").astype("str").str.lower().eq("true").any()
    return FollowUp(
        outcomes, tested, out_of_fold, covariates, list(strata), batches, reading, excluded, bool(synthetic)
    )


def _tested(columns: Columns, settings: SurvivalSettings) -> pd.DataFrame:
    patients = columns.patients
    tested = per_patient([columns.numbers(name, "value") for name in settings.value], patients)
    if settings.group:
        groups = read_grouping(columns, patients, settings.group, Design(order=settings.order)).groups
        name = str(groups.name)
        refuse_mixed_patients(pd.concat([patients, groups], axis=1), name, PATIENT, str(columns.table.path))
        tested = tested.drop(columns=name, errors="ignore")
        tested.insert(0, name, groups.groupby(patients).first())
    return tested


def _out_of_fold(columns: Columns, tested: list[str]) -> tuple[list[str], list[str]]:
    """Which variables are a run's predictions; and `fold` as a stratum, since each fold's model has its own scale."""
    frame = columns.table.frame
    if "fold" not in frame or frame["fold"].nunique() < 2:
        return [], []
    predictions = [name for name in tested if name in frame and _PREDICTION.fullmatch(name)]
    one_each = frame["fold"].groupby(columns.patients).nunique().max() == 1
    is_stratum = predictions and one_each and frame["fold"].nunique() <= MOST_LEVELS
    return predictions, ["fold"] if is_stratum else []


def _lacking(columns: pd.DataFrame, reason: str) -> list[Excluded]:
    gaps = columns.isna()
    return [
        Excluded(str(patient), "", reason.format(listed(gaps.columns[row], 5)))
        for patient, row in gaps[gaps.any(axis="columns")].iterrows()
    ]


def _outcomes(columns: Columns, settings: SurvivalSettings) -> tuple[pd.DataFrame, str]:
    """Each patient's time and what ended it, from the table if it has both columns, or else from the clinical one."""
    source, patients = columns.table, columns.patients
    if settings.patients and not {column_name(settings.time), column_name(settings.event)} <= {*source.frame}:
        clinical = read_clinical_rows(settings.patients, settings.patient_column)
        spelling = dict(zip(patients.map(match_key), patients, strict=True))
        patients = clinical.identifiers(PATIENT).map(match_key).map(spelling).dropna()
        if patients.empty:
            raise UserError(
                f"No patient of {source.path} is in {clinical.path}. Spell their ids alike in both."
            )
        source = replace(clinical, frame=clinical.frame.loc[patients.index])
    found = read_outcomes(
        source, settings.time, settings.event, settings.event_value, settings.competing_value
    )
    rows = pd.DataFrame({"time": found.time, "event": found.event, "competing": found.competing})
    by_patient = rows.groupby(patients.rename(PATIENT))
    if torn := list(by_patient.nunique().max(axis="columns").loc[lambda kinds: kinds > 1].index):
        raise UserError(
            f"{source.path}: the rows of patient {listed(torn)} differ in {settings.time} or {settings.event}. "
            "Give each patient one time and one status."
        )
    return by_patient.first(), found.reading


def _other_side(table: Table, patients: pd.Series, settings: SurvivalSettings) -> dict[str, str]:
    """The patients whom `split` leaves out, with the reason. A look at the sealed ones is logged."""
    root, marked = study_root(), set(patients[checked_marks(table).sides == TEST])
    entries = (
        Entry(name, name, table.path, split="test" if name in marked else None, row=row)
        for row, name in patients.drop_duplicates().items()
    )
    cohort = Cohort(table.path.absolute(), tuple(entries))
    cohort = with_marked_sides(cohort, None, settings.patients, settings.patient_column)
    inventory, sealed = Inventory(cohort, ReadOptions(), {}, {}), set()
    namesakes = (
        ledger.places[key]
        for ledger in read_ledgers(root)
        for name in cohort.patients
        for key in ledger.ids.like(name)
    )
    # A table with no sign of a test patient needs no ledger of its own.
    if any(entry.split == TEST for entry in cohort.entries) or any(place.test for place in namesakes):
        # Nothing is dealt to folds here, so the other settings of a split stay unset.
        splitting: dict[str, Any] = dict.fromkeys(each.name for each in fields(Splitting))
        splitting.update(same_patients=settings.same_patients, distinct_ids=settings.distinct_ids)
        sealed = sealed_patients(inventory, Splitting(**splitting), root)
    if settings.split == "train":
        left_out = dict.fromkeys(sorted(sealed), SEALED)
    else:
        left_out = {
            name: NOT_SEALED for name in cohort.patients if settings.split == TEST and name not in sealed
        }
        if sealed:
            note_test_scoring(inventory, root, f"analysis={settings.analysis}")
    if len(left_out) == len(cohort.patients):
        remedy = "Add split=test to analyse them" if sealed else "Leave out split=test"
        raise UserError(
            f"{table.path}: {'every' if sealed else 'no'} patient is sealed for testing. {remedy}."
        )
    return left_out
