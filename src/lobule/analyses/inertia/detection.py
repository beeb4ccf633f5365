"""The two-threshold rule, fitted on training patients and scored on the rest."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from lobule.analyses.inertia.thresholds import fit_quadrants
from lobule.analyses.inertia.tile_map import COMPARTMENTS
from lobule.cohort.own_split import TEST, in_order
from lobule.evaluation import Counts, Estimate, Scorer, Tallies, estimate
from lobule.evaluation.ranking import auc
from lobule.evaluation.ratios import ratio


@dataclass(frozen=True)
class Detection:
    metrics: dict[str, Estimate]
    scored: pd.DataFrame
    """The held-out patients, with `score` (comparable within a fold) and `called_cancer`."""
    thresholds: pd.DataFrame


def detect(patients: pd.DataFrame, columns: list[str], test_only: bool = False) -> Detection | None:
    """`patients` have `patient_id`, `fold`, `cancer` and the two `columns`. None if no fold can be fitted."""
    values, cancer, folds = patients[columns].to_numpy(), patients["cancer"].to_numpy(bool), patients["fold"]
    scored, rules = [], []
    for fold in in_order(set(folds) & {TEST} if test_only else set(folds)):
        held_out, training = (folds == fold).to_numpy(), ~folds.isin([fold, TEST]).to_numpy()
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
    scorer = Scorer(_rates, lambda counts: {"auc": auc(counts["score"])})
    return Detection(estimate(tallies, scorer), table, pd.DataFrame(rules))


def _by_class(cancer: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """A one for each patient, in (patient, not cancer or cancer, score)."""
    counts = np.zeros((len(cancer), 2, max(scores.max(), 1) + 1))
    counts[np.arange(len(cancer)), cancer.astype(int), scores] = 1
    return counts


def _rates(counts: Counts) -> dict[str, np.ndarray]:
    calls = counts["called_cancer"]
    right = ratio(np.diagonal(calls, axis1=1, axis2=2), calls.sum(axis=2))
    return {"sensitivity": right[:, 1], "specificity": right[:, 0]}
