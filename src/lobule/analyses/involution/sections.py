"""The parts of an involution report."""

import numpy as np
import pandas as pd

from lobule.analyses.findings import Excluded
from lobule.analyses.involution import InvolutionSettings
from lobule.analyses.involution.associations import associations, testable
from lobule.analyses.involution.figures import heat_map, measures_against, scatter_matrix
from lobule.analyses.involution.lobules import tissues_of
from lobule.analyses.involution.overlay import LEGEND, draw_lobule
from lobule.analyses.slides import OpenCohort
from lobule.analyses.statistics.ranks import LEVEL
from lobule.errors import UserError, listed
from lobule.report.document import Section
from lobule.tables import column_name

PICTURES = 6
MOST_VARIABLES = 200


def gallery(lobules: pd.DataFrame, cohort: OpenCohort, settings: InvolutionSettings) -> Section:
    ranked = lobules.sort_values("acini_count", ascending=False, kind="stable")
    shown = ranked.iloc[np.unique(np.linspace(0, len(ranked) - 1, PICTURES).round().astype(int))]
    entries, pictures = {entry.slide_id: entry for entry in cohort.entries}, []
    for row in shown.to_dict("records"):
        case = cohort.inventory.case(entries[row["slide_id"]])
        caption = f"{row['slide_id']}, {row['object_id']}: {row['acini_count']} acini"
        caption += "" if pd.isna(row.get("level")) else f", level {row['level']}"
        pictures.append((caption, draw_lobule(case.slide, tissues_of(case, settings), row["outline"])))
    return Section("Lobules", f"At even steps from the most acini to the fewest. {LEGEND}", pictures=pictures)


def correlations(scores: pd.DataFrame) -> Section:
    table = scores.corr()
    return Section(
        "How the measures go together",
        "Each patient's mean of each measure is turned into a van der Waerden score, the normal quantile of its "
        "rank. A dot is a patient.",
        tables={"correlations": table.rename_axis("measure").reset_index()},
        figures={"correlations": scatter_matrix(scores, table)},
    )


def clinical_associations(
    means: pd.DataFrame, scores: pd.DataFrame, cohort: OpenCohort, settings: InvolutionSettings
) -> Section | None:
    if cohort.clinical is None:
        return None
    absent = list(scores.index.difference(cohort.clinical.index))
    if len(absent) == len(scores):
        raise UserError(
            f"{settings.patients} has none of the patients {listed(absent, 3)}. Check its patient_id."
        )
    cohort.excluded += [Excluded(name, "", "not in `patients`, so in no association") for name in absent]
    clinical = cohort.clinical.reindex(scores.index)
    age = _age_column(clinical, settings)
    asked = _asked(clinical, settings)
    variables = [name for name in asked if testable(clinical[name])]
    if not variables:
        return Section("Clinical variables", f"None of {listed(asked)} varies enough to be tested.")
    table = associations(scores, clinical, variables, age)
    adjusted = (
        f", adjusted for {age} in the other variables' rows" if age else "; there is no age to adjust for"
    )
    text = (
        "Each measure's score is regressed on each variable, with a row per patient. The heat map has the p "
        f"values{adjusted}. Red is a rising measure, blue a falling one, and grey a test of several categories. "
        f"A star marks a false discovery rate q under {LEVEL} over all the tests."
    )
    if untested := [name for name in asked if name not in variables and name != "synthetic"]:
        text += f" Not tested, being constant or having too many categories: {listed(untested)}."
    figures = {"associations": heat_map(table, age)}
    if age:
        figures["measures_by_age"] = measures_against(
            means.assign(_age=clinical[age]), list(scores), "_age", age
        )
    return Section("Clinical variables", text, tables={"associations": table}, figures=figures)


def _asked(clinical: pd.DataFrame, settings: InvolutionSettings) -> list[str]:
    asked = list(dict.fromkeys(map(column_name, settings.variables or clinical.columns)))
    if unknown := [name for name in asked if name not in clinical]:
        raise UserError(
            f"variables: there is no column {listed(unknown)}. Choose from: {listed(clinical, 30)}."
        )
    if len(asked) > MOST_VARIABLES:
        raise UserError(
            f"{settings.patients} has over {MOST_VARIABLES} variables. Choose some as `variables`."
        )
    return asked


def _age_column(clinical: pd.DataFrame, settings: InvolutionSettings) -> str | None:
    name = column_name(settings.age)
    if name in clinical and pd.api.types.is_numeric_dtype(clinical[name]):
        return name
    alike = [column for column in clinical if "age" in column.split("_")]
    if name in clinical or (name and (alike or name != "age")):
        raise UserError(
            f"age: {settings.patients or 'the table of patients'} has no column {settings.age} that holds only "
            f"numbers. Name one as age=COLUMN ({listed(alike or clinical)}), or adjust for nothing with age=\"''\"."
        )
    return None
