"""Whether a cross-validated score is better than chance, by refitting to permuted labels.

An interval can't answer that. It takes the fitted models as given, and so excludes 0.5 for noise too often.
"""

import math
from collections.abc import Callable

import numpy as np

from lobule.jobs.running import process_map

# Refitting is slow, so it stops once chance has done as well this often (Besag and Clifford 1991).
MOST_REFITS, ENOUGH_AS_GOOD = 199, 20
ROUNDING = 1e-12


def permutation_p(
    score: Callable[[np.ndarray], float],
    labels: np.ndarray,
    strata: np.ndarray,
    seed: int = 0,
    most: int = MOST_REFITS,
) -> float:
    """How often permuted labels score as well as the true ones. NaN if those have no score.

    Args:
        score: Refits everything to the labels that it is given, and scores the held-out patients. Higher is better.
        labels: One for each patient.
        strata: A number for each patient, such as their site's. Labels are exchanged only between patients who
            share one, so that a model which has learnt nothing but the site is no better than chance.
        seed: The random seed of the permutations.
        most: The most refits. The lowest p is 1 / (most + 1).
    """
    if math.isnan(observed := score(labels)):
        return math.nan
    rng, in_strata = np.random.default_rng(seed), np.argsort(strata, kind="stable")

    def permuted() -> np.ndarray:
        return labels[np.lexsort((rng.random(len(labels)), strata))][np.argsort(in_strata)]

    scores: list[float] = []
    while len(scores) < most:
        count = min(max(2 * ENOUGH_AS_GOOD, len(scores) * 2), most - len(scores))
        scores += process_map(score, [permuted() for _ in range(count)], "Permuting labels")
        # A permutation that can't be scored counts against the finding.
        as_good = np.flatnonzero(~(np.array(scores) < observed - ROUNDING))
        if len(as_good) >= ENOUGH_AS_GOOD:
            return ENOUGH_AS_GOOD / int(as_good[ENOUGH_AS_GOOD - 1] + 1)
    return (len(as_good) + 1) / (most + 1)
