"""A slide's lesions and their grades."""

import pandas as pd

from lobule.analyses.grading import GradingSettings
from lobule.analyses.slides import labelled
from lobule.annotations.labels import is_region, label_key
from lobule.annotations.table import of_kind
from lobule.cohort.cases import Case
from lobule.errors import UserError, listed
from lobule.evaluation.grades import grade_numbers


def areas_of(case: Case, settings: GradingSettings) -> pd.DataFrame:
    """The case's areas, with a `grade` where their label or their `grade` measurement gives one."""
    areas = of_kind(case.annotations.shapes, "areas")
    areas = areas[~areas["label"].map(is_region).to_numpy(bool)]
    areas = case.own(areas)
    by_label = labelled(case, settings, "areas", *settings.order).set_index("id")["label"]
    grades = areas["id"].map(by_label).astype("str")
    if "grade" in areas:
        given = areas["grade"][grades.isna()].dropna()
        text = given.map(lambda grade: f"{grade:g}" if isinstance(grade, float) else str(grade))
        text = text.replace(dict(zip(map(str, grade_numbers(settings.order)), settings.order, strict=True)))
        grades = grades.fillna(
            as_grades(text, settings, f"{case.annotations.title}: the measurement `grade`")
        )
    return areas.assign(grade=grades).reset_index(drop=True)


def as_grades(given: pd.Series, settings: GradingSettings, source: str) -> pd.Series:
    """Spelt as in `order`."""
    grades = given.map(label_key).map({label_key(grade): grade for grade in settings.order}).astype("str")
    if grades.isna().any():
        raise UserError(
            f"{source} has {listed(given[grades.isna()].unique())}, but the grades are {listed(settings.order)}. "
            "Leave a grade that wasn't given empty, or list the grades as order=[...]."
        )
    return grades
