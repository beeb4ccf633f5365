"""Running `analysis=groups`: comparing groups of patients on the columns of one table."""

import pandas as pd

from lobule.analyses.findings import Excluded, Findings
from lobule.analyses.groups import GroupsSettings
from lobule.analyses.groups.columns import PATIENT, Columns, Grouping, read_grouping
from lobule.analyses.groups.contrast import MOST_DETAILED, GroupComparison, contrast_groups
from lobule.analyses.statistics import (
    compare_paired,
    means_by_condition,
    paired_figure,
    patient_means,
    refuse_mixed_patients,
)
from lobule.analyses.statistics.significance import ALPHA, p_text
from lobule.cohort.identifiers import file_stem, one_spelling, read_patient_rows
from lobule.cohort.patients import read_patients
from lobule.errors import UserError, listed
from lobule.report.document import Section
from lobule.report.glossary import too_few


def run(settings: GroupsSettings) -> Findings:
    """Read the table, and compare its groups between patients or, with `paired`, within them."""
    if settings.patient_column and not settings.patients:
        raise UserError(
            "patient_column names a column of the clinical table, so give that as patients=FILE. "
            "The column of ids in `table` is named by patient=COLUMN."
        )
    table = read_patient_rows(settings.table, settings.patient, setting="patient")
    patients = one_spelling(table.identifiers(PATIENT))
    clinical = read_patients(settings.patients, settings.patient_column) if settings.patients else None
    columns = Columns(table, patients, clinical)
    slides = table.frame.get("slide_id", "row " + table.frame.index.to_series().astype("str"))
    grouping = read_grouping(columns, slides, settings.group, settings)
    measured = pd.DataFrame(
        {cells.name: cells for cells in (columns.numbers(v, "value") for v in settings.value)}
    )
    group, values = str(grouping.groups.name), list(measured.columns)
    if not values or len({PATIENT, group, *values}) < len(values) + 2:
        raise UserError("value, group and patient must each name a column, and not the same one.")
    rows = pd.concat([patients, grouping.groups, measured], axis="columns").dropna(subset=group)
    if (present := rows.dropna(subset=values, how="all")[group].unique()).size < 2:
        raise UserError(
            f"{table.path}: the rows that have {listed(values)} are in {listed(present) or 'no group'} of '{group}', "
            "and a comparison needs two groups. Check `value` and `group`, and the ids in `patients`."
        )

    lacking = rows[values].isna()
    excluded = grouping.excluded + [
        Excluded(patients[row], slides[row], f"no {listed(lacking.columns[lacking.loc[row]])}")
        for row in lacking.index[lacking.any(axis="columns")]
    ]
    if settings.paired:
        found, by_patient, unpaired = _paired(rows, values, grouping, settings)
        excluded += unpaired
    else:
        refuse_mixed_patients(rows, group, PATIENT, str(table.path))
        found = contrast_groups(measured, grouping, settings)
        by_patient = patient_means(rows, values, PATIENT, group)
    synthetic = "synthetic" in table.frame and table.frame["synthetic"].str.lower().eq("true").any()
    return Findings(
        f"{listed(values, 3)} by {group}",
        bool(synthetic),
        "\n\n".join([found.finding, *found.lines]),
        found.metrics,
        by_patient,
        excluded,
        found.sections,
        warnings=found.warnings,
    )


def _paired(
    rows: pd.DataFrame, values: list[str], grouping: Grouping, settings: GroupsSettings
) -> tuple[GroupComparison, pd.DataFrame, list[Excluded]]:
    group, names = str(grouping.groups.name), grouping.names
    if len(names) != 2 or settings.strata or settings.covariates:
        raise UserError(
            f"paired=true takes two groups, and no strata or covariates. Choose two of {listed(names)} as order=[A,B]."
        )
    sides = rows.groupby(PATIENT)[group].nunique()
    if (sides == 2).sum() < 2:
        raise UserError(
            f"{settings.table}: under two patients have rows in both groups. Leave out paired=true."
        )
    tests = compare_paired(rows, values, group, PATIENT)
    wide = {value: means_by_condition(rows, value, group, PATIENT) for value in values}
    found = GroupComparison(_paired_finding(tests.iloc[0]))
    found.record(tests, ("p_patient", "q_patient", "cohens_dz", "patients"))
    figures = {
        f"paired_{file_stem(value)}": paired_figure({group: wide[value]}, value)
        for value in values[:MOST_DETAILED]
    }
    text = "Wilcoxon's signed-rank test of each patient's mean in one group against their mean in the other."
    found.sections.append(Section(f"Within patients, by {group}", text, {"comparisons": tests}, figures))
    by_patient = pd.concat([means.add_prefix(f"{value}/") for value, means in wide.items()], axis="columns")
    unpaired = [Excluded(patient, "", "has rows in only one group") for patient in sides.index[sides < 2]]
    return found, by_patient.reset_index(), unpaired


def _paired_finding(test: pd.Series) -> str:
    # The lowest p that a signed-rank test can give.
    if 2 ** (1.0 - test["patients"]) >= ALPHA:
        return too_few(test["patients"], "whether the groups differ within patients")
    (low, lower), (high, higher) = sorted((test[f"mean_{side}"], test[side]) for side in ("first", "second"))
    claim = f"does not differ clearly between {higher} and {lower}"
    if test["p_patient"] < ALPHA:
        claim = f"is higher in {higher} than in {lower}"
    numbers = (
        f"means {high:.3g} and {low:.3g}; {p_text(test['p_patient'])} within {test['patients']} patients"
    )
    return f"{test['value']} {claim} ({numbers})."
