import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from lobule.analyses.groups import GroupsSettings
from lobule.analyses.groups.run import run
from lobule.cli.main import main
from lobule.errors import UserError


@pytest.fixture
def slides(study):
    patient = np.repeat(np.arange(24), 2)
    return pd.DataFrame(
        {
            "Patient ID": [f"P{number:02}" for number in patient],
            "CD8+ %": np.random.default_rng(0).normal(size=48).round(2) + 2 * (patient % 2),
            "Diagnosis": np.array(["pure", "adjacent"])[patient % 2],
        }
    )


def analyse(table, **settings):
    table.to_csv("slides.csv", index=False)
    given = {"value": ["cd8+ %"], "group": "diagnosis", "resamples": 5} | settings
    return run(GroupsSettings(analysis="groups", table="slides.csv", **given))


def tables(findings):
    return {name: table for section in findings.sections for name, table in section.tables.items()}


def test_figure_6_of_the_paper(public_data, study):
    table = public_data / "tables" / "unmask_figure6.csv"
    given = [f"table={table}", "value=[DCIS-MS,LP]", "group=Group", "patient=Case", "out=out"]
    assert main(["analyse", "analysis=groups", *given]) == 0
    found = {
        name: each["value"] for name, each in json.loads((study / "out/metrics.json").read_text()).items()
    }
    published = {"p_slide": 4.089e-09, "p_patient": 1.285e-06, "p_slide/LP": 6.122e-06, "cohens_d": -1.570}
    for name, value in (
        published | {"cohens_d/LP": 0.885, "patients": 48, "one_slide_significant": 1}
    ).items():
        assert found[name] == pytest.approx(value, rel=5e-4), name
    assert len(pd.read_csv("out/patients.csv")) == 48


def test_spellings_and_row_order_change_nothing_and_order_sets_the_sign(slides):
    plain = analyse(slides).metrics
    messy = slides.copy()
    messy.loc[::2, "Patient ID"] = messy["Patient ID"].str.lower()
    messy.loc[::3, "Diagnosis"] = messy["Diagnosis"].str.upper() + " "
    assert analyse(messy.iloc[::-1]).metrics == plain
    assert analyse(slides, order=["Pure", "adjacent"]).metrics["cohens_d"].value == pytest.approx(
        -plain["cohens_d"].value
    )


def test_rows_without_a_value_or_a_group_are_listed(slides):
    slides.loc[0, "CD8+ %"] = np.nan
    slides.loc[[2, 3], "Diagnosis"] = "NA"
    found = analyse(slides)
    assert sorted(found.excluded) == [
        ("P00", "row 2", "no CD8+ %"),
        ("P01", "row 4", "not compared: no Diagnosis"),
        ("P01", "row 5", "not compared: no Diagnosis"),
    ]
    assert (found.metrics["patients"].value, found.metrics["slides"].value) == (23, 45)


def test_three_groups_strata_and_covariates_from_a_clinical_table(slides):
    number = np.arange(24)
    clinical = {
        "Case": [f"p{n:02}" for n in number],
        "Grade": number % 3 + 1,
        "ER": np.where(number < 12, "+", "-"),
    }
    pd.DataFrame(clinical).assign(Age=np.where(number, 40 + number * 7 % 24, np.nan)).to_csv(
        "p.csv", index=False
    )
    means = slides.groupby("Patient ID")["CD8+ %"].mean().round(9)
    found = analyse(slides, group="Grade", patients="p.csv", covariates=["age"])
    assert found.metrics["p_patient"].value == pytest.approx(
        stats.kruskal(*(means[i::3] for i in range(3))).pvalue
    )
    assert found.metrics["cohens_d"].value is None
    assert tables(found)["pairs"][["first", "second"]].to_numpy().tolist() == [
        ["1", "2"],
        ["1", "3"],
        ["2", "3"],
    ]

    found = analyse(slides, patients="p.csv", strata=["ER"], covariates=["Age", "ER"])
    positive = tables(found)["strata"].set_index("level").loc["+"]
    assert positive["p_patient"] == pytest.approx(stats.mannwhitneyu(means[:12:2], means[1:12:2]).pvalue)
    assert found.metrics["p_logistic"].value < 0.01 > found.metrics["p_stratified/er"].value
    assert found.excluded == [("P00", "", "left out of the logistic model alone: no age")]


def test_it_warns_only_of_a_site_that_tracks_the_groups(slides):
    found = analyse(slides.assign(Scanner=slides["Diagnosis"].str[0], Site=np.repeat(["x", "y"], 24)))
    (warning,) = found.warnings
    assert "Scanner tracks the groups" in warning and "but Scanner tracks the groups" in found.summary


def test_a_patient_in_both_groups_is_refused_unless_paired(slides):
    slides["Diagnosis"] = ["before", "after"] * 24
    with pytest.raises(UserError, match=r"P00.*more than one group.*paired=true"):
        analyse(slides)
    found = analyse(slides.iloc[:-1], paired=True)
    change = slides["CD8+ %"].diff()[1:-1:2]
    assert found.metrics["p_patient"].value == pytest.approx(stats.wilcoxon(change).pvalue, abs=0.02)
    assert found.excluded == [("P23", "", "has rows in only one group")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"value": ["CD4"]}, r"no column 'CD4'.*CD8\+ %"),
        ({"value": ["Diagnosis"]}, "row 2, column Diagnosis"),
        ({"group": "CD8+ %"}, "column of categories"),
        ({"order": ["pure", "invasive"]}, "nobody is in the group invasive"),
        ({"order": ["pure"]}, "needs two groups"),
        ({"covariates": ["age"]}, "mixes numbers with '45 y'"),
        ({"patient": "donor"}, "no column donor"),
        ({"resamples": 0}, "resamples from 1"),
    ],
)
def test_mistakes_are_named(slides, settings, message):
    with pytest.raises(UserError, match=message):
        analyse(slides.assign(age=["45 y", *["50"] * 47]), **settings)


def test_the_clinical_tables_ids_are_named_and_a_bound_is_no_category(slides):
    clinical = slides.drop_duplicates("Patient ID").rename(columns={"Patient ID": "Kennung"})
    clinical = clinical[["Kennung", "Diagnosis"]].assign(Ki67=[">50", *["10,5", "20"] * 11, "5"])
    clinical.to_csv("clinical.csv", index=False)
    measured, given = (
        slides.drop(columns="Diagnosis"),
        {"patients": "clinical.csv", "patient_column": "Kennung"},
    )
    assert analyse(measured, **given).metrics == analyse(slides).metrics
    for use in ("covariates", "value"):
        with pytest.raises(UserError, match=rf"{use}: 'ki67' mixes numbers with '>50' \(patient P00\)"):
            analyse(measured, **given, **{use: ["Ki67"]})
    with pytest.raises(UserError, match="patient_column names a column of the clinical table"):
        analyse(slides, patient_column="Kennung")


def test_a_difference_that_only_the_site_makes_is_tested_within_sites_unasked(slides):
    patient = np.repeat(np.arange(24), 2)
    site = (patient % 2) ^ (patient >= 20)
    found = analyse(
        slides.assign(**{"CD8+ %": slides["CD8+ %"] - 2 * (patient % 2) + 5 * site, "site": site})
    )
    within = found.metrics["p_stratified/site"].value
    assert found.metrics["p_patient"].value < 0.05 < within
    assert found.summary.endswith(f"but site tracks the groups, and within it p = {within:.2g}.")
    assert "strata=" not in found.warnings[0]


def test_the_finding_is_one_sentence_or_says_that_the_patients_are_too_few(slides):
    assert analyse(slides).summary.startswith("CD8+ % is higher in adjacent than in pure (means 2.")
    assert "does not differ clearly" in analyse(slides.assign(Diagnosis=np.repeat(["a", "b"], 24))).summary
    assert (
        "too few to tell whether the groups differ (3 in adjacent and 3 in pure)"
        in analyse(slides[:12]).summary
    )
