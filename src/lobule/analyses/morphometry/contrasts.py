"""Li's protocol for one contrast: twelve rankers and classifiers over repeated balanced splits."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd

from lobule.evaluation import Estimate
from lobule.evaluation.estimates import interval
from lobule.evaluation.ratios import mean_of_defined, ratio
from lobule.tabular.ranked import CLASSIFIERS, best_pair, mean_auc, trials
from lobule.tabular.ranking import RANKERS

PAIRS = list(product(RANKERS, CLASSIFIERS))
# Three to train on, and two to give a variance when testing.
FEWEST_IN_CLASS = 5
TRAINING_SHARE = 2 / 3


@dataclass(frozen=True)
class Contrast:
    sizes: tuple[int, int]
    """Patients of lower and of higher risk."""
    splits: pd.DataFrame
    """A row per split, ranker and classifier: `auc`, `bhattacharyya`, and whether inner folds `picked` it."""
    chosen: pd.DataFrame
    """The share of splits in which each ranker (columns) kept each feature (rows)."""

    @property
    def pairs(self) -> pd.DataFrame:
        return self.splits.groupby(["ranker", "classifier"], sort=False).agg(
            auc=("auc", "mean"), auc_sd=("auc", "std"), picked=("picked", "mean")
        )

    @property
    def nested(self) -> Estimate:
        """With Nadeau and Bengio's interval: splits share patients, so more of them hardly narrows it."""
        aucs, smaller = self.splits.loc[self.splits["picked"], "auc"], min(self.sizes)
        trained = training_size(smaller)
        variance = aucs.var() * (1 / len(aucs) + (smaller - trained) / trained)
        if not variance > 0:
            return Estimate(float(aucs.mean()), None, None)
        return interval(float(aucs.mean()), variance, min(len(aucs), smaller) - 1, (0.0, 1.0))

    @property
    def favourites(self) -> pd.Series:
        """The share of all rankings that kept each feature, the most often kept first."""
        return self.chosen.mean(axis="columns").sort_values(ascending=False, kind="stable")


def training_size(smaller: int) -> int:
    """Of each class."""
    return round(TRAINING_SHARE * smaller)


def run_contrast(
    table: pd.DataFrame, labels: np.ndarray, rounds: int, top: int, seed: int, nested: bool = True
) -> Contrast:
    features, random = table.to_numpy(float), np.random.default_rng(seed)
    classes = [np.flatnonzero(labels == label) for label in (0, 1)]
    size = training_size(min(map(len, classes)))
    rows, chosen = [], {ranker: np.zeros(features.shape[1]) for ranker in RANKERS}
    for split in range(rounds):
        train = np.concatenate([random.choice(members, size, replace=False) for members in classes])
        test = np.setdiff1d(np.arange(len(labels)), train)
        tried = trials(features[train], labels[train], features[test], PAIRS, top)
        picked = best_pair(features[train], labels[train], PAIRS, top, seed) if nested else None
        for ranker in RANKERS:
            columns = tried[ranker, CLASSIFIERS[0]].columns
            chosen[ranker][columns] += 1
            distance = float(mean_of_defined(bhattacharyya(features[np.ix_(test, columns)], labels[test])))
            for pair in product([ranker], CLASSIFIERS):
                rows.append(
                    (split + 1, *pair, mean_auc(tried[pair].logits, labels[test]), distance, pair == picked)
                )
    splits = pd.DataFrame(rows, columns=["split", "ranker", "classifier", "auc", "bhattacharyya", "picked"])
    return Contrast((len(classes[0]), len(classes[1])), splits, pd.DataFrame(chosen, table.columns) / rounds)


def bhattacharyya(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each feature, between normal curves fitted to the two classes. NaN if a class has no spread."""
    (mean, variance), (other_mean, other_variance) = (
        _normal(features[labels == label].T) for label in (0, 1)
    )
    total = variance + other_variance
    unequal = ratio(total, 2 * np.sqrt(variance * other_variance))
    return ratio((mean - other_mean) ** 2, 4 * total) + np.log(unequal) / 2


def _normal(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = mean_of_defined(values)
    variance = ratio(np.nansum((values - mean[:, None]) ** 2, axis=1), np.isfinite(values).sum(axis=1) - 1)
    return mean, np.where(np.sqrt(variance) > 1e-12 * np.abs(mean), variance, np.nan)
