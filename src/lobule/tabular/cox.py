"""Cox's proportional hazards model: its likelihood, and a scikit-learn estimator with a ridge penalty."""

from typing import Any

import numpy as np
from scipy.optimize import minimize
from sklearn.base import BaseEstimator
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import validate_data

# A penalty of 1 is a prior standard deviation of 1 for the log hazard ratio per standard deviation of a feature.
PENALTIES = np.logspace(0, 6, 49)


class RidgeCox(BaseEstimator):
    """A linear log relative hazard. Features are standardised, and a missing one is the training median.

    Args:
        penalty: Half of this times the squared coefficients is taken from the log partial likelihood. By default it
            is chosen on the training rows by the marginal likelihood, so it grows with the number of idle features.
    """

    def __init__(self, penalty: float | None = None) -> None:
        self.penalty = penalty

    def fit(self, X: Any, y: Any) -> "RidgeCox":
        """`y` is (rows, 2): the time, and 1 for an event or 0 for censoring."""
        X = validate_data(self, X, ensure_all_finite="allow-nan")
        time, event = np.asarray(y, float).T
        if not event.any():
            raise ValueError("None of the training patients had the event.")
        if self.penalty is not None and self.penalty < 0:
            raise ValueError("The penalty must not be negative.")
        self.scaler_ = make_pipeline(
            SimpleImputer(strategy="median", keep_empty_features=True), StandardScaler()
        )
        values, basis = self.scaler_.fit_transform(X), None
        if values.shape[1] > len(values):  # the solution lies in the span of the rows
            basis, triangle = np.linalg.qr(values.T)
            values = triangle.T
        likelihood, coefficients = PartialLikelihood(values, time, event), np.zeros(values.shape[1])
        # The penalty is chosen from the likelihood's shape at zero, and again from that at the first solution.
        for _ in range(2 if self.penalty is None else 1):
            self.penalty_ = _best_penalty(likelihood, coefficients) if self.penalty is None else self.penalty
            coefficients = minimize(
                likelihood.loss, coefficients, (self.penalty_,), "L-BFGS-B", jac=True, options={"ftol": 1e-12}
            ).x
        self.coef_ = coefficients if basis is None else basis @ coefficients
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The log hazard relative to that of the average training row."""
        X = validate_data(self, X, reset=False, ensure_all_finite="allow-nan")
        return self.scaler_.transform(X) @ self.coef_


def _best_penalty(likelihood: "PartialLikelihood", coefficients: np.ndarray) -> float:
    """The penalty with the highest marginal likelihood, if the log likelihood is quadratic round this point."""
    information = likelihood.information(coefficients)
    curvatures, axes = np.linalg.eigh(information)
    pulls = (information @ coefficients - likelihood.loss(coefficients)[1]) @ axes
    totals = curvatures + PENALTIES[:, None]
    evidence = (pulls**2 / totals - np.log(totals / PENALTIES[:, None])).sum(axis=1)
    return float(PENALTIES[evidence.argmax()])


class PartialLikelihood:
    """Cox's partial likelihood of (rows, features) `values`, with Efron's handling of tied times.

    statsmodels and lifelines loop over the times in Python, which is too slow for hundreds of models or features.

    Attributes:
        event_times: The time of each event, in the order of `schoenfeld_residuals`.
    """

    def __init__(self, values: np.ndarray, time: np.ndarray, event: np.ndarray) -> None:
        order = np.argsort(-time, kind="stable")  # latest first, so that a risk set is a running sum
        self.values, self.events = values[order], np.flatnonzero(event[order])
        self.event_times = time[order][self.events]
        self.last_at_risk = np.searchsorted(-time[order], -self.event_times, side="right") - 1
        _, self.ties, self.tie, sizes = np.unique(
            -self.event_times, return_index=True, return_inverse=True, return_counts=True
        )
        # Among tied events, each takes a further equal share of them all out of the risk set.
        self.gone = (np.arange(len(self.events)) - self.ties[self.tie]) / sizes[self.tie]
        self.observed = self.values[self.events].sum(axis=0)

    def loss(self, coefficients: np.ndarray, penalty: float = 0.0) -> tuple[float, np.ndarray]:
        """The negative log likelihood with a ridge penalty, and its gradient."""
        hazards, at_risk, expected = self._fitted(coefficients)
        loss = np.log(at_risk / hazards[self.events]).sum() + penalty * coefficients @ coefficients / 2
        return loss, expected @ self.values - self.observed + penalty * coefficients

    def information(self, coefficients: np.ndarray) -> np.ndarray:
        """The Hessian of the loss without a penalty."""
        weighted = np.sqrt(self._fitted(coefficients)[2])[:, None] * self.values
        means = self.values[self.events] - self.schoenfeld_residuals(coefficients)
        return weighted.T @ weighted - means.T @ means

    def schoenfeld_residuals(self, coefficients: np.ndarray) -> np.ndarray:
        """For each event, how far its values lie from the hazard-weighted mean of those at risk."""
        hazards, at_risk, _ = self._fitted(coefficients)
        return (
            self.values[self.events] - self._over_risk_sets(hazards[:, None] * self.values) / at_risk[:, None]
        )

    def _fitted(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's relative hazard, their sum over each event's risk set, and each row's expected events."""
        scores = self.values @ coefficients
        hazards = np.exp((scores - scores.max()).clip(min=-600))
        at_risk = self._over_risk_sets(hazards[:, None])[:, 0]
        exposure = np.cumsum(np.bincount(self.last_at_risk, 1 / at_risk, len(hazards))[::-1])[::-1]
        exposure[self.events] -= np.bincount(self.tie, self.gone / at_risk)[self.tie]
        return hazards, at_risk, hazards * exposure

    def _over_risk_sets(self, columns: np.ndarray) -> np.ndarray:
        of_ties = np.add.reduceat(columns[self.events], self.ties)[self.tie]
        return np.cumsum(columns, axis=0)[self.last_at_risk] - self.gone[:, None] * of_ties
