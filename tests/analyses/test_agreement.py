import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import cohen_kappa_score

from lobule import UserError, api
from lobule.analyses.agreement import AgreementSettings
from lobule.analyses.agreement.run import run
from lobule.evaluation.readers import consensus
from lobule.settings import Consensus
from tests.cohorts import read_csv

WEIGHTS = {"kappa": None, "kappa_linear": "linear", "kappa_quadratic": "quadratic"}


def analysed(table, **settings):
    findings = run(AgreementSettings(analysis="agreement", table=str(table), **settings))
    return {name: metric._asdict() for name, metric in findings.metrics.items()}


def written(table, **settings):
    return json.loads(
        (api.analyse(analysis="agreement", table=table, out="out", **settings) / "metrics.json").read_text()
    )


@pytest.fixture
def wide():
    random = np.random.default_rng(0)
    grades = (random.integers(1, 5, (60, 1)) + random.integers(-1, 2, (60, 4))).clip(1, 4)
    table = pd.DataFrame(grades, columns=["A", "B", "C", "<b>AI"]).astype("Int64")
    table.loc[:9, "B"] = pd.NA
    return table.assign(object_id=range(60), patient_id=np.arange(60) // 3)


def test_the_published_kappas_of_nine_pathologists(study, public_data):
    metrics = analysed(public_data / "tables" / "nottingham_grade_9_readers.csv")
    found = [
        metrics[name]["value"]
        for name in (*(f"{name}/column_1 v column_2" for name in WEIGHTS), "kappa_fleiss")
    ]
    assert found == pytest.approx([0.5212, 0.6101, 0.7156, 0.5225], abs=5e-5)


def test_pairs_agree_with_scikit_learn_and_long_with_wide(study, wide):
    wide.to_csv("wide.csv", index=False)
    wide.melt(["patient_id", "object_id"], var_name="reader", value_name="label").to_csv(
        "long.csv", index=False, sep=";"
    )
    metrics, both = analysed("wide.csv"), wide.dropna().astype(int)
    assert analysed("long.csv") == metrics
    for name, weights in WEIGHTS.items():
        assert metrics[f"{name}/A v B"]["value"] == pytest.approx(
            cohen_kappa_score(both["A"], both["B"], weights=weights)
        )


def test_a_model_is_placed_among_the_readers_without_a_vote(study, wide):
    wide.drop(columns="<b>AI").to_csv("people.csv", index=False)
    wide.to_csv("all.csv", index=False)
    people, metrics = analysed("people.csv"), written("all.csv", model="<b>ai")
    assert "<b>AI" not in Path("out/report.html").read_text()
    assert len(read_csv("out/by_pair.csv")) == 6 * 3 and len(read_csv("out/by_reader.csv")) == 4 * 3
    assert read_csv("out/patients.csv")["reads"].astype(int).sum() == 230
    pairs = [metrics[f"kappa/<b>AI v {name}"]["value"] for name in "ABC"]
    assert metrics["kappa_model"]["value"] == pytest.approx(np.mean(pairs))
    assert metrics["kappa_model_less_people"]["value"] == pytest.approx(
        np.mean(pairs) - people["kappa"]["value"]
    )
    assert people.items() <= metrics.items()
    agreed = read_csv("out/consensus.csv").astype(int).sort_values("object_id")["consensus"]
    assert metrics["kappa/<b>AI"]["value"] == pytest.approx(
        cohen_kappa_score(agreed, wide["<b>AI"].astype(int))
    )


def test_copies_of_a_patients_cases_do_not_narrow_the_interval(study, wide):
    wide.to_csv("once.csv", index=False)
    pd.concat([wide, wide.assign(object_id=range(60, 120))]).to_csv("twice.csv", index=False)
    assert analysed("twice.csv")["kappa_fleiss"] == pytest.approx(analysed("once.csv")["kappa_fleiss"])


@pytest.mark.parametrize(
    ("reads", "median", "mean", "unordered"),
    [
        ([0, 1, 2, -1], 1, 1, -1),
        ([0, 1, 5, -1], 1, 2, -1),
        ([0, 0, 3, 3], 2, 2, -1),
        ([4, 4, 0, 1], 4, 4, 4),
        ([-1] * 4, -1, -1, -1),
    ],
)
def test_consensus_rules(reads, median, mean, unordered):
    found = [consensus(np.array([reads]), 6, rule)[0] for rule in (Consensus.median, Consensus.mean, None)]
    assert found == [median, mean, unordered]


def test_words_are_weighted_only_when_ordered(study):
    (study / "t.csv").write_text("A,B\nlow,Low\nhigh,mid\nmid,mid\nlow,high\n")
    assert "kappa_linear" not in analysed("t.csv")
    expected = cohen_kappa_score([0, 2, 1, 0], [0, 1, 1, 2], weights="linear")
    assert analysed("t.csv", order=["low", "mid", "high"])["kappa_linear"]["value"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A,B\n1,2\n2,ungradable\n", "mixes numbers"),
        ("A\n1\n2\n", "1 readers"),
        ("No,A,B\n7,1,1\n8,2,2\n", "most labels of No"),
        ("1,2,3\n1,2,3\n2,2,3\n", "header"),
    ],
)
def test_unclear_tables_are_refused(study, text, message):
    (study / "t.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        analysed("t.csv")


@pytest.mark.parametrize("slide", ["", "slide_id"])
def test_no_case_is_merged_with_another(study, slide):
    table = pd.DataFrame({"patient_id": list("pppqqr"), "A": [1, 1, 1, 2, 1, 2], "B": [1, 1, 1, 2, 2, 2]})
    table.assign(**{slide: list("abcaba")} if slide else {}).to_csv("t.csv", index=False)
    assert analysed("t.csv")["kappa"]["value"] == pytest.approx(cohen_kappa_score(table["A"], table["B"]))


def test_a_final_grade_changes_no_kappa_and_the_report_says_why(study, wide):
    wide.to_csv("readers.csv", index=False)
    wide.assign(**{"Final grade": wide["A"]}).to_csv("final.csv", index=False)
    assert analysed("final.csv") == analysed("readers.csv")
    summary = run(AgreementSettings(analysis="agreement", table="final.csv")).summary
    assert "Final grade. By its name it is their consensus" in summary
    assert "kappa_model" in analysed("final.csv", model="Final grade")
