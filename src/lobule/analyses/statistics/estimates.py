"""Numbers in the form that metrics.json holds."""

import math

import pandas as pd

from lobule.evaluation.estimates import Estimate, interval


def estimate_of(value: float, low: float = math.nan, high: float = math.nan) -> Estimate:
    return Estimate(*(float(number) if math.isfinite(number) else None for number in (value, low, high)))


def mean_estimate(per_patient: pd.Series, highest: float = math.inf) -> Estimate:
    """The mean of the defined values, with Student's interval cut to the range from 0 to `highest`."""
    defined = per_patient.dropna().astype(float)
    return interval(float(defined.mean()), defined.sem() ** 2, len(defined) - 1, (0.0, highest))
