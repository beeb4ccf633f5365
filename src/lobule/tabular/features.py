"""Which of a table's numbers may serve as features when nobody has named them."""

import re

import numpy as np
import pandas as pd

from lobule.evaluation.metrics import kappa

_BOOKKEEPING = re.compile(
    r"(.*_)?(id|fold|repeat|split)|(centr(e|oid)_)?[xy]|row|index|n[or]|number|site|scanner|batch|year|mpp"
    r"|n_.*|patient|case|slide|(column|unnamed)_\d+"
)
_VERDICTS = re.compile(
    r"(.*_)?(score|odx|oncotype|label|class|level|risk|target|outcome|consensus|majority|predicted|prediction"
    r"|probability|reader|rater|observer|pathologist)\d*(_.*)?|rs|r\d+|p_.*"
)
# "Gray level" is a term of texture, and a count is a measurement even where the classes are defined by it.
_MEASUREMENTS = re.compile(r".*gr[ae]y_level.*|(.*_)?count")
# Moderate agreement. Counts that merely rise with the level stay well below it.
LEAST_READER_KAPPA = 0.4
FEWEST_ROWS_TO_TELL = 12


def unfit_as_feature(name: str, values: np.ndarray, target: str, labels: pd.Series) -> str | None:
    """The reason to leave a column out, if there is one. `labels` is the target's text, for the same rows."""
    known = ~np.isnan(values)
    values, labels = values[known], labels[known]
    if not len(values):
        return "empty"
    if _BOOKKEEPING.fullmatch(name):
        return "bookkeeping"
    if _MEASUREMENTS.fullmatch(name):
        return None
    if _VERDICTS.fullmatch(name) or f"_{target}_" in f"_{name}_":
        return "named like a label, a score or a prediction"
    if _is_another_reading(values, labels):
        return f"another reading of {target}"
    # Between two classes a good continuous measurement may also leave a gap.
    if cuts_classes(values, labels) and (labels.nunique() > 2 or not (values % 1).any()):
        return f"cutting it gives {target} exactly"
    return None


def cuts_classes(values: np.ndarray, labels: pd.Series) -> bool:
    """Whether no two classes' ranges overlap, as when the classes were made by binning these values."""
    ranges = pd.Series(values).groupby(labels.to_numpy()).agg(["min", "max"]).dropna().sort_values("min")
    apart = ranges["max"].to_numpy()[:-1] < ranges["min"].to_numpy()[1:]
    return np.isfinite(values).sum() >= FEWEST_ROWS_TO_TELL and len(ranges) > 1 and bool(apart.all())


def _is_another_reading(values: np.ndarray, labels: pd.Series) -> bool:
    """Whole numbers on the target's scale, give or take a step, that agree with it."""
    numbers = pd.to_numeric(labels, errors="coerce").to_numpy(float)
    if np.isnan(numbers).any() or (values % 1).any():
        return False
    if values.min() < numbers.min() - 1 or values.max() > numbers.max() + 1:
        return False
    scale, positions = np.unique([numbers, values], return_inverse=True)
    confusion = np.zeros((len(scale), len(scale)))
    np.add.at(confusion, tuple(positions), 1)
    return bool(kappa(confusion, power=2) >= LEAST_READER_KAPPA)
