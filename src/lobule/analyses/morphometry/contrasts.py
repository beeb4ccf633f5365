"""Oncotype DX risk groups, and Li's protocol for telling two of them apart.

A contrast, such as high against low risk, is scored with twelve pairs of a feature ranker and a classifier, over
repeated balanced splits of its patients.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd

from lobule.cohort.identifiers import match_key
from lobule.errors import UserError, listed
from lobule.evaluation import Estimate
from lobule.evaluation.chance import permutation_p
from lobule.evaluation.estimates import bounded_interval
from lobule.evaluation.metrics import mean_of_defined, ratio
from lobule.tables import column_name, read_table
from lobule.tabular.ranked import CLASSIFIERS, RANKERS, best_pair, mean_auc, trials

LOW, INTERMEDIATE, HIGH = RISKS = ("low", "intermediate", "high")
RISK_CUTOFFS = (39, 55)
# For each contrast, the risk groups on its higher side and those on its lower side.
CONTRASTS = {
    "high_vs_low": ([HIGH], [LOW]),
    "high_vs_intermediate": ([HIGH], [INTERMEDIATE]),
    "intermediate_vs_low": ([INTERMEDIATE], [LOW]),
    "rest_vs_low": ([HIGH, INTERMEDIATE], [LOW]),
    "high_vs_rest": ([HIGH], [INTERMEDIATE, LOW]),
}
PAIRS = list(product(RANKERS, CLASSIFIERS))
# Three to train on, and two to give a variance when testing.
FEWEST_IN_CLASS = 5
TRAINING_SHARE = 2 / 3
# Repeating the nested choice for each permutation would take an hour, so the test of chance fixes the quickest pair.
CHANCE_PAIR, CHANCE_ROUNDS = ("correlation", "lda"), 20


def read_risks(clinical: pd.DataFrame | None, score: str | None, path: str | None) -> pd.DataFrame:
    """The `score` and `risk` group of each patient who has one.

    If the table has risk groups but no scores, the score is the group's rank.

    Args:
        clinical: The patients' table.
        score: Its column of scores, if the user named one.
        path: Its file, for error messages.
    """
    clinical = pd.DataFrame() if clinical is None else clinical
    if score or "score" in clinical:
        scores = _scores(clinical, score or "score", path)
        codes = np.searchsorted(RISK_CUTOFFS, scores, side="right")
    else:
        named = clinical["risk"].dropna().astype(str).map(match_key) if "risk" in clinical else pd.Series()
        if unknown := sorted(set(named) - set(RISKS)):
            raise UserError(
                f"{path}: risk is {listed(unknown)}. Use {listed(RISKS)}, or give a score column."
            )
        codes = pd.Index(RISKS).get_indexer(named)
        scores = pd.Series(codes, named.index, float)
    return pd.DataFrame({"score": scores, "risk": pd.Categorical.from_codes(codes, RISKS)}, scores.index)


def higher_risk(risks: pd.Series, contrast: str) -> pd.Series:
    """The label of each patient in a contrast: 1 on its side of higher risk, and 0 on the other."""
    higher, lower = CONTRASTS[contrast]
    return risks[risks.isin(higher + lower)].isin(higher).astype(int)


def clinical_column(clinical: pd.DataFrame, name: str, path: str | None) -> pd.Series:
    """A column of the patients' table, without its missing cells."""
    if column_name(name) not in clinical:
        raise UserError(f"{path} has no column '{name}'. Choose from: {listed(clinical.columns, 30)}.")
    return clinical[column_name(name)].dropna()


def _scores(clinical: pd.DataFrame, column: str, path: str | None) -> pd.Series:
    if clinical.columns.empty and not path:
        raise UserError(f"score={column} names a column of the patients' table. Give that as patients=FILE.")
    scores = clinical_column(clinical, column, path)
    if len(scores) and not pd.api.types.is_numeric_dtype(scores):
        read_table(str(path), (column_name(column),)).numbers(column)  # names the row that is not a number
    scores = scores.astype(float)
    if wrong := list(scores.index[~scores.between(0, 100)]):
        raise UserError(
            f"{path}: {column} of patient {listed(wrong)} is outside 0 to 100. Leave an unknown score blank."
        )
    return scores


@dataclass(frozen=True)
class ContrastResult:
    """The results of one contrast, over all its splits."""

    sizes: tuple[int, int]
    """The numbers of patients of lower and of higher risk."""
    splits: pd.DataFrame
    """A row per split, ranker and classifier: `auc`, `bhattacharyya`, and whether inner folds `picked` it."""
    chosen: pd.DataFrame
    """The share of splits in which each ranker (columns) kept each feature (rows)."""

    @property
    def pairs(self) -> pd.DataFrame:
        """The mean AUC of each ranker and classifier, and how often the inner folds picked that pair."""
        return self.splits.groupby(["ranker", "classifier"], sort=False).agg(
            auc=("auc", "mean"), auc_sd=("auc", "std"), picked=("picked", "mean")
        )

    @property
    def nested(self) -> Estimate:
        """The mean AUC of the pairs that the inner folds picked.

        The variance is Nadeau and Bengio's. Splits share patients, so more splits hardly narrow it.
        """
        aucs, smaller = self.splits.loc[self.splits["picked"], "auc"], min(self.sizes)
        trained = training_size(smaller)
        variance = aucs.var() * (1 / len(aucs) + (smaller - trained) / trained)
        mean = float(aucs.mean())
        # With few test patients that can exceed the most that any AUC varies (van Dantzig 1951).
        variance = min(variance, mean * (1 - mean) / smaller)
        if not variance > 0 and 0 < mean < 1:
            return Estimate(mean, None, None)
        return bounded_interval(mean, variance, min(len(aucs), smaller) - 1, (0.0, 1.0), lambda: smaller)

    @property
    def favourites(self) -> pd.Series:
        """The share of all rankings that kept each feature, the most often kept first."""
        return self.chosen.mean(axis="columns").sort_values(ascending=False, kind="stable")


def training_size(smaller: int) -> int:
    """How many patients of each class a split trains on, given the size of the smaller class."""
    return round(TRAINING_SHARE * smaller)


def run_contrast(
    table: pd.DataFrame, labels: np.ndarray, rounds: int, top: int, seed: int, nested: bool = True
) -> ContrastResult:
    """Run Li's protocol on one contrast.

    Args:
        table: A row per patient and a column per feature.
        labels: 0 or 1 for each patient.
        rounds: The number of random splits.
        top: How many features each ranker keeps.
        seed: The random seed of the splits.
        nested: Whether each split also picks its best pair within its training patients.
    """
    features = table.to_numpy(float)
    rows, chosen = [], {ranker: np.zeros(features.shape[1]) for ranker in RANKERS}
    for split, (train, test) in enumerate(_balanced_splits(labels, rounds, seed)):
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
    lower, higher = np.bincount(labels).tolist()
    return ContrastResult((lower, higher), splits, pd.DataFrame(chosen, table.columns) / rounds)


def chance_p(
    table: pd.DataFrame, labels: np.ndarray, strata: np.ndarray, rounds: int, top: int, seed: int
) -> float:
    """Whether the features tell the sides apart better than chance, by permuting the labels within strata."""
    features = table.to_numpy(float)

    def held_out_auc(labels: np.ndarray) -> float:
        aucs = []
        for train, test in _balanced_splits(labels, min(rounds, CHANCE_ROUNDS), seed):
            tried = trials(features[train], labels[train], features[test], [CHANCE_PAIR], top)
            aucs.append(mean_auc(tried[CHANCE_PAIR].logits, labels[test]))
        return float(np.mean(aucs))

    return permutation_p(held_out_auc, labels, strata, seed)


def _balanced_splits(labels: np.ndarray, rounds: int, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The training and the test patients of each split."""
    random, classes = np.random.default_rng(seed), [np.flatnonzero(labels == label) for label in (0, 1)]
    size = training_size(min(map(len, classes)))
    for _ in range(rounds):
        train = np.concatenate([random.choice(members, size, replace=False) for members in classes])
        yield train, np.setdiff1d(np.arange(len(labels)), train)


def bhattacharyya(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each feature's Bhattacharyya distance between the two classes as normal curves. NaN if one has no spread."""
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
