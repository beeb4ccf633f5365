"""Table 1 of Wetstein et al.: the numbers of patients and lesions of each grade, and the lesions' areas."""

import math

import numpy as np
import pandas as pd

from lobule.analyses.statistics import mean_estimate
from lobule.evaluation import Estimate
from lobule.evaluation.estimates import interval
from lobule.report.document import Section

UM2_PER_MM2 = 1e6


def lesion_section(
    lesions: pd.DataFrame, patients: pd.DataFrame, reference: str, readers: list[str], order: list[str]
) -> Section:
    """The table of lesions, with a row for all grades and one for each.

    Args:
        lesions: A row per lesion, with its `patient_id`, `area_um2`, and a column of grades for each reader.
        patients: A row per patient, indexed by id, with the same columns of grades.
        reference: The column whose grades divide the rows.
        readers: Those whose own grades are counted too.
        order: The grades, from the lowest.
    """
    # Where the observers graded only whole slides, the lesions' grades are the model's.
    graders = [name for name in (reference, *readers) if name in lesions and lesions[name].isin(order).any()]
    graded_by = graders[0] if graders else readers[0]
    per_patient = lesions["patient_id"][lesions[graded_by].isin(order)].value_counts()
    rows = []
    for name, grades in {"All": order, **{f"Grade {grade}": [grade] for grade in order}}.items():
        own, members = (
            lesions[lesions[graded_by].isin(grades)],
            patients.index[patients[reference].isin(grades)],
        )
        rows.append(
            {
                "grade": name,
                "patients": len(members),
                **_columns("lesions_per_patient", mean_estimate(per_patient.reindex(members, fill_value=0))),
                "lesions": len(own),
                **_columns("area_mm2", _mean_area(own)),
                **{f"lesions/{reader}": lesions[reader].isin(grades).sum() for reader in readers},
            }
        )
    text = (
        f"Patients are counted by {reference} grade, and lesions by {graded_by} grade. Lesions per patient counts a "
        "patient's lesions of every grade. Intervals are 95%, over patients."
    )
    headers = {"area_mm2": "Mean area in mm²"} | {f"lesions/{name}": f"Lesions by {name}" for name in readers}
    return Section("Lesions by grade", text, {"lesions_by_grade": pd.DataFrame(rows)}, headers=headers)


def _mean_area(lesions: pd.DataFrame) -> Estimate:
    """The mean over lesions, with a jackknife over patients, since one patient's lesions are alike."""
    areas = (lesions["area_um2"] / UM2_PER_MM2).dropna()
    by_patient = areas.groupby(lesions["patient_id"]).agg(["sum", "size"])
    freedom = len(by_patient) - 1
    without_each = (areas.sum() - by_patient["sum"]) / (len(areas) - by_patient["size"])
    variance = freedom * without_each.var(ddof=0) if freedom > 0 else math.nan
    return interval(float(areas.mean()), variance, freedom, (0.0, math.inf))


def _columns(name: str, estimate: Estimate) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), np.array(estimate, float), strict=True))
