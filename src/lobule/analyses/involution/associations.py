"""Associations with clinical variables: the van der Waerden score of each measure, regressed on each variable."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from lobule.analyses.characteristics import cohort_columns
from lobule.analyses.findings import Excluded, Findings
from lobule.analyses.involution import InvolutionSettings
from lobule.analyses.involution.measures import MEASURE_TITLES
from lobule.analyses.involution.report import heat_map, measures_against
from lobule.analyses.slides import OpenCohort
from lobule.analyses.statistics import false_discovery
from lobule.analyses.statistics.confounding import confounding_warning
from lobule.analyses.statistics.significance import ALPHA, p_text
from lobule.errors import UserError, listed
from lobule.evaluation import Estimate
from lobule.report.document import Section
from lobule.report.glossary import too_few
from lobule.tables import column_name

MOST_VARIABLES = 200
MOST_CATEGORIES = 10
FEWEST_SPARE_PATIENTS = 2


def add_associations(
    findings: Findings, means: pd.DataFrame, cohort: OpenCohort, settings: InvolutionSettings
) -> str:
    """Add the tests of the clinical variables to `findings`, and return their result as a sentence, if there is one.

    `means` has each patient's mean of the measures and of the levels.
    """
    columns, scores = cohort_columns(cohort), van_der_waerden(means)
    covariates = columns.covariates(settings.covariates).reindex(scores.index)
    if cohort.clinical is None:
        if settings.covariates:
            raise UserError(
                "covariates= adjusts the tests of clinical variables. Give those as patients=FILE."
            )
        return ""
    absent = list(scores.index.difference(cohort.clinical.index))
    if len(absent) == len(scores):
        raise UserError(
            f"{settings.patients} has none of the patients {listed(absent, 3)}. Check its patient_id."
        )
    cohort.excluded += [Excluded(name, "", "not in `patients`, so in no association") for name in absent]
    clinical = cohort.clinical.reindex(scores.index)
    age = _age_column(clinical, settings)
    asked = _requested_variables(clinical, settings)
    variables = [name for name in asked if _is_testable(clinical[name])]
    if not variables:
        findings.sections.append(
            Section("Clinical variables", f"None of {listed(asked)} varies enough to be tested.")
        )
        return ""
    covariates = covariates.assign(**{age: clinical[age]} if age else {})
    table = associations(scores, clinical, variables, covariates)
    final = table
    if len(covariates.columns):
        final = table.assign(**{name: table[f"{name}_adjusted"] for name in (*Regression._fields, "q")})
    text = (
        "The score of each measure and of the mean level is regressed on each variable, with a row per patient. "
        f"The heat map has the p values, adjusted for {listed(covariates) or 'nothing'}. Red is a rising measure, "
        "blue a falling one, and grey a test of several categories. "
        f"A star marks a false discovery rate q under {ALPHA}, and the table lists those."
    )
    if untested := [name for name in asked if name not in variables and name != "synthetic"]:
        text += f" Not tested, being constant or having too many categories: {listed(untested)}."
    figures = {"associations": heat_map(final)}
    if age:
        figures["measures_by_age"] = measures_against(
            means.assign(_age=clinical[age]), list(scores), "_age", age
        )
    found = final[final["q"] < ALPHA]
    shown = {"associations": found[["variable", "contrast", "measure", *Regression._fields, "q"]]}
    findings.sections.append(
        Section("Clinical variables", text, {"associations": table}, figures, shown=shown)
    )
    for row in final[final["variable"] == age].dropna(subset="slope").to_dict("records"):
        findings.metrics[f"age_slope/{row['measure']}"] = Estimate(row["slope"], row["low"], row["high"])
    batches = columns.batches()
    findings.warnings += [
        confounding_warning(
            batch, variable, f"Adjust for it with covariates=[{listed([*settings.covariates, batch])}]."
        )
        for variable in found["variable"].unique()
        for batch in batches.confounders(clinical[variable])
        if batch not in covariates
    ]
    return _sentence(found, final["p"].count(), len(scores))


def _sentence(found: pd.DataFrame, tests: int, patients: int) -> str:
    """The associations that pass the correction for false discoveries, with the strongest of them."""
    if not tests:
        return too_few(patients, "what involution goes with")
    if found.empty:
        return f"No clinical variable goes clearly with involution in {patients} patients."
    best = found.loc[found["p"].idxmin()]
    return (
        f"Involution goes with {listed(found['variable'].unique())} in {patients} patients, and the clearest link is "
        f"that of '{MEASURE_TITLES[best['measure']]}' with {best['variable']} ({p_text(best['p'])})."
    )


def _requested_variables(clinical: pd.DataFrame, settings: InvolutionSettings) -> list[str]:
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


class Regression(NamedTuple):
    """The result of one regression. A variable with three categories or more has a p-value but no slope."""

    patients: int
    slope: float = math.nan
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan


def van_der_waerden(values: pd.DataFrame) -> pd.DataFrame:
    """The normal quantile of rank / (n + 1) in each column. Ties share a rank, and missing values stay missing."""
    return (values.rank() / (values.count() + 1)).apply(stats.norm.ppf)


def _is_testable(values: pd.Series) -> bool:
    """Whether a column varies, and holds numbers or a few categories rather than names or remarks."""
    kinds = values.nunique()
    is_number = pd.api.types.is_numeric_dtype(values)
    return kinds > 1 and (is_number or kinds <= min(MOST_CATEGORIES, values.count() / 2))


def associations(
    scores: pd.DataFrame, clinical: pd.DataFrame, variables: Sequence[str], covariates: pd.DataFrame
) -> pd.DataFrame:
    """Regress each measure's score on each variable, both alone and adjusted for the covariates other than itself.

    The three tables have a row per patient, in the same order. The result has a row per variable and measure.
    """
    rows = []
    for variable in variables:
        for measure in scores:
            score, values = scores[measure], clinical[variable]
            row = {"variable": variable, "contrast": _contrast(values), "measure": measure}
            row |= regress(score, values)._asdict()
            if len(covariates.columns):
                adjusted = regress(
                    score, values, *(covariates[name] for name in covariates if name != variable)
                )
                row |= {f"{name}_adjusted": value for name, value in adjusted._asdict().items()}
            rows.append(row)
    table = pd.DataFrame(rows)
    table.insert(list(table).index("p") + 1, "q", false_discovery(table["p"]))
    if len(covariates.columns):
        # Age goes with nearly every measure, and so many true findings would let a false one pass beside them.
        families = table["p_adjusted"].groupby(table["variable"].isin(covariates.columns))
        table["q_adjusted"] = families.transform(false_discovery)
    return table


def regress(score: pd.Series, variable: pd.Series, *covariates: pd.Series) -> Regression:
    """Least squares on the patients who have every value, with an F test of the variable's terms."""
    complete = pd.concat([score, variable, *covariates], axis="columns").notna().all(axis="columns")
    y, given = score[complete].to_numpy(float), variable[complete]
    terms = _terms(given)
    base = np.column_stack([np.ones(len(y)), *(_terms(covariate[complete]) for covariate in covariates)])
    spare = len(y) - base.shape[1] - terms.shape[1]
    if spare < FEWEST_SPARE_PATIENTS or not np.ptp(y):
        return Regression(len(y))
    # What the covariates leave of each side has the same slope and residuals as the whole model.
    scale = np.linalg.norm(terms, axis=0)
    y, terms = (part - base @ np.linalg.lstsq(base, part)[0] for part in (y, terms))
    if not (terms.size and scale.all()) or np.linalg.svd(terms / scale, compute_uv=False).min() < 1e-9:
        return Regression(len(y))
    slopes = np.linalg.lstsq(terms, y)[0]
    explained, variance = np.square(terms @ slopes).sum(), np.square(y - terms @ slopes).sum() / spare
    p = stats.f.sf(explained / len(slopes) / variance, len(slopes), spare) if variance else 0.0
    if not pd.api.types.is_numeric_dtype(given) and variable.nunique() > 2:
        return Regression(len(y), p=p)
    margin = stats.t.ppf(0.975, spare) * math.sqrt(variance / np.square(terms).sum())
    return Regression(len(y), slopes[0], slopes[0] - margin, slopes[0] + margin, p)


def _terms(values: pd.Series) -> np.ndarray:
    """A variable's columns of the design matrix."""
    is_number = pd.api.types.is_numeric_dtype(values)
    return (values.to_frame() if is_number else pd.get_dummies(values, drop_first=True)).to_numpy(float)


def _contrast(values: pd.Series) -> str:
    if pd.api.types.is_numeric_dtype(values):
        return "per unit"
    first, *others = sorted(values.dropna().unique())
    return f"{others[0]} v {first}" if len(others) == 1 else f"any of {len(others) + 1} categories"
