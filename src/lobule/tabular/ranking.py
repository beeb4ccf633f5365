"""Four ways to pick the features that tell classes apart.

Features are (patients, features) without missing values; labels are class indices 0, 1, ...
"""

import numpy as np
from scipy.special import entr
from scipy.stats import rankdata

from lobule.errors import UserError, listed

RANKERS = ("correlation", "wilcoxon", "mrmr_mid", "mrmr_miq")
# Keeps the quotient finite for a feature that shares nothing with those chosen.
REDUNDANCY_FLOOR = 0.01
# Scores that agree to this many decimals are tied, so rounding never decides.
DECIMALS = 12


def top_features(features: np.ndarray, labels: np.ndarray, ranker: str, top: int) -> np.ndarray:
    """The columns of the `top` best features, best first. Constant features come last."""
    if ranker not in RANKERS:
        raise UserError(f"There is no ranker '{ranker}'. Choose one of {listed(RANKERS)}.")
    # Ranks and two-valued features tie often in a small cohort. Correlation decides, not the order of columns.
    by_correlation = _best_first(explained_share(features, labels))
    if ranker == "correlation":
        return by_correlation[:top]
    features = features[:, by_correlation]
    if ranker == "wilcoxon":
        return by_correlation[_best_first(explained_share(rankdata(features, axis=0), labels))[:top]]
    return by_correlation[_least_redundant(features, labels, top, quotient=ranker == "mrmr_miq")]


def explained_share(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The share of each feature's variance that lies between classes; -1 for a constant feature.

    With two classes this is Pearson's r squared. Of ranks, it is the tie-corrected rank-sum
    (Kruskal-Wallis) statistic over n - 1, so it orders features as their p-values do.
    """
    members = _members(labels)
    centred = features - features.mean(axis=0)
    between = ((members.T @ centred) ** 2 / members.sum(axis=0)[:, None]).sum(axis=0)
    varies = np.ptp(features, axis=0) > 0
    return np.divide(between, (centred**2).sum(axis=0), out=np.full(len(between), -1.0), where=varies)


def mutual_information(above: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """In bits, between each two-valued column of `above` and the labels."""
    members = _members(labels) / len(labels)
    shares = members.sum(axis=0)[:, None]
    ones = members.T @ above
    joint = np.stack([ones, np.maximum(shares - ones, 0)])
    nats = entr(shares).sum() + entr(joint.sum(axis=1)).sum(axis=0) - entr(joint).sum(axis=(0, 1))
    return nats / np.log(2)


def _least_redundant(features: np.ndarray, labels: np.ndarray, top: int, quotient: bool) -> np.ndarray:
    """Minimum redundancy, maximum relevance, on features cut in two at their mean."""
    above = features > features.mean(axis=0)
    relevance = mutual_information(above, labels)
    constant = np.ptp(features, axis=0) == 0
    merit, shared = relevance, np.zeros(len(relevance))
    chosen: list[int] = []
    for _ in range(min(top, len(relevance))):
        merit = np.where(constant, np.finfo(float).min, merit.round(DECIMALS))
        merit[chosen] = -np.inf
        chosen.append(int(merit.argmax()))
        shared += mutual_information(above, above[:, chosen[-1]].astype(int))
        redundancy = shared / len(chosen)
        merit = relevance / (redundancy + REDUNDANCY_FLOOR) if quotient else relevance - redundancy
    return np.array(chosen)


def _members(labels: np.ndarray) -> np.ndarray:
    return (labels[:, None] == np.unique(labels)).astype(float)


def _best_first(scores: np.ndarray) -> np.ndarray:
    return np.argsort(-scores.round(DECIMALS), kind="stable")
