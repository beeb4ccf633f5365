"""Numbers in the form that metrics.json holds."""

import math

import pandas as pd
from scipy.special import stdtrit

from lobule.evaluation.estimates import CONFIDENCE, Estimate


def estimate_of(value: float, low: float = math.nan, high: float = math.nan) -> Estimate:
    return Estimate(*(float(number) if math.isfinite(number) else None for number in (value, low, high)))


def mean_estimate(per_patient: pd.Series, lowest: float = 0, highest: float = math.inf) -> Estimate:
    """The mean of the defined values, with Student's interval cut to the range that they can take."""
    defined = per_patient.dropna().astype(float)
    mean = defined.mean()
    if len(defined) < 2:
        return estimate_of(mean)
    margin = stdtrit(len(defined) - 1, (1 + CONFIDENCE) / 2) * defined.sem()
    return estimate_of(mean, max(mean - margin, lowest), min(mean + margin, highest))
