"""The coverage of every task's headline intervals on synthetic cohorts, and their time beside SciPy's bootstrap.

python -m benchmarks.intervals [--patients 12] [--folds 3] [--trials 1000] [--only outlines cells ...]
"""

import argparse
import time
import timeit
from functools import partial

import numpy as np
from scipy import stats

from lobule.evaluation import Tallies, estimate
from lobule.tasks.segmentation.scoring import segmentation_scorer
from tests.evaluation import populations

# Each population, with skills that take its headline metrics from about 0.75 to 0.97.
GRID = {
    "outlines": (populations.outlines, (1.5, 2.3, 3.5, 4.2)),
    "uneven_outlines": (partial(populations.outlines, spread=1), (1.5, 3.8)),
    "cells": (populations.cells, (1.5, 2.5, 3.8)),
    "lesions": (populations.lesions, (1.2, 2.3, 3.6)),
    "diagnoses": (populations.diagnoses, (1, 1.8, 2.66, 3.8)),
    "tiles": (populations.tiles, (1.3, 2.9, 4.2)),
    "grades": (populations.grades, (1, 2, 3.5)),
    "rows": (populations.rows, (1, 2.3, 4)),
}


def random_tallies(patients: int, classes: int) -> Tallies:
    random, size = np.random.default_rng(0), classes + 1
    shapes = {
        "pixels": (size, size),
        "one_sided_pixels": (size, size),
        "objects": (size, 6),
        "scores": (classes, 2, 256),
    }
    counts = {name: random.random((patients, *shape)) for name, shape in shapes.items()}
    return Tallies(np.arange(patients).astype(str), (np.arange(patients) % 5).astype(str), counts)


def dice(tp: np.ndarray, wrong: np.ndarray, axis: int) -> np.ndarray:
    return 2 * tp.sum(axis) / (2 * tp.sum(axis) + wrong.sum(axis))


def speed() -> None:
    for patients, classes in ((1000, 1), (1000, 7), (10_000, 7)):
        tallies, scorer = random_tallies(patients, classes), segmentation_scorer(list("abcdefg"[:classes]))
        pixels = tallies.counts["pixels"]
        sample = pixels[:, 1, 1], pixels[:, 0, 1] + pixels[:, 1, 0]
        bootstrap = partial(stats.bootstrap, sample, dice, paired=True, n_resamples=2000, method="percentile")
        ours, theirs = (
            min(timeit.repeat(job, timer=time.process_time, number=1, repeat=3))
            for job in (partial(estimate, tallies, scorer), bootstrap)
        )
        print(
            f"{patients} patients, {classes} classes: {len(estimate(tallies, scorer))} intervals in {ours:.3f} s; "
            f"SciPy's 2,000 bootstrap draws of one in {theirs:.3f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patients", type=int, default=12, help="for each class")
    parser.add_argument("--folds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--only", nargs="+", choices=["speed", *GRID], default=["speed", *GRID])
    options = parser.parse_args()
    if "speed" in options.only:
        speed()
    print("Each metric has its true value, its coverage, and its intervals' mean width.")
    for kind in (kind for kind in GRID if kind in options.only):
        population, skills = GRID[kind]
        random = np.random.default_rng(2027)
        for skill in skills:
            found = population(random, skill).coverage(
                random, options.patients, options.trials, options.folds
            )
            cells = (
                f"{name} {true:.2f} {share:.1%} {width:.2f}"
                for name, true, share, width in found.itertuples()
            )
            print(f"{kind}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
