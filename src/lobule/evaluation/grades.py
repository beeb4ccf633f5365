"""From a patient's lesions to their grade."""

import numpy as np


def grade_at(counts: np.ndarray, percentile: float) -> int:
    """The index of the grade that the lesion at this percentile has, by nearest rank. 100 is the highest."""
    rank = max(1, np.ceil(percentile / 100 * counts.sum() - 1e-9))
    return int(np.searchsorted(counts.cumsum(), rank))
