"""Cox's proportional hazards model with a ridge penalty, as a scikit-learn estimator."""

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

    statsmodels and lifelines fit the same model, but take many seconds for hundreds of features.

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
        likelihood, coefficients = _PartialLikelihood(values, time, event), np.zeros(values.shape[1])
        # The penalty is chosen from the likelihood's shape at zero, and again from that at the first solution.
        for _ in range(2 if self.penalty is None else 1):
            self.penalty_ = likelihood.best_penalty(coefficients) if self.penalty is None else self.penalty
            coefficients = minimize(
                likelihood.loss, coefficients, (self.penalty_,), "L-BFGS-B", jac=True, options={"ftol": 1e-12}
            ).x
        self.coef_ = coefficients if basis is None else basis @ coefficients
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The log hazard relative to that of the average training row."""
        X = validate_data(self, X, reset=False, ensure_all_finite="allow-nan")
        return self.scaler_.transform(X) @ self.coef_


class _PartialLikelihood:
    """With Breslow's handling of ties. Rows are kept latest first, so that a risk set is a running sum."""

    def __init__(self, values: np.ndarray, time: np.ndarray, event: np.ndarray) -> None:
        order = np.argsort(-time, kind="stable")
        self.values, self.events = values[order], np.flatnonzero(event[order])
        self.last_at_risk = np.searchsorted(-time[order], -time[order][self.events], side="right") - 1
        self.observed = self.values[self.events].sum(axis=0)

    def loss(self, coefficients: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        """The penalised negative log likelihood, and its gradient."""
        hazards, at_risk, expected = self._fitted(coefficients)
        loss = np.log(at_risk / hazards[self.events]).sum() + penalty * coefficients @ coefficients / 2
        return loss, expected @ self.values - self.observed + penalty * coefficients

    def best_penalty(self, coefficients: np.ndarray) -> float:
        """The penalty with the highest marginal likelihood, if the log likelihood is quadratic round this point."""
        hazards, at_risk, expected = self._fitted(coefficients)
        means = np.cumsum(hazards[:, None] * self.values, axis=0)[self.last_at_risk] / at_risk[:, None]
        weighted = np.sqrt(expected)[:, None] * self.values
        information = weighted.T @ weighted - means.T @ means
        curvatures, axes = np.linalg.eigh(information)
        pulls = (self.observed - expected @ self.values + information @ coefficients) @ axes
        totals = curvatures + PENALTIES[:, None]
        evidence = (pulls**2 / totals - np.log(totals / PENALTIES[:, None])).sum(axis=1)
        return float(PENALTIES[evidence.argmax()])

    def _fitted(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's relative hazard, their sum over each event's risk set, and each row's expected events."""
        scores = self.values @ coefficients
        hazards = np.exp((scores - scores.max()).clip(min=-600))
        at_risk = np.cumsum(hazards)[self.last_at_risk]
        steps = np.bincount(self.last_at_risk, 1 / at_risk, len(hazards))
        return hazards, at_risk, hazards * np.cumsum(steps[::-1])[::-1]
