import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.utils import concordance_index
from scipy.special import logit
from sklearn.metrics import brier_score_loss, roc_auc_score

from lobule.evaluation import Tallies, estimate
from lobule.evaluation.comparison import compare_models
from lobule.evaluation.estimates import jackknife
from lobule.evaluation.survival import (
    Baseline,
    Censoring,
    c_index,
    default_horizon,
    survival_scorer,
    survival_tallies,
)
from lobule.report.survival import calibration_plot, kaplan_meier, kaplan_meier_plot

HORIZON = 1.0
SCORER = survival_scorer(HORIZON)


def cohort(size, seed=0, effect=1.0, tied=False):
    """Exponential times whose log hazard is `effect` times the score; about half are censored."""
    random = np.random.default_rng(seed)
    risk = random.normal(size=size)
    event_time, end = random.exponential(2 * np.exp(-effect * risk)), random.uniform(0, 3, size)
    if tied:
        risk, event_time, end = risk.round(1), event_time.round(1), end.round(1)
    probability = -np.expm1(-HORIZON / 2 * np.exp(risk))
    columns = {"time": np.minimum(event_time, end), "event": event_time <= end}
    return pd.DataFrame(
        columns | {"risk": risk, "probability": probability}, [f"P{n:05}" for n in range(size)]
    )


def tallies_of(rows, folds=1):
    parts = [rows.iloc[fold::folds] for fold in range(folds)]
    return Tallies.joined([survival_tallies(str(n), part.index, **part) for n, part in enumerate(parts)])


def test_the_c_index_is_lifelines_also_with_ties_and_for_some_of_the_patients():
    rows = cohort(300, tied=True)
    for some in (rows, rows.iloc[:70]):
        found = estimate(tallies_of(rows).only(some.index), SCORER)["c_index"]
        assert found.value == pytest.approx(concordance_index(some["time"], -some["risk"], some["event"]))
        assert c_index(some["time"], some["event"], some["risk"]) == found.value


def test_scores_of_different_folds_are_never_ranked_together():
    rows = cohort(200)
    shifted = rows.assign(risk=rows["risk"] + 10 * (np.arange(200) % 2))
    assert estimate(tallies_of(shifted, 2), SCORER) == estimate(tallies_of(rows, 2), SCORER)


def test_metrics_at_the_horizon_are_those_of_a_classifier_with_censoring_weights():
    rows = cohort(400)
    followed = KaplanMeierFitter().fit(rows["time"], ~rows["event"])
    known = rows[rows["event"] | (rows["time"] >= HORIZON)]
    weights = 1 / followed.predict(known["time"].clip(upper=HORIZON)).to_numpy()
    cases, odds = (known["time"] <= HORIZON).to_numpy(float), logit(known["probability"].clip(0.001, 0.999))
    binomial = {"family": sm.families.Binomial(), "var_weights": weights}
    assert {name: found.value for name, found in estimate(tallies_of(rows), SCORER).items()} == pytest.approx(
        {
            "c_index": concordance_index(rows["time"], -rows["risk"], rows["event"]),
            "auc": roc_auc_score(cases, known["risk"], sample_weight=weights),
            "brier": brier_score_loss(cases, known["probability"], sample_weight=weights),
            "calibration_slope": sm.GLM(cases, sm.add_constant(odds), **binomial).fit().params.iloc[1],
            "calibration_intercept": sm.GLM(cases, 0 * odds + 1, offset=odds, **binomial)
            .fit()
            .params.iloc[0],
        }
    )


def test_weighted_cases_are_kaplan_meier_also_with_ties_at_the_horizon():
    rows = cohort(300, tied=True)
    censoring = Censoring(rows["time"].to_numpy(), rows["event"].to_numpy(), HORIZON)
    free = KaplanMeierFitter().fit(rows["time"], rows["event"]).predict(HORIZON)
    assert np.mean(censoring.weights * censoring.cases) == pytest.approx(1 - free)
    assert censoring.weights.mean() == pytest.approx(1)


def test_values_without_each_patient_are_those_of_scoring_the_others():
    rows = cohort(90)
    tallies = tallies_of(rows, 3)
    rescored = [SCORER.jointly(tallies.only(rows.index.drop(patient))) for patient in rows.index]
    for name, found in jackknife(tallies, SCORER).items():
        exact = np.array([each[name][0] for each in rescored])
        tolerance = 1e-9 if name == "c_index" else 0.15 * exact.std()
        assert np.sqrt(np.mean((found.without_each - exact) ** 2)) < tolerance, name


def test_repeated_cross_validation_does_not_narrow_an_interval():
    rows = cohort(100)
    twice = Tallies.joined([survival_tallies(fold, rows.index, **rows) for fold in "ab"])
    for name, once in estimate(tallies_of(rows), SCORER).items():
        assert estimate(twice, SCORER)[name] == pytest.approx(once)


@pytest.mark.parametrize("effect", [0.0, 1.0])
def test_intervals_cover_the_truth(effect):
    truth = SCORER.jointly(tallies_of(cohort(30_000, 1, effect)))
    found = [estimate(tallies_of(cohort(80, seed, effect)), SCORER) for seed in range(2, 52)]
    for name, (value, _) in truth.items():
        assert np.mean([each[name].low <= value <= each[name].high for each in found]) >= 0.88, name


def test_a_comparison_finds_the_better_score_and_no_difference_between_equals():
    rows, random = cohort(300), np.random.default_rng(5)
    exact, noisy, as_noisy = (
        tallies_of(rows.assign(risk=rows["risk"] + noise * random.normal(size=300)), 3) for noise in (0, 2, 2)
    )
    better = compare_models(noisy, exact, SCORER)["c_index"]
    assert better.change.low > 0 and better.p < 0.001
    assert compare_models(noisy, as_noisy, SCORER)["c_index"].p > 0.05


def test_what_the_follow_up_cannot_tell_is_undefined():
    rows = cohort(50)
    late = estimate(tallies_of(rows), survival_scorer(99))
    assert [name for name, found in late.items() if found.value is not None] == ["c_index"]
    eventless = estimate(tallies_of(rows.assign(event=False)), SCORER)
    assert [name for name, found in eventless.items() if found.value is not None] == ["brier"]


def test_the_stored_baseline_gives_the_probabilities_of_lifelines():
    rows = cohort(200)[["time", "event", "risk"]]
    model = CoxPHFitter().fit(rows, "time", "event")
    scores = model.predict_log_partial_hazard(rows) + 500
    stored = json.dumps(asdict(Baseline.fit(rows["time"], rows["event"], scores)))
    time = rows["time"].iloc[0]
    expected = 1 - model.predict_survival_function(rows, [time]).iloc[0].to_numpy()
    assert Baseline(**json.loads(stored)).probability(scores, time) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("longest", "column", "horizon"),
    [(2600, "os_days", 1825), (2600, "time", 1900), (90, "Months", 60), (7, "", 5.2)],
)
def test_the_default_horizon_is_round(longest, column, horizon):
    assert default_horizon(np.linspace(0, longest, 1000), column) == horizon


def test_kaplan_meier_and_its_band_are_those_of_lifelines():
    rows = cohort(120, tied=True)
    curve, oracle = (
        kaplan_meier(rows["time"], rows["event"]),
        KaplanMeierFitter().fit(rows["time"], rows["event"]),
    )
    expected = pd.concat([oracle.survival_function_, oracle.confidence_interval_], axis=1).to_numpy()
    assert curve[["share", "low", "high"]].to_numpy() == pytest.approx(expected)
    assert curve["at_risk"].tolist() == oracle.event_table["at_risk"].tolist()


def test_the_figure_counts_the_patients_at_risk():
    plot = kaplan_meier_plot([1, 2, 3, 4, 6], [1, 0, 1, 1, 0], list("aabbb"), order=["b", "a", "absent"])
    assert "".join(text.get_text() for text in plot.figure.axes[1].texts) == "3333211" + "2210000"


def test_true_probabilities_lie_on_the_diagonal():
    table = calibration_plot(tallies_of(cohort(5000)), HORIZON).table
    assert table["patients"].tolist() == [500] * 10
    assert table["observed"].to_numpy() == pytest.approx(table["predicted"], abs=0.06)
