"""Time for every metric's interval, beside SciPy's bootstrap of Dice alone, and the intervals' coverage.

python -m benchmarks.intervals
"""

import timeit
from functools import partial
from itertools import product

import numpy as np
from scipy import stats

from lobule.evaluation import Tallies, estimate, values_by
from lobule.tasks.classification.scoring import classification_scorer
from lobule.tasks.segmentation.scoring import segmentation_scorer
from tests.evaluation.simulation import binormal, simulated

TRIALS = 1000
NAMES = ("dice", "iou", "ppv", "npv", "tpr", "tnr", "kappa", "auc", "f1", "aji", "pq")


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


def main() -> None:
    for patients, classes in ((1000, 1), (1000, 7), (10_000, 7)):
        tallies, scorer = random_tallies(patients, classes), segmentation_scorer(list("abcdefg"[:classes]))
        pixels = tallies.counts["pixels"]
        sample = pixels[:, 1, 1], pixels[:, 0, 1] + pixels[:, 1, 0]
        bootstrap = partial(stats.bootstrap, sample, dice, paired=True, n_resamples=2000, method="percentile")
        ours, theirs = (
            min(timeit.repeat(job, number=1, repeat=3))
            for job in (partial(estimate, tallies, scorer), bootstrap)
        )
        print(
            f"{patients} patients, {classes} classes: {len(estimate(tallies, scorer))} intervals in {ours:.3f} s; "
            f"SciPy's 2,000 bootstrap draws of one in {theirs:.3f} s"
        )

    random, scorer = np.random.default_rng(2027), segmentation_scorer(["duct"])
    truth = values_by(simulated(random, 200_000), scorer, np.zeros(200_000))
    for patients in (11, 30, 80):
        trials = [estimate(simulated(random, patients), scorer) for _ in range(TRIALS)]
        covered = {n: np.mean([t[n].low <= truth[n][0] <= t[n].high for t in trials]) for n in NAMES}
        print(
            f"Coverage, {patients} patients:",
            ", ".join(f"{name} {share:.1%}" for name, share in covered.items()),
        )

    scorer = classification_scorer(["no", "yes"])
    for auc, folds in product((0.75, 0.9, 0.97), (1, 3)):
        shift = 2**0.5 * stats.norm.ppf(auc)
        right = stats.norm.cdf(shift / 2)
        truths = {"auc": auc, "recall/yes": right, "accuracy": right, "f1": right, "kappa": 2 * right - 1}
        trials = [estimate(binormal(random, 12, shift, folds), scorer) for _ in range(TRIALS)]
        covered = {n: np.mean([t[n].low <= true <= t[n].high for t in trials]) for n, true in truths.items()}
        print(
            f"Coverage, 12 patients a class in {folds} folds, AUC {auc}:",
            ", ".join(f"{name} {share:.1%}" for name, share in covered.items()),
        )


if __name__ == "__main__":
    main()
