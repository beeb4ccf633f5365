"""Simulated cohorts in which a patient's slides share their size and difficulty."""

import numpy as np
from scipy.special import expit, ndtr

from lobule.evaluation import Tallies

BINS = 32


def simulated(random, patients, folds=3, bins=BINS):
    slides = random.integers(1, 6, patients)
    owner = np.repeat(np.arange(patients), slides)

    def varied(between, within):
        return random.normal(0, between, patients)[owner] + random.normal(0, within, len(owner))

    difficulty = varied(0.5, 0.25)
    area = 1e5 * np.exp(varied(0.3, 0.2))
    positive = area * expit(-1.5 + varied(0.4, 0.3))
    negative = area - positive
    tp, fp = positive * expit(1.5 - difficulty), negative * expit(-3 + difficulty / 2 + varied(0.3, 0.2))
    pixels = np.stack([negative - fp, fp, positive - tp, tp], 1).reshape(-1, 2, 2)

    count = random.poisson(positive / 400)
    matches = random.binomial(count, expit(1 - difficulty))
    false = random.poisson(count * 0.2 * np.exp(difficulty / 2))
    objects = np.stack([matches, false, count - matches, matches * 0.75, tp * 0.9, positive + fp], 1)

    edges = np.r_[-np.inf, np.linspace(-3, 5, bins - 1), np.inf]
    shares = [np.diff(ndtr(edges - shift[:, None])) for shift in (0 * area, 2 - difficulty / 2)]
    scores = np.stack([shares[0] * negative[:, None], shares[1] * positive[:, None]], 1)
    counts = {
        "pixels": pixels,
        "one_sided_pixels": 0 * pixels,
        "objects": np.stack([objects, objects], 1),
        "scores": scores[:, None],
    }
    starts = np.cumsum(slides) - slides
    names = np.arange(patients)
    return Tallies(
        names.astype(str),
        (names % folds).astype(str),
        {k: np.add.reduceat(v, starts) for k, v in counts.items()},
    )
