import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as formulas
from scipy import stats
from statsmodels.stats.multitest import multipletests

from lobule.analyses.statistics import (
    compare_groups,
    correlation,
    false_discovery,
    rank_test,
    signed_rank_test,
)
from lobule.analyses.statistics.confounding import Batches, is_confounded
from lobule.analyses.statistics.significance import logistic_model, stratified_rank_test


def clustered(seed, patients=16, slides=5, shift=0.0):
    """Slides are far more alike within a patient than between patients."""
    rng = np.random.default_rng(seed)
    patient = np.repeat(np.arange(patients), slides)
    value = rng.normal(size=patients)[patient] + rng.normal(0, 0.2, len(patient)) + shift * (patient % 2)
    return pd.DataFrame({"patient": patient, "group": np.array(["a", "b"])[patient % 2], "value": value})


def test_the_patient_test_keeps_its_level_where_the_slide_test_does_not():
    table = clustered(0).join(pd.DataFrame({f"v{seed}": clustered(seed)["value"] for seed in range(100)}))
    found = compare_groups(table, [f"v{seed}" for seed in range(100)], "group", "patient")
    assert (found["p_patient"] < 0.05).mean() <= 0.08
    assert (found["p_slide"] < 0.05).mean() > 0.25
    assert ((found["cohens_d_low"] < 0) & (found["cohens_d_high"] > 0)).mean() >= 0.92
    assert found["q_patient"].min() > 0.05


def test_cohens_d_and_its_interval_match_a_plain_jackknife():
    def d(rows):
        a, b = (rows["value"][rows["group"] == name] for name in "ab")
        return stats.ttest_ind(b, a).statistic * np.sqrt(1 / len(a) + 1 / len(b))

    table = clustered(1, shift=1).iloc[3:]
    found = compare_groups(table.sample(frac=1, random_state=0), ["value"], "group", "patient").iloc[0]
    without = [d(table[table["patient"] != patient]) for patient in range(16)]
    assert found["cohens_d"] == pytest.approx(d(table))
    assert found["cohens_d_high"] - d(table) == pytest.approx(
        stats.t.ppf(0.975, 14) * np.sqrt(15 * np.var(without))
    )


def test_what_cannot_be_tested_is_missing_and_does_not_count_as_a_test():
    table = clustered(2).assign(
        empty=np.nan, constant=0.1, one_sided=lambda t: t["value"].where(t["group"] == "a")
    )
    found = compare_groups(table, ["empty", "one_sided", "constant"], "group", "patient")
    assert found["p_patient"].tolist() == pytest.approx([np.nan, np.nan, 1], nan_ok=True)
    assert found["cohens_d"].isna().all()
    p = np.array([0.01, np.nan, 0.04, 0.5])
    assert false_discovery(p)[[0, 2, 3]] == pytest.approx(multipletests(p[[0, 2, 3]], method="fdr_bh")[1])


def test_small_samples_get_exact_p_values():
    assert rank_test([np.arange(3), np.arange(3) + 5]) == pytest.approx(2 / 20)
    assert correlation([1, 2, 3, 4], [2, 3, 5, 9]) == pytest.approx((1, 2 / 24))
    tied = [1, 1, -1, 2, 2, 3, -4, 5]
    assert signed_rank_test([*tied, 0, np.nan]) == pytest.approx(
        stats.wilcoxon(tied, method=stats.PermutationMethod()).pvalue
    )


def test_a_site_effect_vanishes_within_strata():
    rng = np.random.default_rng(0)
    site = pd.Series(np.repeat([0, 1], 40))
    second = pd.Series(np.tile(np.arange(40), 2) < np.repeat([8, 32], 40))
    values = pd.Series(rng.normal(size=80) + 4 * site)
    assert is_confounded(site, second) and is_confounded(site, values)
    assert not is_confounded(site, pd.Series(["a", "b"] * 40))
    assert is_confounded(pd.Series(list("xxxyyy")), pd.Series(list("aaabbb")))
    assert list(Batches(pd.DataFrame({"scanner": site, "batch": np.arange(80) % 4})).strata(second)) == list(
        site
    )
    assert (
        rank_test([values[second], values[~second]])
        < 0.001
        < 0.1
        < stratified_rank_test(values, second, site)
    )
    plain = stats.mannwhitneyu(values[second], values[~second], use_continuity=False).pvalue
    assert stratified_rank_test(values, second, site * 0) == pytest.approx(plain)


def test_the_logistic_model_matches_a_formula_fit():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(5, 3, 90), "er": rng.choice(["neg", "pos"], 90)})
    table["y"] = (rng.logistic(size=90) < (table["x"] - 5) / 3).astype(int)
    table.loc[0, "x"] = np.nan
    found = logistic_model(table["y"], table[["x", "er"]]).set_index("term")
    full, reduced = (formulas.logit(f"y ~ {terms}", table.dropna()).fit(disp=0) for terms in ("x + er", "er"))
    assert found.loc["x", "patients"] == 89
    assert found.loc["x", "odds_ratio"] == pytest.approx(np.exp(full.params["x"] * table["x"].std()))
    assert found.loc["er=pos", "p_wald"] == pytest.approx(full.pvalues["er[T.pos]"], rel=1e-3)
    assert found.loc["x", "p_likelihood_ratio"] == pytest.approx(
        stats.chi2.sf(2 * (full.llf - reduced.llf), 1)
    )


def test_separated_groups_and_redundant_terms_get_no_odds_ratio():
    x = pd.Series(np.arange(20.0))
    found = logistic_model(x > 9, pd.DataFrame({"x": x, "noise": x % 3, "same": 1.0})).set_index("term")
    assert found["odds_ratio"].isna().all()
    assert found["p_likelihood_ratio"].notna().tolist() == [True, False, False]
    assert "separated" in found.loc["x", "note"]
    assert "constant" in found.loc["same", "note"]


def test_the_odds_ratio_of_yes_against_no_is_the_same_however_it_is_written():
    exposed = pd.Series(np.repeat([1.0, 1.0, 0.0, 0.0], [30, 10, 15, 45]), name="er")
    outcome = pd.Series(np.repeat([1, 0, 1, 0], [30, 10, 15, 45]))
    spellings = {"1 v 0": exposed, "2 v 1": exposed + 1, "yes v no": exposed.map({1: "yes", 0: "no"})}
    for unit, column in spellings.items():
        found = logistic_model(outcome, column.to_frame()).iloc[0]
        assert (found["unit"], found["odds_ratio"]) == (unit, pytest.approx(30 * 45 / (10 * 15)))
