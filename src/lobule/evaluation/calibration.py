"""Whether a classifier's probabilities can be taken at their word, class by class.

Everything is computed from histograms (..., class, negative or positive, bin) of each class's predicted risk.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, logit

from lobule.evaluation.metrics import per_class, ratio
from lobule.evaluation.tallies import Counts, Metrics

# The bins are even in log-odds, since confident scores crowd at 0 and 1.
SCORE_BINS, LARGEST_LOG_ODDS = 1024, 16
LOG_ODDS = ((np.arange(SCORE_BINS) + 0.5) / SCORE_BINS * 2 - 1) * LARGEST_LOG_ODDS
RISKS = expit(LOG_ODDS)
CALIBRATION_BINS = 10
# A forest says exactly 0 or 1, and a single miss there would decide the slope. Risks are held within 0.001 of them.
LARGEST_FITTED_LOG_ODDS = 7
FITTED_TOGETHER, NEWTON_STEPS = 8, 20


def score_bins(probabilities: np.ndarray) -> np.ndarray:
    """The histogram's bin for each probability."""
    return (
        ((logit(probabilities) / LARGEST_LOG_ODDS + 1) / 2 * SCORE_BINS).clip(0, SCORE_BINS - 1).astype(int)
    )


def predicted_risks(counts: Counts) -> np.ndarray:
    """A classifier's histograms without the cases that got no prediction, which lie in the lowest bin."""
    histograms = counts["scores"].astype(float)
    missed = counts.get("unpredicted", np.zeros(histograms.shape[:-2]))
    lowest = np.stack([missed.sum(axis=-1, keepdims=True) - missed, missed], axis=-1)
    histograms[..., 0] = (histograms[..., 0] - lowest).clip(min=0)
    return histograms


def calibration_bins(histograms: np.ndarray, risks: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each tenth of risk: the number of cases, how many were positive, and the sum of their risks."""
    tenth = np.eye(CALIBRATION_BINS)[(risks * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)]
    cases = histograms.sum(axis=-2)
    return cases @ tenth, histograms[..., 1, :] @ tenth, cases @ (risks[:, None] * tenth)


def calibration_metrics(histograms: np.ndarray, classes: Sequence[str]) -> Metrics:
    """The calibration error, Brier score, slope and intercept of each class against the rest, and their means."""
    cases, observed, expected = calibration_bins(histograms, RISKS)
    total = cases.sum(axis=-1)
    squares = histograms[..., 0, :] @ RISKS**2 + histograms[..., 1, :] @ (1 - RISKS) ** 2
    slope, intercept = _recalibration(histograms)
    # Two classes have opposite intercepts, so a mean over classes would say that all is well.
    intercepts = {f"calibration_intercept/{name}": intercept[..., n] for n, name in enumerate(classes)}
    return {
        **per_class("calibration_error", ratio(np.abs(observed - expected).sum(axis=-1), total), classes),
        **per_class("brier", ratio(squares, total), classes),
        **per_class("calibration_slope", slope, classes),
        **intercepts,
    }


def calibration_allowances(histograms: np.ndarray, classes: Sequence[str]) -> Metrics:
    """How far the calibration error's interval must reach beyond a jackknife's, given each patient's histograms.

    Below: a bin's gap counts whatever its sign, so chance never cancels. In 24 patients it gives a calibrated model
    about 0.15. Above: a few cases may hold none of a model's confident mistakes, of which there could be three.
    """
    cases, observed, expected = calibration_bins(histograms, RISKS)
    gaps, variances = (
        np.abs((observed - expected).sum(axis=0)),
        len(cases) * (observed - expected).var(axis=0),
    )
    beyond_chance = np.sqrt((gaps**2 - 2 * variances).clip(min=0))
    in_cases = np.stack([(gaps - beyond_chance).sum(axis=-1), (3 - gaps.sum(axis=-1)).clip(min=0)])
    return per_class("calibration_error", ratio(in_cases, cases.sum(axis=(0, -1))), classes)


def _recalibration(histograms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The slope of a logistic regression on the log-odds, and the intercept of one with that slope held at 1."""
    slope, intercept = np.full((2, *histograms.shape[:-2]), np.nan)
    has_both = histograms.any(axis=-1).all(axis=-1)
    if not has_both.any():
        return slope, intercept
    # Neighbouring bins are pooled at their mean, since a jackknife fits once for every patient.
    pooled = histograms[has_both].reshape(-1, 2, SCORE_BINS // FITTED_TOGETHER, FITTED_TOGETHER)
    held = LOG_ODDS.clip(-LARGEST_FITTED_LOG_ODDS, LARGEST_FITTED_LOG_ODDS).reshape(-1, FITTED_TOGETHER)
    used = pooled.any(axis=(0, 1, 3))
    pooled, held = pooled[:, :, used], held[used]
    negatives, positives = np.moveaxis(pooled.sum(axis=-1), 1, 0)
    cases = negatives + positives
    x = np.nan_to_num(ratio((pooled.sum(axis=1) * held).sum(axis=-1), cases))

    offset, a, b = np.zeros((3, len(x), 1))
    for _ in range(NEWTON_STEPS):
        risk = expit(x + offset)
        gap, weight = (
            part.sum(axis=1, keepdims=True) for part in (positives - cases * risk, cases * risk * (1 - risk))
        )
        offset += (gap / weight).clip(-1, 1)
        risk = expit(a + b * x)
        residuals, weights = positives - cases * risk, cases * risk * (1 - risk)
        r0, r1, w0, w1, w2 = (
            part.sum(axis=1, keepdims=True)
            for part in (residuals, residuals * x, weights, weights * x, weights * x**2)
        )
        steps = np.nan_to_num(ratio(np.stack([w2 * r0 - w1 * r1, w0 * r1 - w1 * r0]), w0 * w2 - w1**2))
        a, b = a + steps[0], b + steps[1]

    # Where a threshold parts the classes without error, the best slope is infinite.
    lowest, highest = (
        [extreme(np.where(side > 0, x, np.nan), axis=1) for side in (negatives, positives)]
        for extreme in (np.nanmin, np.nanmax)
    )
    overlap = (lowest[1] < highest[0]) & (lowest[0] < highest[1])
    slope[has_both], intercept[has_both] = np.where(overlap, b[:, 0], np.nan), offset[:, 0]
    return slope, intercept
