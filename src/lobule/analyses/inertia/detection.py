"""Detecting cancer from the two inertias, by a rule that is fitted on training patients and scored on the rest.

The rule has a threshold on each inertia. One quadrant of their plane is called normal, and the rest cancer.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd

from lobule.analyses.findings import Excluded
from lobule.analyses.inertia import InertiaSettings
from lobule.analyses.inertia.measuring import COMPARTMENTS
from lobule.analyses.slides import OpenCohort
from lobule.cohort.identifiers import match_key, one_spelling
from lobule.cohort.own_split import TEST, in_order
from lobule.errors import UserError, listed
from lobule.evaluation import Counts, Estimate, Scorer, Tallies, estimate
from lobule.evaluation.chance import permutation_p
from lobule.evaluation.metrics import auc, comparable_pairs, ratio
from lobule.tables import column_name, is_missing

USUAL_POSITIVES, DEMO_POSITIVE = ("cancer", "malignant"), "adjacent"
MOST_THRESHOLDS = 48
# Among equally good ways to widen the quadrant, the one that leans most on a single threshold wins.
TIE_BREAK, ROUNDING = 1e-6, 1e-10


def diagnoses(cohort: OpenCohort, settings: InertiaSettings) -> tuple[pd.Series, pd.Series]:
    """The diagnosis of each slide, indexed by slide id, and of each patient, indexed by patient.

    If any patient has one, those with none or with several are added to `cohort.excluded`.
    """
    given = _column(cohort, settings.group)
    given = one_spelling(given[~is_missing(given)])
    patient_of = {entry.slide_id: entry.patient_id for entry in cohort.entries}
    by_patient = given.groupby(patient_of)
    found = by_patient.unique()
    for patient in dict.fromkeys(patient_of.values()) if len(found) else ():
        if len(names := found.get(patient, ())) != 1:
            problem = (
                f"slides differ in {settings.group} ({listed(names)})"
                if len(names)
                else f"no {settings.group}"
            )
            cohort.excluded.append(Excluded(patient, "", f"measured, but not compared: {problem}"))
    return given, by_patient.first()[by_patient.nunique() == 1].rename(column_name(settings.group))


def cancer_diagnoses(groups: pd.Series, settings: InertiaSettings, synthetic: bool) -> list[str]:
    """The diagnoses that count as cancer, spelt as in the cohort."""
    known = {match_key(name): name for name in sorted(groups.unique())}
    if unknown := [name for name in settings.positive or () if match_key(name) not in known]:
        raise UserError(
            f"positive: no patient's {settings.group} is {listed(unknown)}. "
            f"Choose from: {listed(known.values()) or 'nothing, so set group=COLUMN'}."
        )
    wanted = settings.positive or ([*USUAL_POSITIVES, DEMO_POSITIVE] if synthetic else USUAL_POSITIVES)
    return [name for key, name in known.items() if key in map(match_key, wanted)]


def _column(cohort: OpenCohort, name: str) -> pd.Series:
    patients = [entry.patient_id for entry in cohort.entries]
    rows = [{"label": entry.label, "site": entry.site, **entry.extra} for entry in cohort.entries]
    manifest = pd.DataFrame(rows, patients, columns=None if rows else ["label"])
    tables = [manifest] if cohort.clinical is None else [cohort.clinical.reindex(patients), manifest]
    columns = {column: table[column] for table in reversed(tables) for column in table}
    key = "_".join(match_key(name).split())
    if key not in columns:
        raise UserError(
            f"group: neither the manifest nor the patients' table has a column '{name}'. "
            f"Choose from: {listed(columns)}."
        )
    cells = columns[key].set_axis([entry.slide_id for entry in cohort.entries]).dropna()
    return cells.map(lambda cell: f"{cell:g}" if isinstance(cell, float) else cell).astype("str")


@dataclass(frozen=True)
class Quadrants:
    """A series of growing quadrants, each of which is a point of the ROC curve.

    Quadrant s holds the patients for whom `signs * values <= limits[s]`.
    """

    signs: np.ndarray
    limits: np.ndarray

    def scores(self, values: np.ndarray) -> np.ndarray:
        """The index of the first quadrant that holds each patient. A higher score is more like cancer."""
        return (values[:, None] * self.signs <= self.limits).all(axis=2).argmax(axis=1)

    def best(self, values: np.ndarray, cancer: np.ndarray) -> int:
        """The quadrant with the highest sum of sensitivity and specificity. Of several, the middle one."""
        normal = self.scores(values)[:, None] <= np.arange(len(self.limits))
        gain = normal[~cancer].mean(axis=0) - normal[cancer].mean(axis=0)
        tied = np.flatnonzero(np.isclose(gain, gain.max()))
        return int(tied[len(tied) // 2])


def fit_quadrants(values: np.ndarray, cancer: np.ndarray) -> Quadrants:
    """Find the corner, and the order of moving the thresholds, that give these patients the highest AUC."""
    fits = [_best_path(values, cancer, np.array(signs)) for signs in product((1, -1), repeat=2)]
    return max(fits, key=lambda fit: fit[0])[1]


def _best_path(values: np.ndarray, cancer: np.ndarray, signs: np.ndarray) -> tuple[float, Quadrants]:
    """The best series of quadrants from one corner, by dynamic programming over pairs of thresholds.

    Each step gains the normal patients that it takes in, times the cancers that are still outside. The gains sum to
    the Mann-Whitney U, which is returned too.
    """
    signed = (values * signs).T
    cuts = [_candidate_thresholds(column) for column in signed]
    across, up = (column <= cut[:, None] for column, cut in zip(signed, cuts, strict=True))
    normals, cancers = (across[:, rows].astype(float) @ up[:, rows].T for rows in (~cancer, cancer))

    lopsided = np.abs(np.subtract.outer(*(np.arange(len(cut)) / len(cut) for cut in cuts)))

    def gains(before: tuple[slice, slice], after: tuple[slice, slice]) -> np.ndarray:
        outside = cancers[-1, -1] - (cancers[before] + cancers[after]) / 2
        return (normals[after] - normals[before]) * outside + TIE_BREAK * lopsided[after]

    # The gain of a step in the first threshold, and the summed gains of steps in the second.
    first = gains(np.s_[:-1, :], np.s_[1:, :])
    second = np.pad(gains(np.s_[:, :-1], np.s_[:, 1:]).cumsum(axis=1), ((0, 0), (1, 0)))
    best, by_first = second[0], np.zeros(normals.shape, bool)
    for i in range(1, len(normals)):
        entering = best + first[i - 1] - second[i]
        leading = np.maximum.accumulate(entering)
        by_first[i] = np.diff(leading, prepend=-np.inf) > ROUNDING
        best = leading + second[i]
    path = [(len(cuts[0]) - 1, len(cuts[1]) - 1)]
    while path[-1] != (0, 0):
        i, j = path[-1]
        path.append((i - 1, j) if by_first[i, j] else (i, j - 1))
    limits = np.array([(cuts[0][i], cuts[1][j]) for i, j in reversed(path)])
    return round(best[-1], 9), Quadrants(signs, limits)


def _candidate_thresholds(column: np.ndarray) -> np.ndarray:
    """Halfway between neighbouring values, from a threshold that none passes to one that all do."""
    distinct = np.unique(column)
    middles = (distinct[1:] + distinct[:-1]) / 2
    if len(middles) > MOST_THRESHOLDS:
        middles = middles[np.linspace(0, len(middles) - 1, MOST_THRESHOLDS).round().astype(int)]
    return np.array([-np.inf, *middles, np.inf])


@dataclass(frozen=True)
class Detection:
    """The cross-validated results of the rule. `thresholds` has each fold's fitted rule."""

    metrics: dict[str, Estimate]
    scored: pd.DataFrame
    """The held-out patients, with `score` (comparable within a fold) and `called_cancer`."""
    thresholds: pd.DataFrame


def detect(patients: pd.DataFrame, columns: list[str], test_only: bool = False) -> Detection | None:
    """Cross-validate the two-threshold rule. Returns None if no fold can be fitted.

    Args:
        patients: A row per patient, with `patient_id`, `fold`, `cancer` and the two inertias.
        columns: The names of the inertias of epithelium and of stroma.
        test_only: Whether to score only the sealed test patients.
    """
    values, cancer, folds = patients[columns].to_numpy(), patients["cancer"].to_numpy(bool), patients["fold"]
    scored, rules = [], []
    for fold, training, held_out in _splits(folds, test_only):
        if len(set(cancer[training])) < 2:
            continue
        quadrants = fit_quadrants(values[training], cancer[training])
        chosen, scores = quadrants.best(values[training], cancer[training]), quadrants.scores(values)
        scored.append(patients.assign(score=scores, called_cancer=scores > chosen)[held_out])
        rule: dict[str, object] = {"fold": fold, "training": training.sum(), "held_out": held_out.sum()}
        for name, sign, limit in zip(COMPARTMENTS, quadrants.signs, quadrants.limits[chosen], strict=True):
            if np.isfinite(limit):
                rule |= {f"normal_{name}": "below" if sign > 0 else "above", name: sign * limit}
            else:
                rule |= {f"normal_{name}": "any" if limit > 0 else "none", name: np.nan}
        for name, rows in (("auc_training", training), ("auc_held_out", held_out)):
            rule[name] = float(auc(_by_class(cancer[rows], scores[rows]).sum(axis=0)))
        rules.append(rule)
    if not scored:
        return None
    table = pd.concat(scored)
    truth = table["cancer"].to_numpy(bool)
    counts = {name: _by_class(truth, table[name].to_numpy(int)) for name in ("score", "called_cancer")}
    tallies = Tallies(table["patient_id"].to_numpy(str), table["fold"].to_numpy(str), counts)
    scorer = Scorer(
        _rates,
        lambda counts: {"auc": auc(counts["score"])},
        lambda counts: {"auc": comparable_pairs(counts["score"])},
    )
    return Detection(estimate(tallies, scorer), table, pd.DataFrame(rules))


def chance_p(patients: pd.DataFrame, columns: list[str], test_only: bool, strata: np.ndarray) -> float:
    """The p of the AUC that `detect` gives, from refitting the rule to diagnoses permuted within strata."""
    values, splits = patients[columns].to_numpy(), _splits(patients["fold"], test_only)

    def held_out_auc(cancer: np.ndarray) -> float:
        right = pairs = 0.0
        for _, training, held_out in splits:
            if len(set(cancer[training])) == len(set(cancer[held_out])) == 2:
                scores = fit_quadrants(values[training], cancer[training]).scores(values[held_out])
                counts = _by_class(cancer[held_out], scores).sum(axis=0)
                right += auc(counts) * comparable_pairs(counts)
                pairs += comparable_pairs(counts)
        return right / pairs if pairs else np.nan

    # A sealed patient's diagnosis must not reach the others.
    sealed = (patients["fold"] == TEST).to_numpy()
    return permutation_p(held_out_auc, patients["cancer"].to_numpy(bool), 2 * strata + sealed)


def _splits(folds: pd.Series, test_only: bool) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Each fold that is scored, with masks of its training and its held-out patients."""
    return [
        (fold, ~folds.isin([fold, TEST]).to_numpy(), (folds == fold).to_numpy())
        for fold in in_order(set(folds) & {TEST} if test_only else set(folds))
    ]


def _by_class(cancer: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """One-hot counts of shape (patient, not cancer or cancer, score)."""
    counts = np.zeros((len(cancer), 2, max(scores.max(), 1) + 1))
    counts[np.arange(len(cancer)), cancer.astype(int), scores] = 1
    return counts


def _rates(counts: Counts) -> dict[str, np.ndarray]:
    calls = counts["called_cancer"]
    right = ratio(np.diagonal(calls, axis1=1, axis2=2), calls.sum(axis=2))
    return {"sensitivity": right[:, 1], "specificity": right[:, 0]}
