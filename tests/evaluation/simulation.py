"""Simulated cohorts in which a patient's slides share their size and difficulty."""

import numpy as np
from scipy.special import expit, ndtr

from lobule.evaluation import Tallies
from lobule.tasks.classification.scoring import class_counts

BINS = 32


def simulated(random, patients, folds=3, bins=BINS, skill=0.0, spread=0.5):
    """A segmenter's tallies. `skill` lowers the log-odds of each error, and `spread` is their SD between patients."""
    slides = random.integers(1, 6, patients)
    owner = np.repeat(np.arange(patients), slides)

    def varied(between, within):
        return random.normal(0, between, patients)[owner] + random.normal(0, within, len(owner))

    difficulty = varied(spread, 0.25)
    area = 1e5 * np.exp(varied(0.3, 0.2))
    positive = area * expit(-1.5 + varied(0.4, 0.3))
    negative = area - positive
    tp, fp = (
        positive * expit(1.5 + skill - difficulty),
        negative * expit(-3 - skill + difficulty / 2 + varied(0.3, 0.2)),
    )
    pixels = np.stack([negative - fp, fp, positive - tp, tp], 1).reshape(-1, 2, 2)

    count = random.poisson(positive / 400)
    matches = random.binomial(count, expit(1 + skill - difficulty))
    false = random.poisson(count * 0.2 * np.exp(difficulty / 2 - skill))
    iou, whole = 1 - np.exp(-skill) * np.array([0.25, 0.1])
    objects = np.stack([matches, false, count - matches, matches * iou, tp * whole, positive + fp], 1)

    edges = np.r_[-np.inf, np.linspace(-3, 5, bins - 1), np.inf]
    shares = [np.diff(ndtr(edges - shift[:, None])) for shift in (0 * area, 2 + skill / 2 - difficulty / 2)]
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


def diagnosed(true, risks, folds=None, patients=None):
    """A classifier's tallies for cases with these risks of class 1. By default each is a patient, all in one fold."""
    patients = np.arange(len(true)) if patients is None else patients
    names, first = np.unique(patients, return_index=True)
    each = [
        class_counts(true[own], (risks[own] > 0.5).astype(int), 2, np.c_[1 - risks[own], risks[own]])
        for own in (patients == name for name in names)
    ]
    folds = np.zeros(len(true), int) if folds is None else folds
    counts = {name: np.stack([one[name] for one in each]) for name in each[0]}
    return Tallies(names.astype(str), folds[first].astype(str), counts)
