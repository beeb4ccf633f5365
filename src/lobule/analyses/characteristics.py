"""Who a study's patients are: their sites and scanners, and their table of characteristics."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from lobule.analyses.groups.columns import PATIENT, Columns
from lobule.analyses.slides import OpenCohort
from lobule.analyses.statistics import group_names
from lobule.analyses.statistics.significance import association_p
from lobule.report.document import Section
from lobule.report.sections import groups_of, is_measured, patient_variables
from lobule.tables import Table


def cohort_columns(cohort: OpenCohort) -> Columns:
    """The columns of the manifest and of the clinical table, with a row for each slide id."""
    rows = [
        {
            **entry.extra,
            PATIENT: entry.patient_id,
            "label": entry.label,
            "site": entry.site,
            "scanner": entry.extra.get("scanner") or cohort.inventory.case(entry).slide.scanner,
        }
        for entry in cohort.entries
    ]
    frame = pd.DataFrame(rows, [entry.slide_id for entry in cohort.entries]).dropna(axis="columns", how="all")
    frame = frame.astype("str").fillna("")
    table = Table(cohort.inventory.cohort.path, frame, {name: name for name in frame})
    return Columns(table, frame.get(PATIENT, pd.Series(dtype="str")), cohort.clinical)


def characteristics_section(
    cohort: OpenCohort, patients: Iterable[str], groups: pd.Series | None = None
) -> Section:
    """The usual first table of a paper, with a column for everyone and one for each group.

    Args:
        cohort: Gives the sites and the clinical table.
        patients: Those who were measured.
        groups: The groups that the study compares, indexed by patient.
    """
    variables = patient_variables(list(patients), cohort.inventory.cohort, cohort.clinical)
    groups = (pd.Series(dtype="str") if groups is None else groups).reindex(variables.index)
    members = {"All": variables.index}
    members |= {f"{groups.name}: {name}": groups.index[groups == name] for name in group_names(groups)}
    rows = [["Patients", "", *(str(len(each)) for each in members.values()), np.nan]]
    for name, values in variables.drop(columns=[groups.name], errors="ignore").items():
        p = association_p(groups, values if is_measured(values) else values.astype(object))
        first, *others = _summaries(values, list(members.values()))
        rows += [[name, *first, p], *([name, *row, np.nan] for row in others)]
    table = pd.DataFrame(rows, columns=["variable", "level", *members, "p"]).dropna(axis="columns", how="all")
    text = "The patients who were measured."
    if "p" in table:
        text += (
            " p compares the groups, by a rank test for measurements and a chi-squared test for categories."
        )
    shown = table.assign(variable=table["variable"].mask(table["variable"].duplicated(), ""))
    return Section("Characteristics", text, {"characteristics": table}, shown={"characteristics": shown})


def _summaries(values: pd.Series, members: list[pd.Index]) -> list[list[str]]:
    """One variable's rows. Each names a level or a statistic, and has a cell for each set of patients."""

    def quartiles(own: pd.Series) -> str:
        return "{:.4g} ({:.4g} to {:.4g})".format(*own.quantile([0.5, 0.25, 0.75])) if own.count() else ""

    def counts(level: str, patients: list[str]) -> list[str]:
        return [
            level,
            *(f"{each.isin(patients).sum()} ({each.isin(patients).mean():.0%})" for each in members),
        ]

    if not is_measured(values):
        return [counts(level, patients) for level, patients in groups_of(values)]
    missing = [counts(level, patients) for level, patients in groups_of(values[values.isna()])]
    return [["median (quartiles)", *(quartiles(values[each]) for each in members)], *missing]
