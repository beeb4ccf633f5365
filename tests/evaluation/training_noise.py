"""Simulated cross-validated runs in which patients, seeds, and how each recipe suits each patient all vary."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr

from lobule.evaluation import Scorer, Tallies
from lobule.evaluation.metrics import auc

EDGES = np.r_[-np.inf, np.linspace(-4, 6, 23), np.inf]
FOLDS = 3


def _dice(counts):
    found, false, missed = counts["pixels"].T
    return {"dice": 2 * found / (2 * found + false + missed)}


SCORER = Scorer(_dice, lambda counts: {"auc": auc(counts["scores"])})


class Noise(NamedTuple):
    """Standard deviations of skill, in log-odds. Near a Dice of 0.8, 0.1 of skill is about 0.015 of Dice."""

    seed: float = 0.1
    """Between the models that one recipe trains, one for each fold."""
    suits: float = 0.1
    """Between recipes, on one patient."""
    chance: float = 0.1
    """Between one recipe's models, on one patient."""


def two_recipes(random, patients, seeds, noise, gain=0.0):
    """For each recipe, a `Tallies` per seed. With no `gain`, neither recipe is the better."""
    names = np.arange(patients)
    folds, difficulty = names % FOLDS, random.normal(0, 0.5, patients)
    area = 1e5 * np.exp(random.normal(0, 0.5, patients))
    positive = area * expit(random.normal(-1.5, 0.4, patients))
    negative = area - positive

    def run(skill):
        skill = skill + random.normal(0, noise.seed, FOLDS)[folds] + random.normal(0, noise.chance, patients)
        found = positive * expit(1.5 + skill)
        pixels = np.stack([found, negative * expit(-3 - skill), positive - found], 1)
        calibration = random.normal(0, 0.5, FOLDS)[folds]
        scores = [
            np.diff(ndtr(EDGES - (centre + calibration)[:, None])) * size[:, None]
            for centre, size in ((0, negative), (2 + skill, positive))
        ]
        return Tallies(
            names.astype(str), folds.astype(str), {"pixels": pixels, "scores": np.stack(scores, 1)}
        )

    skills = [each - difficulty + random.normal(0, noise.suits, patients) for each in (0, gain)]
    return [[run(skill) for _ in range(seeds)] for skill in skills]
