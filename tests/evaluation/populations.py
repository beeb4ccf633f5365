"""Large synthetic populations for each task, from which small cohorts are drawn to measure intervals' coverage.

A cohort is drawn with replacement, so the true value of a metric is exactly its value in the population.
Patients differ in how many cases they have and in how hard those are. `skill` lowers the log-odds of each error.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from lobule.annotations import ClassMap
from lobule.cohort.manifest import Entry
from lobule.evaluation import Scorer, Tallies, estimate, values_by
from lobule.tasks import load_task
from lobule.tasks.boxes.scoring import SCORE_BINS
from lobule.tasks.classification.scoring import class_counts
from lobule.tasks.grading.scoring import grade_counts
from lobule.tasks.outcome.targets import ClassTarget
from tests.evaluation.simulation import simulated

SIZE = 1200


class Population(NamedTuple):
    """`classes` is each patient's own class, or 0 for all if every patient can have every class."""

    tallies: Tallies
    classes: np.ndarray
    scorer: Scorer
    headline: tuple[str, ...]

    def truth(self):
        one_fold = np.zeros(len(self.classes))
        values = values_by(replace(self.tallies, folds=one_fold), self.scorer, one_fold)
        return {name: value[0] for name, value in values.items()}

    def cohort(self, random, per_class, folds):
        rows = np.concatenate(
            [random.choice(np.flatnonzero(self.classes == n), per_class) for n in np.unique(self.classes)]
        )
        names = np.arange(len(rows))
        return Tallies(
            names, names % folds, {name: count[rows] for name, count in self.tallies.counts.items()}
        )

    def coverage(self, random, per_class, trials, folds=3):
        """Each headline metric's true value, the share of intervals that hold it, and their mean width."""
        scorer, truth = replace(self.scorer, patient_means=(), measures=lambda _: {}), self.truth()
        each = [estimate(self.cohort(random, per_class, folds), scorer) for _ in range(trials)]
        _, low, high = np.array([[trial[name] for name in self.headline] for trial in each], float).T
        true = np.array([[truth[name]] for name in self.headline])
        # A missing interval covers nothing.
        covered = (low <= true) & (true <= high)
        columns = {
            "true": true[:, 0],
            "coverage": covered.mean(axis=1),
            "width": np.nanmean(high - low, axis=1),
        }
        return pd.DataFrame(columns, self.headline)


def _population(task, classes, slides, strata=None):
    """`slides` are pairs of a patient's number and one slide's counts."""
    task = load_task(task)
    scorer = task.scorer(ClassMap.build(list("123"[:classes])))
    strata = np.zeros(SIZE) if strata is None else strata
    return Population(Tallies.of_fold("0", slides, scorer), strata, scorer, task.headline)


def _slides(random, skill, spread):
    """Each slide's patient, relative size, and log-odds of a miss and of a false detection, about `-skill`."""
    for patient in range(SIZE):
        size, hard, noisy = random.normal(0, [0.4, spread, 0.3])
        for own in random.normal(0, 0.25, (random.integers(1, 4), 3)):
            yield patient, np.exp(size + own[0]), hard + own[1] - skill, hard / 2 + noisy + own[2] - skill


def outlines(random, skill, spread=0.5):
    task = load_task("segmentation")
    tallies = simulated(random, 10 * SIZE, skill=skill - 1.5, spread=spread)
    return Population(tallies, np.zeros(10 * SIZE), task.scorer(ClassMap.build(["1"])), task.headline)


def cells(random, skill, spread=0.5):
    """About 250 cells a slide, of three classes whose shares vary widely."""

    def slide(size, miss, false):
        true = random.poisson(250 * size * random.dirichlet([2, 4, 3]))
        found, extra = random.binomial(true, expit(-miss)), random.poisson(true * expit(false))
        wrong = random.binomial(found, expit(miss - 0.5))
        rows = np.column_stack([found - wrong, extra + np.roll(wrong, 1), true - found + wrong])
        matches, false, misses = np.vstack([[found.sum(), extra.sum(), (true - found).sum()], rows]).T
        return {
            "points": np.column_stack(
                [matches, false, misses, abs(false - misses), matches, matches + misses]
            )
        }

    return _population("points", 3, ((n, slide(*rest)) for n, *rest in _slides(random, skill, spread)))


def lesions(random, skill, spread=0.5):
    """About two boxes a slide of each of two classes. Each true box is found at some score, as is one decoy."""

    def slide(size, miss, false):
        boxes, ranked = np.zeros((3, 6)), np.zeros((3, 2, SCORE_BINS), np.float32)
        for index, true in enumerate(random.poisson(2 * size, 2), 1):
            scores = expit(random.logistic([[false], [-miss]], 1, (2, true)))
            np.add.at(ranked[index], ([[0], [1]], np.rint((1 - scores) * (SCORE_BINS - 1)).astype(int)), 1)
            wrong, right = (scores >= 0.5).sum(axis=1)
            boxes[index] = right, wrong, true, right, true, 0
        boxes[0], ranked[0] = boxes.sum(axis=0), ranked.sum(axis=0)
        return {"boxes": boxes, "ranked": ranked}

    return _population("boxes", 2, ((n, slide(*rest)) for n, *rest in _slides(random, skill, spread)))


def _classified(random, true, shift, classes, confidence, offset=0.0):
    """Cases whose one measurement is normal about `shift` times their class. At `confidence` 1 it is calibrated."""
    measured = random.normal(shift * true + offset)[:, None]
    scores = softmax(-confidence * (measured - shift * np.arange(classes)) ** 2 / 2, axis=1)
    return class_counts(true, scores.argmax(axis=1), classes, scores)


def diagnoses(random, skill, classes=2, confidence=1.0):
    """One case for each patient."""
    true = np.arange(SIZE) % classes
    cases = ((n, _classified(random, true[[n]], skill, classes, confidence)) for n in range(SIZE))
    return _population("classification", classes, cases, true)


def tiles(random, skill, spread=0.5):
    """About 50 tiles for each patient, of both classes, whose scores share an offset."""

    def patient():
        true = random.random(1 + random.poisson(random.lognormal(3.8, 0.6))) < random.beta(2, 4)
        return _classified(random, true.astype(int), skill, 2, 1, random.normal(0, spread))

    return _population("classification", 2, ((n, patient()) for n in range(SIZE)))


def rows(random, skill):
    """A table with three ordered classes, and a model that is too sure of itself."""
    scoring = ClassTarget("grade", list("123"))
    return diagnoses(random, skill, 3, 2)._replace(scorer=scoring.scorer, headline=scoring.headline)


def grades(random, skill, spread=0.5):
    """One to eight lesions for each patient, most of them of the patient's highest grade."""
    highest, row = np.arange(SIZE) % 3, Entry("", "", None)

    def patient(grade):
        true = np.append(grade, grade - (random.random(random.integers(8)) < 0.25)).clip(0)
        error = random.logistic(random.normal(0, spread), 1, len(true)) / (2 * skill)
        called = np.rint(true + error).clip(0, 2).astype(int)
        return grade_counts(true, called, called, row, 3)

    return _population("grading", 3, enumerate(map(patient, highest)), highest)
