import json

import numpy as np
import pandas as pd
import pytest
from lifelines import AalenJohansenFitter, CoxPHFitter
from lifelines.statistics import multivariate_logrank_test, proportional_hazard_test

from lobule.analyses.survival import SurvivalSettings
from lobule.analyses.survival.hazards import UNBOUNDED, cox_model, cumulative_incidence, log_rank
from lobule.analyses.survival.run import run
from lobule.cli.main import main
from lobule.cohort.ledger import Assignment, Ledger, read_ledgers
from lobule.demo.clinical import draw_patient
from lobule.errors import UserError


def cohort(size=150, seed=0, effect=0.7, of_site=0.0):
    """`marker` has the given log hazard ratio. `stain` has none, but differs between the sites, which may."""
    random = np.random.default_rng(seed)
    marker, south = random.normal(size=size), random.random(size) < 0.5
    time, end = (
        random.exponential(50 * np.exp(-effect * marker - of_site * south)),
        random.uniform(0, 120, size),
    )
    return pd.DataFrame(
        {
            "patient_id": [f"P{number:03}" for number in range(size)],
            "months": np.minimum(time, end).round(6),
            "status": np.where(time <= end, "Recurred", "No recurrence"),
            "marker": marker.round(4),
            "stain": (random.normal(size=size) + 2 * south).round(4),
            "site": np.where(south, "south", "north"),
            "grade": random.choice(["G1", "G2", "G3"], size),
        }
    )


def outcomes_of(table, strata=0):
    columns = {"time": table["months"], "event": table["status"] == "Recurred"}
    return pd.DataFrame(columns | {"competing": table["status"] == "Died", "stratum": strata})


def analyse(table, **settings):
    table.to_csv("table.csv", index=False)
    given = {"time": "months", "event": "status"} | settings
    return run(SurvivalSettings(analysis="survival", table="table.csv", **given))


def test_the_reference_values_of_gbsg2(public_data, study, capsys):
    given = [
        "analyse",
        "analysis=survival",
        f"table={public_data / 'tables/gbsg2.csv'}",
        "time=time",
        "event=cens",
    ]
    assert main(given) == 2
    assert "event_value=" in capsys.readouterr().err
    covariates = "covariates=[age,menostat,tsize,tgrade,pnodes,progrec,estrec]"
    assert main([*given, "event_value=1", "group=horTh", covariates, "out=out"]) == 0
    found = json.loads((study / "out/metrics.json").read_text())
    assert list(found["hazard_ratio"].values()) == pytest.approx([0.7073, 0.5492, 0.9109], abs=1e-4)
    for name, value in {"median_time": 1807, "p_log_rank": 0.003427, "apparent_c_index": 0.6919}.items():
        assert found[name]["value"] == pytest.approx(value, rel=2e-4)


@pytest.mark.parametrize("strata", [None, "site"])
def test_a_cox_model_and_its_checks_are_those_of_lifelines(strata):
    table = cohort(of_site=1).assign(months=lambda rows: rows["months"].round(1))
    outcomes = outcomes_of(table, table["site"] if strata else "all")
    rows = pd.get_dummies(table[["grade", "marker"]], drop_first=True).join(
        outcomes.drop(columns="competing")
    )
    rows["marker"] /= rows["marker"].std()
    terms, fit = (
        ["grade_G2", "grade_G3", "marker"],
        {"duration_col": "time", "event_col": "event", "strata": "stratum"},
    )
    oracle = CoxPHFitter().fit(rows, **fit)
    model = cox_model(outcomes, table[["grade", "marker"]])
    expected = oracle.summary.loc[terms, ["exp(coef)", "exp(coef) lower 95%", "exp(coef) upper 95%", "p"]]
    assert model.terms[["hazard_ratio", "low", "high", "p_wald"]].to_numpy() == pytest.approx(
        expected, abs=1e-3
    )
    gain = oracle.log_likelihood_ - CoxPHFitter().fit(rows.drop(columns=terms[:2]), **fit).log_likelihood_
    assert model.p == pytest.approx(np.exp(-gain), rel=1e-3)  # chi-squared with two degrees of freedom
    if not strata:  # lifelines ranks the times within each stratum
        drift = proportional_hazard_test(oracle, rows, "rank").summary.loc[terms, "p"]
        assert model.terms["p_proportional"].to_numpy() == pytest.approx(drift, abs=0.02)
        expected = multivariate_logrank_test(outcomes["time"], table["grade"], outcomes["event"]).p_value
        assert log_rank(outcomes, table["grade"]) == pytest.approx(expected)


def test_a_stratified_log_rank_test_ignores_a_stratum_that_holds_one_group():
    table = cohort(of_site=1)
    table.loc[table["site"] == "south", "grade"] = "G1"
    north = table[table["site"] == "north"]
    expected = multivariate_logrank_test(
        north["months"], north["grade"], north["status"] == "Recurred"
    ).p_value
    assert log_rank(outcomes_of(table, table["site"]), table["grade"]) == pytest.approx(expected)


def test_an_effect_is_found_and_a_confounder_is_warned_of_and_removed(study):
    table = cohort(300, of_site=1.5)
    plain = analyse(table, value=["stain"])
    assert plain.metrics["p"].value < 0.001 and "strata=site" in plain.warnings[-1]
    within = analyse(table, value=["stain", "marker"], strata=["site"])
    assert within.summary.startswith("stain (per SD") and "is not clearly associated" in within.summary
    assert (
        within.metrics["hazard_ratio/marker"].low < np.exp(0.7) < within.metrics["hazard_ratio/marker"].high
    )
    assert not within.warnings


def test_noise_is_not_found_among_many_values(study):
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(40, 25)).round(4)).add_prefix("x")
    metrics = analyse(cohort(40).join(noise), value=list(noise)).metrics
    assert (
        min(metrics[f"p/{name}"].value for name in noise)
        < 0.05
        < min(metrics[f"q/{name}"].value for name in noise)
    )


def test_out_of_fold_scores_are_compared_within_folds_and_with_twice_the_variance(study):
    table = cohort(90).assign(fold=np.arange(90) % 3)
    usual = analyse(table, value=["marker"], strata=["fold"]).metrics["hazard_ratio"]
    wider = analyse(table.assign(risk=table["marker"]), value=["risk"]).metrics["hazard_ratio"]
    assert wider.value == pytest.approx(usual.value)
    assert np.log(wider.high / wider.low) == pytest.approx(np.sqrt(2) * np.log(usual.high / usual.low))


def test_a_ratio_that_changes_with_time_is_warned_of(study):
    table = cohort(200, effect=0)
    table["months"] = (
        table["months"].where(table["site"] == "north", 30 * (table["months"] / 30) ** 0.25).round(6)
    )
    assert "ratio of site changes with time" in analyse(table, group="site").warnings[0]


def test_slides_are_averaged_and_joined_to_the_clinical_table(study):
    table = cohort(40)
    table.drop(columns="marker").iloc[1:].to_csv("clinical.csv", index=False)
    slides = pd.concat([table[["patient_id"]].assign(marker=table["marker"] + shift) for shift in (-1, 0, 1)])
    settings = {"value": ["marker"], "group": "grade", "order": ["G3", "G1"], "covariates": ["stain"]}
    joined, direct = analyse(slides, patients="clinical.csv", **settings), analyse(table.iloc[1:], **settings)
    assert joined.metrics["hazard_ratio/marker"] == pytest.approx(direct.metrics["hazard_ratio/marker"])
    assert joined.summary.startswith("grade (G1 v G3)")
    assert {each.patient_id for each in joined.excluded} == {
        "P000",
        *table["patient_id"][table["grade"] == "G2"],
    }
    with pytest.raises(UserError, match="rows of patient P000 differ in months"):
        analyse(pd.concat([table, table.head(1).assign(months=1)]))


def test_competing_events_give_the_cumulative_incidence_of_lifelines(study):
    table = cohort(200)
    table.loc[(table["site"] == "south") & (table.index % 2 == 0), "status"] = "Died"
    codes = table["status"].map({"No recurrence": 0, "Recurred": 1, "Died": 2})
    oracle = AalenJohansenFitter().fit(table["months"], codes, 1)
    curve = cumulative_incidence(outcomes_of(table))
    assert curve["share"].to_numpy() == pytest.approx(oracle.cumulative_density_.iloc[:, 0])
    assert curve[["low", "high"]].iloc[100].tolist() == pytest.approx(
        sorted(oracle.confidence_interval_.iloc[100])
    )
    found = analyse(table, group="site", event_value="Recurred", competing_value="Died", horizon=60).metrics
    assert found["event_by_horizon"].value == pytest.approx(oracle.predict(60))
    assert found["p_incidence"].value < 0.05 and "median_time" not in found


def test_sealed_patients_are_left_out_and_a_look_at_them_is_logged(study):
    table = cohort(30)
    Ledger("slides", "id", places={"p000": Assignment(test=True)}).write(study)
    with pytest.raises(UserError, match="may be sealed patient P000"):
        analyse(table)
    assert "P000" not in analyse(table, same_patients=True).patients["patient_id"].tolist()
    marked = table.assign(split=["test"] * 10 + ["train"] * 20)
    counts = [analyse(marked, split=split).metrics["patients"].value for split in ("train", "test", "all")]
    assert counts == [20, 10, 30]
    assert sum(len(ledger.test_scorings) for ledger in read_ledgers(study)) == 2


def test_what_cannot_be_estimated_is_said_so(study):
    table = cohort(40).assign(flat=1, copy=lambda rows: rows["marker"])
    table["spared"] = (table["status"] != "Recurred") & (table["months"] > 20)
    found = analyse(table, group="spared", value=["flat", "copy"], covariates=["marker"])
    tests = next(s.tables["hazard_ratios"] for s in found.sections if "hazard_ratios" in s.tables)
    assert tests["hazard_ratio"].isna().all() and tests["p"].notna().tolist() == [True, False, False]
    assert tests["note"][0] == UNBOUNDED


def test_the_demos_planted_hazard_ratios_are_found(study):
    table = pd.DataFrame(draw_patient(0, index).clinical_row() for index in range(48))
    groups = {"group": "group", "order": ["pure", "adjacent"]}
    found = analyse(table, event="recurrence", **groups, value=["null_marker"], covariates=["grade"])
    assert 3 < found.metrics["hazard_ratio"].low < 30 < found.metrics["hazard_ratio"].high
    assert found.metrics["p/null_marker"].value > 0.05 and found.synthetic
