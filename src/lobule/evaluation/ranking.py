"""Metrics of ranked scores, from histograms (..., negative or positive, score bin)."""

import numpy as np

from lobule.evaluation.ratios import ratio


def auc(histograms: np.ndarray) -> np.ndarray:
    """The chance that a positive outscores a negative; scores in one bin are ties and count half."""
    negatives, positives = histograms[..., 0, :], histograms[..., 1, :]
    beaten = np.cumsum(negatives, axis=-1) - negatives / 2
    return ratio((positives * beaten).sum(axis=-1), positives.sum(axis=-1) * negatives.sum(axis=-1))
