"""Metrics in which every patient weighs the same: means of their own values, and the agreement of measures.

Each comes with what it becomes without each patient in turn, for the jackknife.
"""

from collections.abc import Iterable

import numpy as np

from lobule.evaluation.metrics import ratio
from lobule.evaluation.tallies import Metrics

PER_PATIENT = "_per_patient"
# Bland and Altman's limits hold 95% of normally distributed differences.
LIMIT_SDS = 1.96

LeftOut = dict[str, tuple[float, np.ndarray]]


def per_patient_name(metric: str) -> str:
    """`dice_per_patient/duct` for `dice/duct`."""
    name, slash, label = metric.partition("/")
    return name + PER_PATIENT + slash + label


def patient_means(alone: Metrics, names: Iterable[str]) -> LeftOut:
    """The mean of each named metric, over the patients for whom it is defined `alone`."""
    means = {}
    for name in (name for name in names if name in alone):
        defined = np.isfinite(alone[name])
        mean = ratio(_sums(np.where(defined, alone[name], 0)), _sums(defined))
        means[per_patient_name(name)] = float(mean[0]), mean[1:]
    return means


def agreement(measures: Metrics) -> LeftOut:
    """The ICC, and Bland and Altman's bias and limits, of each measure (annotated or predicted, patient).

    The ICC is Shrout and Fleiss' ICC(2,1), for the absolute agreement of single measurements.
    """
    found: LeftOut = {}
    for name, (true, predicted) in measures.items():
        # A class that is in neither truth nor prediction has no metrics.
        defined = np.isfinite(true + predicted) & (true + predicted > 0).any()
        patients = _sums(defined)
        _, of_sums = _mean_and_variance(true + predicted, defined)
        bias, of_differences = _mean_and_variance(predicted - true, defined)
        of_bias = 2 * (bias**2 - ratio(of_differences, patients))
        margin = LIMIT_SDS * np.sqrt(of_differences)
        values = {
            "icc": ratio(of_sums - of_differences, of_sums + of_differences + of_bias),
            "bias": bias,
            "lower_limit": bias - margin,
            "upper_limit": bias + margin,
        }
        found |= {f"{statistic}_{name}": (float(each[0]), each[1:]) for statistic, each in values.items()}
    return found


def _sums(values: np.ndarray) -> np.ndarray:
    """The sum over all patients, and then without each."""
    return values.sum() - np.append(0, values)


def _mean_and_variance(values: np.ndarray, defined: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Over all patients, and then without each."""
    # Centred, so that equal values have a variance of exactly zero.
    centre = np.median(values[defined]) if defined.any() else 0
    centred, patients = np.where(defined, values - centre, 0), _sums(defined)
    mean = ratio(_sums(centred), patients)
    return centre + mean, ratio(_sums(centred**2) - patients * mean**2, patients - 1).clip(min=0)
