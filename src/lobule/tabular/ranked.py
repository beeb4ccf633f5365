"""A classifier on the few best of many features, and four ways to rank them.

A row is a patient, and all choices are made on the training rows.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from scipy.optimize import minimize
from scipy.special import entr, log_softmax, softmax
from scipy.stats import rankdata
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import SVC
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from lobule.errors import UserError, listed
from lobule.evaluation.metrics import auc

# Four ways to pick the features that tell classes apart.
#
# Features are (patients, features) without missing values; labels are class indices 0, 1, ...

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


# A classifier on the few best of many features. A row is a patient, and all is learnt from the rows fitted.

CLASSIFIERS = ("lda", "qda", "svm")
INNER_FOLDS = 5
# Added to the variances of scaled features: a class of three patients has a singular covariance.
RIDGE = 0.01
# Above 0, so that calibration keeps the patients' order, which it could reverse in a small cohort.
LEAST_SLOPE = 0.05

Pair = tuple[str, str]
# An SVC, or the classes' means and covariances: nothing that skops would need to be told to trust.
Fitted: TypeAlias = SVC | tuple[np.ndarray, np.ndarray]


class Trial(NamedTuple):
    """The features that one ranker chose, and a classifier's logits from them."""

    columns: np.ndarray
    logits: np.ndarray


class RankedClassifier(ClassifierMixin, BaseEstimator):
    """Scales, fills gaps with the mean, keeps the `top` features by `ranker`, and fits `classifier`.

    "auto" chooses the ranker or the classifier by cross-validation within the rows given to `fit`.
    The same folds calibrate the probabilities, since features that were picked from many look better than they are.
    """

    def __init__(
        self, ranker: str = "wilcoxon", classifier: str = "lda", top: int = 3, random_state: int = 0
    ) -> None:
        self.ranker = ranker
        self.classifier = classifier
        self.top = top
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        pairs = list(product(_options("ranker", self.ranker), _options("classifier", self.classifier)))
        if self.top < 1:
            raise UserError(f"top={self.top} keeps no feature. Use 1 or more.")
        features, y = validate_data(self, X, y, dtype=float, ensure_all_finite="allow-nan")
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("The patients are all of one class; at least two are needed.")
        held_out = held_out_logits(features, labels, pairs, self.top, self.random_state)
        self.ranker_, self.classifier_ = best = _highest_auc(held_out, pairs)
        self.calibration_ = calibration([(logits[best], truth) for logits, truth in held_out], labels)
        self.centre_, self.spread_ = scaling(features)
        features = scaled(features, self.centre_, self.spread_)
        self.chosen_ = top_features(features, labels, self.ranker_, self.top)
        self.model_ = _fit(self.classifier_, features[:, self.chosen_], labels)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        features = validate_data(self, X, dtype=float, ensure_all_finite="allow-nan", reset=False)
        features = scaled(features, self.centre_, self.spread_)
        # Models of format 2 were saved without a calibration.
        slope, intercepts = getattr(self, "calibration_", (1, 0))
        return softmax(slope * _logits(self.model_, features[:, self.chosen_]) + intercepts, axis=1)

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def trials(
    train: np.ndarray, labels: np.ndarray, test: np.ndarray, pairs: Sequence[Pair], top: int
) -> dict[Pair, Trial]:
    """What a RankedClassifier of each pair says of `test`. Pairs share their scaling, rankings and equal fits."""
    centre, spread = scaling(train)
    train, test = scaled(train, centre, spread), scaled(test, centre, spread)
    chosen = {ranker: top_features(train, labels, ranker, top) for ranker in {pair[0] for pair in pairs}}
    keys = {(ranker, classifier): (classifier, tuple(sorted(chosen[ranker]))) for ranker, classifier in pairs}
    with config_context(assume_finite=True, skip_parameter_validation=True):
        logits = {
            (classifier, columns): _logits(_fit(classifier, train[:, columns], labels), test[:, columns])
            for classifier, columns in set(keys.values())
        }
    return {pair: Trial(chosen[pair[0]], logits[keys[pair]]) for pair in pairs}


def best_pair(features: np.ndarray, labels: np.ndarray, pairs: Sequence[Pair], top: int, seed: int) -> Pair:
    """The pair of highest cross-validated AUC; the first, if a class has too few patients to hold one out."""
    return _highest_auc(held_out_logits(features, labels, pairs, top, seed) if len(pairs) > 1 else [], pairs)


def held_out_logits(
    features: np.ndarray, labels: np.ndarray, pairs: Sequence[Pair], top: int, seed: int
) -> list[tuple[dict[Pair, np.ndarray], np.ndarray]]:
    """For each inner fold, every pair's logits and the labels. There is no fold if a class has one patient."""
    if (folds := min(INNER_FOLDS, np.bincount(labels).min())) < 2:
        return []
    held_out = []
    for train, test in StratifiedKFold(folds, shuffle=True, random_state=seed).split(features, labels):
        tried = trials(features[train], labels[train], features[test], pairs, top)
        held_out.append(({pair: trial.logits for pair, trial in tried.items()}, labels[test]))
    return held_out


def _highest_auc(held_out: list[tuple[dict[Pair, np.ndarray], np.ndarray]], pairs: Sequence[Pair]) -> Pair:
    return max(pairs, key=lambda pair: sum(mean_auc(logits[pair], truth) for logits, truth in held_out))


def calibration(
    held_out: list[tuple[np.ndarray, np.ndarray]], labels: np.ndarray
) -> tuple[float, np.ndarray]:
    """A slope, and an intercept for each class, that turn logits into probabilities. `held_out` is by inner fold."""
    counts = np.bincount(labels)
    if not held_out:
        return LEAST_SLOPE, np.log(counts)
    logits, truth = map(np.concatenate, zip(*held_out, strict=True))
    # Platt's soft targets: classes that happen to be separated still get no probability of 0 or 1.
    targets = (np.eye(len(counts))[truth] * counts + 1) / (counts[truth, None] + len(counts))

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax(weights[0] * logits + weights[1:], axis=1)
        errors = np.exp(logs) - targets
        return -(targets * logs).sum(), np.r_[(errors * logits).sum(), errors.sum(axis=0)]

    bounds = [(LEAST_SLOPE, None), *[(None, None)] * len(counts)]
    best = minimize(loss, np.r_[LEAST_SLOPE, np.log(counts)], jac=True, bounds=bounds).x
    return float(best[0]), best[1:]


def mean_auc(logits: np.ndarray, labels: np.ndarray) -> float:
    """Each class against the rest, from log odds, which do not round to ties as probabilities do."""
    classes = logits.shape[1]
    values = []
    for label in range(1 if classes == 2 else 0, classes):
        odds = logits[:, label] - np.logaddexp.reduce(np.delete(logits, label, axis=1), axis=1)
        place = np.searchsorted(np.sort(odds), odds) + len(odds) * (labels == label)
        values.append(auc(np.bincount(place, minlength=2 * len(odds)).reshape(2, -1)))
    return float(sum(values) / len(values))


def scaling(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean and spread. The spread of one that varies only by rounding is infinite, which mutes it."""
    known = np.isfinite(features)
    count = np.maximum(known.sum(axis=0), 1)
    centre = np.where(known, features, 0).sum(axis=0) / count
    spread = np.sqrt((np.where(known, features - centre, 0) ** 2).sum(axis=0) / count)
    return centre, np.where(spread > 1e-12 * np.abs(centre), spread, np.inf)


def scaled(features: np.ndarray, centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Standardised features, with gaps filled by the mean."""
    return np.where(np.isfinite(features), features - centre, 0) / spread


def _options(setting: str, choice: str) -> tuple[str, ...]:
    known = RANKERS if setting == "ranker" else CLASSIFIERS
    if choice not in (*known, "auto"):
        raise UserError(f"There is no {setting} '{choice}'. Choose one of {listed(known)} or auto.")
    return known if choice == "auto" else (choice,)


def _fit(classifier: str, features: np.ndarray, labels: np.ndarray) -> Fitted:
    if classifier == "svm":
        return SVC(kernel="linear", class_weight="balanced").fit(features, labels)
    groups = [features[labels == label] for label in range(labels.max() + 1)]
    means = np.array([group.mean(axis=0) for group in groups])
    deviations = [group - mean for group, mean in zip(groups, means, strict=True)]
    covariances = np.array([each.T @ each / max(len(each) - 1, 1) for each in deviations])
    if classifier == "lda":
        covariances[:] = covariances.mean(axis=0)
    return means, covariances + RIDGE * np.eye(features.shape[1])


def _logits(model: Fitted, features: np.ndarray) -> np.ndarray:
    if isinstance(model, SVC):
        margins = model.decision_function(features)
        return np.column_stack([-margins, margins]) if margins.ndim == 1 else margins
    means, covariances = model
    deviations = features - means[:, None]
    distances = (deviations @ np.linalg.inv(covariances) * deviations).sum(axis=2)
    return -(distances.T + np.linalg.slogdet(covariances).logabsdet) / 2
