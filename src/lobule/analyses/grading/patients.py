"""From lesions' grades to patients'."""

import numpy as np
import pandas as pd

from lobule.analyses.agreement.labels import label_indices
from lobule.analyses.grading.sources import MODEL
from lobule.evaluation.grades import grade_at


def patient_reads(reads: pd.DataFrame, percentiles: pd.Series, order: list[str]) -> pd.DataFrame:
    """An observer's grade is their highest. The model's is at its percentile of all the lesions it graded."""
    rows = []
    for (patient, reader), grades in label_indices(reads["label"], order).groupby(
        [reads["patient_id"], reads["reader"]]
    ):
        grade = grade_at(np.bincount(grades), percentiles[patient]) if reader == MODEL else grades.max()
        rows.append((patient, "", "", reader, order[grade]))
    return pd.DataFrame(rows, columns=["patient_id", "slide_id", "object_id", "reader", "label"])
