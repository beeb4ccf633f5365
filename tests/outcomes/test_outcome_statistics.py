"""The statistics of predicted outcomes, against other libraries and on simulated patients."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn import metrics
from statsmodels.duration.hazard_regression import PHReg

from lobule.evaluation import estimate
from lobule.evaluation.estimates import jackknife
from lobule.evaluation.survival import Censoring
from lobule.report.outcome import THRESHOLDS, groups_p, net_benefit
from lobule.tabular.features import is_follow_up
from lobule.tasks.outcome.targets import ClassTarget, NumberTarget, TimeTarget
from lobule.tasks.outcome.training import cox_loss


def numbers(random, size, noise=1.0):
    predicted = random.normal(-5, 2, size)
    rows = pd.DataFrame({"predicted": predicted, "value": predicted + random.normal(0, noise, size)})
    return rows.assign(patient_id=[f"P{n:03}" for n in range(size)], fold=np.arange(size) % 3)


def test_a_numbers_metrics_are_scikit_learns_with_and_without_each_patient():
    target, rows = NumberTarget("score"), numbers(np.random.default_rng(0), 30)
    found = jackknife(target.tallies_by(rows), target.scorer)
    oracles = {
        "r2": metrics.r2_score,
        "mae": metrics.mean_absolute_error,
        "rmse": metrics.root_mean_squared_error,
        "correlation": lambda true, predicted: stats.pearsonr(true, predicted).statistic,
    }
    for name, oracle in oracles.items():
        assert found[name].value == pytest.approx(oracle(rows["value"], rows["predicted"]))
        assert found[name].without_each[4] == pytest.approx(
            oracle(*rows.drop(4)[["value", "predicted"]].T.values)
        )


def test_a_numbers_intervals_cover_the_truth():
    target, random = NumberTarget("score"), np.random.default_rng(1)
    truth = {"r2": 0.8, "correlation": 0.8**0.5, "mae": (2 / np.pi) ** 0.5, "rmse": 1}
    studies = [estimate(target.tallies("0", numbers(random, 24)), target.scorer) for _ in range(200)]
    for name, value in truth.items():
        assert np.mean([each[name].low <= value <= each[name].high for each in studies]) > 0.9


def test_coxs_loss_is_the_partial_likelihood_of_the_patients_that_count():
    random = np.random.default_rng(0)
    time, event, counts = random.integers(1, 6, 40), random.random(40) < 0.6, np.arange(40) % 4 > 0
    risk = random.normal(size=40)
    risk -= risk[counts].mean()
    parts = (risk[:, None], np.column_stack([time, event]), counts)
    loss = cox_loss(*(torch.tensor(part, dtype=torch.float64) for part in parts))
    oracle = PHReg(time[counts], risk[counts, None], event[counts], ties="breslow").loglike(np.ones(1))
    assert loss.item() == pytest.approx(-oracle / event[counts].sum())


def test_net_benefit_under_censoring_is_that_of_the_whole_follow_up():
    random = np.random.default_rng(0)
    rate = random.lognormal(size=20_000) / 4
    time, lost, stated = random.exponential(1 / rate), random.exponential(2, 20_000), 1 - np.exp(-rate)
    censoring = Censoring(np.minimum(time, lost), time <= lost, horizon=1)
    acted = stated >= 0.2
    plain = ((acted & (time <= 1)).sum() - (acted & (time > 1)).sum() * 0.2 / 0.8) / 20_000
    found = net_benefit(censoring.cases, censoring.weights, stated)[THRESHOLDS == 0.2]
    assert found == pytest.approx(plain, abs=0.005)


@pytest.mark.parametrize(("hazard_ratio", "lowest", "highest"), [(1, 0, 0.1), (3, 0.8, 1)])
def test_a_site_is_told_by_its_hazard_and_not_by_its_follow_up(hazard_ratio, lowest, highest, monkeypatch):
    monkeypatch.setattr("lobule.report.outcome.PERMUTATIONS", 99)
    random, target, sites = (
        np.random.default_rng(0),
        TimeTarget("t", "e", 1),
        np.repeat(range(4), [90, 30, 25, 5]),
    )
    rejected = []
    for _ in range(150):
        time = random.exponential(1 / np.where(sites == 1, hazard_ratio, 1))
        lost = random.exponential(np.where(sites == 0, 0.2, 3))
        rows = pd.DataFrame({"time": np.minimum(time, lost), "event": time <= lost})
        rejected.append(groups_p(target.group_scores(rows), sites) <= 0.05)
    assert lowest <= np.mean(rejected) <= highest


def test_a_score_that_only_knows_the_site_has_no_auc_within_sites():
    random, target, site = np.random.default_rng(0), ClassTarget("er", ["no", "yes"]), np.arange(600) % 2
    stated = 0.2 + 0.5 * site + 0.1 * random.random(600)
    rows = pd.DataFrame(
        {"patient_id": np.arange(600), "fold": 0, "site": site, "p_no": 1 - stated, "p_yes": stated}
    )
    rows["label"] = np.where(random.random(600) < 0.2 + 0.6 * site, "yes", "no")
    assert estimate(target.tallies_by(rows), target.scorer)["auc"].low > 0.7
    within = estimate(target.tallies_by(rows, ("fold", "site")), target.scorer)["auc"]
    assert within.low < 0.5 < within.high


def test_follow_up_is_known_by_its_name():
    outcomes = (
        "os_days pfi_event vital_status days_to_death time months cens dfs rtime recurrence_site status"
    )
    predictors = "age age_years er_status progrec progesterone tsize recurrence_score ki67 dose mitoses"
    assert all(map(is_follow_up, outcomes.split()))
    assert not any(map(is_follow_up, predictors.split()))
