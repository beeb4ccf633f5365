import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter
from lifelines.utils import concordance_index
from statsmodels.duration.hazard_regression import PHReg

from lobule.tabular.cox import RidgeCox
from lobule.tabular.storage import dump, load


def simulated(rows, features, effect=0.7):
    """Features that share four factors, as measurements and embeddings do. The first factor sets the hazard."""
    random = np.random.default_rng(0)
    factors = random.normal(size=(rows, 4))
    values = factors @ random.normal(size=(4, features)) + 2 * random.normal(size=(rows, features))
    time, end = random.exponential(np.exp(-effect * factors[:, 0])), random.uniform(0, 3, rows)
    return values, np.column_stack([np.minimum(time, end), time <= end])


def test_without_a_penalty_it_is_the_cox_model_of_statsmodels_also_with_ties():
    values, outcomes = simulated(200, 4)
    outcomes = outcomes.round(1)
    expected = (values - values.mean(axis=0)) @ PHReg(
        outcomes[:, 0], values, outcomes[:, 1], ties="efron"
    ).fit().params
    assert RidgeCox(0).fit(values, outcomes).predict(values) == pytest.approx(expected, abs=1e-4)


def test_with_more_features_than_rows_it_is_the_ridge_of_lifelines():
    values, outcomes = simulated(30, 40)
    rows = pd.DataFrame(values).assign(time=outcomes[:, 0], event=outcomes[:, 1])
    # lifelines penalises the mean log likelihood, and scales by the sample's standard deviation.
    oracle = CoxPHFitter(penalizer=20 / 30 * 29 / 30).fit(rows, "time", "event")
    expected = oracle.predict_log_partial_hazard(rows).to_numpy()
    assert RidgeCox(20).fit(values, outcomes).predict(values) == pytest.approx(expected, abs=1e-3)


def test_the_chosen_penalty_keeps_a_thousand_features_calibrated_on_new_patients():
    values, outcomes = simulated(1200, 1000)
    scores = RidgeCox().fit(values[:200], outcomes[:200]).predict(values[200:])
    time, event = outcomes[200:].T
    assert concordance_index(time, -scores, event) > 0.63
    assert 0.6 < PHReg(time, scores, event).fit().params[0] < 1.6


def test_features_that_say_nothing_get_nearly_flat_scores():
    values, outcomes = simulated(200, 300, effect=0)
    assert RidgeCox().fit(values, outcomes).predict(values).std() < 0.15


def test_it_takes_gaps_and_constant_columns_and_is_stored_without_a_pickle(tmp_path):
    values, outcomes = simulated(60, 5)
    values[::3, 0], values[:, 1], values[:, 2] = np.nan, 7, np.nan
    model = RidgeCox().fit(values, outcomes)
    dump(model, tmp_path / "m.skops")
    stored = load(tmp_path / "m.skops", ["lobule.tabular.cox.RidgeCox", "numpy.dtype"])
    assert model.coef_[1:3].tolist() == [0, 0]
    assert stored.predict(values).tolist() == model.predict(values).tolist()


def test_a_model_from_rotterdam_ranks_the_patients_of_gbsg(public_data):
    table = pd.read_csv(public_data / "tables" / "rotterdam_gbsg.csv")
    train, test = (table[table["split"] == split] for split in ("train", "test"))
    scores = RidgeCox().fit(train.filter(like="x"), train[["months", "event"]]).predict(test.filter(like="x"))
    assert concordance_index(test["months"], -scores, test["event"]) == pytest.approx(0.656, abs=0.003)
