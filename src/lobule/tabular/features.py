"""Which of a table's numbers may serve as features when nobody has named them."""

import re

import numpy as np
import pandas as pd

from lobule.evaluation.metrics import kappa

_BOOKKEEPING = re.compile(
    r"(.*_)?(id|fold|repeat|split)|(centr(e|oid)_)?[xy]|row|index|n[or]|number|site|scanner|batch|year|mpp|uncertainty"
    r"|n_.*|patient|case|slide|(column|unnamed)_\d+"
)
_VERDICTS = re.compile(
    r"(.*_)?(score|odx|oncotype|label|class|level|risk|target|outcome|consensus|majority|predicted|prediction"
    r"|probability|reader|rater|observer|pathologist)\d*(_.*)?|rs|r\d+|p_.*"
)
# Follow-up, which is known only after the outcome.
_FOLLOW_UP = re.compile(
    r"(.*_)?(os|dss|bcss|pfi|pfs|dfi|dfs|rfi|rfs|efs|idfs|dmfs|drfs|drfi|mfs|ttr|surv\w*|death|died|dead|deceased|alive"
    r"|vital|events?|cens\w*|recur\w*|relaps\w*|progress\w*|follow_?up|fu)(_.*)?"
    r"|(time|days|months|years)(_.*)?|[a-z]{0,4}time|status"
)
# "Gray level" is a term of texture, and a count is a measurement even where the classes are defined by it.
_MEASUREMENTS = re.compile(r".*gr[ae]y_level.*|(.*_)?count")
# Moderate agreement. Counts that merely rise with the level stay well below it.
LEAST_READER_KAPPA = 0.4
FEWEST_ROWS_TO_TELL = 12
# A rank correlation that no independent measurement reaches.
SAME_ORDER = 0.99


def unfit_as_feature(name: str, values: np.ndarray, target: str, truth: pd.DataFrame) -> str | None:
    """The reason to leave a column out, if there is one. `truth` has the same rows' `label`, `value` or `time`."""
    known = ~np.isnan(values)
    values, outcome = values[known], truth.iloc[known, 0]
    if not len(values):
        return "empty"
    if _BOOKKEEPING.fullmatch(name):
        return "bookkeeping"
    if _MEASUREMENTS.fullmatch(name):
        return None
    if is_follow_up(name):
        return "follow-up, which comes after the outcome"
    if f"_{target}_" in f"_{name}_" or ("time" not in truth and _VERDICTS.fullmatch(name)):
        return "named like a label, a score or a prediction"
    if "label" not in truth:
        is_same = (
            np.ptp(values) and abs(outcome.rank().corr(pd.Series(values, outcome.index).rank())) > SAME_ORDER
        )
        return f"the same as {target}, on another scale" if is_same else None
    if _is_another_reading(values, outcome):
        return f"another reading of {target}"
    # Between two classes a good continuous measurement may also leave a gap.
    if cuts_classes(values, outcome) and (outcome.nunique() > 2 or not (values % 1).any()):
        return f"cutting it gives {target} exactly"
    return None


def is_follow_up(name: str) -> bool:
    """Whether a column is named like a time to an event, or like an event."""
    return bool(_FOLLOW_UP.fullmatch(name)) and "score" not in name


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
