"""Log-rank tests, Cox models and cumulative incidence.

`outcomes` is always `FollowUp.outcomes`. Where there is nothing to test, the result is NaN. A test's
`inflation` multiplies the variance that it would otherwise assume.
"""

import math
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pandas as pd
from scipy import stats
from scipy.optimize import minimize
from statsmodels.duration.survfunc import CumIncidenceRight, survdiff

from lobule.analyses.statistics.significance import LARGEST_STANDARD_ERROR, REDUNDANT, model_terms
from lobule.evaluation.metrics import ratio
from lobule.report.survival import Z, curve_table
from lobule.tabular.cox import PartialLikelihood

EVENTS_PER_TERM = 5
# Each fold's outcomes shaped the other folds' scores, so a chance agreement between two folds counts twice. For noise,
# the usual test of out-of-fold scores gives p < 0.05 about one time in seven (benchmarks/survival.py).
OUT_OF_FOLD_INFLATION = 2.0
UNBOUNDED = "the events fall on one side only, so the hazard ratio is unbounded"
CROWDED = f"under {EVENTS_PER_TERM} events per term, so p may be too small"
TOO_FEW = "too few events"
TERM_COLUMNS = ["column", "term", "unit", "hazard_ratio", "low", "high", "p_wald", "p_proportional", "note"]


def log_rank(outcomes: pd.DataFrame, groups: pd.Series, inflation: float = 1.0) -> float:
    """The p of the log-rank test within strata. Patients without a group are left out."""
    rows = outcomes.assign(group=groups).dropna()
    codes, names = pd.factorize(rows["group"])
    if len(names) < 2 or not rows["event"].any():
        return math.nan
    try:
        statistic = survdiff(rows["time"], rows["event"].astype(int), codes, strata=rows["stratum"])[0]
    except np.linalg.LinAlgError:  # some group was never at risk beside another
        return math.nan
    return float(stats.chi2.sf(statistic / inflation, len(names) - 1))


@dataclass(frozen=True)
class CoxModel:
    """A Cox model with Efron's handling of ties, fitted to the patients who have all its columns."""

    terms: pd.DataFrame
    """A row for each term, with `TERM_COLUMNS`. `unit` says what a hazard ratio compares."""
    patients: int
    events: int
    p: float = math.nan
    """The likelihood-ratio test of the first column, given the others."""
    scores: pd.Series | None = None
    """Each patient's log relative hazard."""


def cox_model(outcomes: pd.DataFrame, predictors: pd.DataFrame, inflation: float = 1.0) -> CoxModel:
    """Fit the model. Its first column is the one in question, and the others are covariates."""
    complete = predictors.dropna()
    rows = outcomes.loc[complete.index]
    patients, events = len(rows), int(rows["event"].sum())
    parts, units = zip(*(model_terms(complete[name]) for name in complete), strict=True)
    design = pd.concat(parts, axis="columns")
    owners = np.repeat(complete.columns, [part.shape[1] for part in parts])
    asked, enough = owners == complete.columns[0], events >= max(EVENTS_PER_TERM, 2 * design.shape[1])
    used = _independent(design, rows, asked) if enough else np.zeros_like(asked)
    if not (used & asked).any():
        name, note = complete.columns[:1], REDUNDANT if enough else TOO_FEW
        alone = pd.DataFrame({"column": name, "term": name, "note": note})
        return CoxModel(alone.reindex(columns=TERM_COLUMNS), patients, events)

    full = _Fit(rows, design.loc[:, used])
    gain = _Fit(rows, design.loc[:, used & ~asked]).loss - full.loss
    errors = np.sqrt(np.diag(full.covariance) * np.where(asked[used], inflation, 1))
    bounded = errors < LARGEST_STANDARD_ERROR
    logs = np.where(bounded, full.coefficients, np.nan)
    terms = pd.DataFrame({"column": owners, "term": design.columns, "unit": list(chain(*units))})
    terms = terms.reindex(columns=TERM_COLUMNS).assign(note=REDUNDANT)
    terms.loc[used, ["hazard_ratio", "low", "high"]] = np.exp(logs[:, None] + np.outer(errors, [0, -Z, Z]))
    terms.loc[used, "p_wald"] = stats.chi2.sf((logs / errors) ** 2, 1)
    terms.loc[used, "p_proportional"] = np.where(bounded, full.drift_p(), np.nan)
    crowded = events < EVENTS_PER_TERM * used.sum()
    terms.loc[used, "note"] = [(CROWDED if crowded else None) if each else UNBOUNDED for each in bounded]
    p = float(stats.chi2.sf(2 * gain / inflation, (used & asked).sum()))
    return CoxModel(terms, patients, events, p, design.loc[:, used] @ full.coefficients)


def _independent(design: pd.DataFrame, rows: pd.DataFrame, asked: np.ndarray) -> np.ndarray:
    """Which terms the strata and earlier terms don't determine. Those `asked` about come last."""
    # Only those who were at risk at some event of their stratum are compared with anyone.
    first_event = rows["time"].where(rows["event"]).groupby(rows["stratum"]).transform("min")
    compared = design[rows["time"] >= first_event]
    within = (compared - compared.groupby(rows["stratum"]).transform("mean")).to_numpy()
    used = np.zeros(len(asked), bool)
    for term in np.argsort(asked, kind="stable"):
        used[term] = True
        used[term] = np.linalg.matrix_rank(within[:, used], tol=1e-6) == used.sum()
    return used


class _Fit:
    """The coefficients that maximise the product of the strata's partial likelihoods."""

    def __init__(self, rows: pd.DataFrame, design: pd.DataFrame) -> None:
        values, time, event = design.to_numpy(float), rows["time"].to_numpy(), rows["event"].to_numpy()
        strata = (own for own in rows.groupby("stratum").indices.values() if event[own].any())
        self.strata = [PartialLikelihood(values[own], time[own], event[own]) for own in strata]
        self.coefficients = np.zeros(design.shape[1])
        if design.shape[1]:
            self.coefficients = minimize(
                self._loss,
                self.coefficients,
                jac=True,
                hess=self._information,
                method="trust-exact",
                tol=1e-6,
            ).x
        self.loss = self._loss(self.coefficients)[0]
        # The floor gives a coefficient that is running off to infinity a huge variance, and not a negative one.
        curvatures, axes = np.linalg.eigh(self._information(self.coefficients))
        self.covariance = axes / curvatures.clip(min=1e-10) @ axes.T

    def drift_p(self) -> np.ndarray:
        """Grambsch and Therneau's test of whether each term's scaled residuals drift with the rank of time."""
        ranks = stats.rankdata(np.concatenate([each.event_times for each in self.strata]))
        ranks -= ranks.mean()
        residuals = np.concatenate([each.schoenfeld_residuals(self.coefficients) for each in self.strata])
        drift = ranks @ residuals @ self.covariance
        return stats.chi2.sf(ratio(len(ranks) * drift**2, np.diag(self.covariance) * (ranks @ ranks)), 1)

    def _loss(self, coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        losses, gradients = zip(*(each.loss(coefficients) for each in self.strata), strict=True)
        return sum(losses), np.sum(gradients, axis=0)

    def _information(self, coefficients: np.ndarray) -> np.ndarray:
        return np.sum([each.information(coefficients) for each in self.strata], axis=0)


def cumulative_incidence(outcomes: pd.DataFrame) -> pd.DataFrame:
    """Aalen and Johansen's share of patients who have had the event, as a `curve_table`."""
    time, ended = outcomes["time"].to_numpy(), outcomes["event"] | outcomes["competing"]
    steps, share, error = np.empty((3, 0))
    if outcomes["event"].any():
        with np.errstate(divide="ignore", invalid="ignore"):  # the last patient's step has no variance
            fitted = CumIncidenceRight(time, (outcomes["event"] + 2 * outcomes["competing"]).to_numpy(int))
        steps, share, error = fitted.times, fitted.cinc[0], fitted.cinc_se[0]
    return curve_table(time, ended, steps, share, error, start=0.0)


def equal_shares_p(shares: pd.DataFrame, inflation: float) -> float:
    """Wald's test, on the log-log scale of their bands, that groups have one `share` at a time."""
    with np.errstate(divide="ignore", invalid="ignore"):
        value, low, high = np.log(-np.log(shares[["share", "low", "high"]].to_numpy(float).T))
        weights = (2 * Z / (high - low)) ** 2
        statistic = weights @ (value - weights @ value / weights.sum()) ** 2
    return float(stats.chi2.sf(statistic / inflation, len(shares) - 1))
