"""Whether a cross-validated score is better than chance, by refitting to permuted labels.

An interval can't answer that. It takes the fitted models as given, and so excludes 0.5 for noise too often.
"""

import math
from collections.abc import Callable

import numpy as np

# Refitting is slow, so it stops once chance has done as well this often (Besag and Clifford 1991).
MOST_REFITS, ENOUGH_AS_GOOD = 199, 20
ROUNDING = 1e-12


def permutation_p(
    score: Callable[[np.ndarray], float], labels: np.ndarray, strata: np.ndarray, seed: int = 0
) -> float:
    """How often permuted labels score as well as the true ones. NaN if those have no score.

    Args:
        score: Refits everything to the labels that it is given, and scores the held-out patients. Higher is better.
        labels: One for each patient.
        strata: A number for each patient, such as their site's. Labels are exchanged only between patients who
            share one, so that a model which has learnt nothing but the site is no better than chance.
        seed: The random seed of the permutations.
    """
    if math.isnan(observed := score(labels)):
        return math.nan
    rng, in_strata, as_good = np.random.default_rng(seed), np.argsort(strata, kind="stable"), 0
    for refits in range(1, MOST_REFITS + 1):
        permuted = labels.copy()
        permuted[in_strata] = labels[np.lexsort((rng.random(len(labels)), strata))]
        # A permutation that can't be scored counts against the finding.
        as_good += not score(permuted) < observed - ROUNDING
        if as_good == ENOUGH_AS_GOOD:
            return as_good / refits
    return (as_good + 1) / (MOST_REFITS + 1)
