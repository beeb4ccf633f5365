import html
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import cohen_kappa_score, roc_auc_score

from lobule.cli.compose import compose_settings
from lobule.cli.main import main
from lobule.commands import evaluate_table, train
from lobule.errors import UserError
from lobule.settings import EvaluateSettings, Settings
from lobule.tabular.model import TabularCard, TabularModel, build_estimator, load_tabular
from lobule.tracking import Tracker
from lobule.training.tabular_data import prepare_table
from tests import cohorts

FOREST = ["model=involution_forest", "model.network.n_estimators=15"]


def lobules(patients=12, each=6):
    random = np.random.default_rng(0)
    level = random.choice([0, 1, 2, 4, 5], patients * each)
    return pd.DataFrame(
        {
            "patient_id": np.repeat([f"P{number:02}" for number in range(patients)], each),
            "object_id": range(patients * each),
            "Acini count": np.round(50 - 9 * level + random.normal(0, 4, len(level))),
            "area": random.lognormal(size=len(level)),
            "level": level,
        }
    )


def prepared(table, *overrides, manifest=None):
    table.to_csv("table.csv", index=False)
    settings = compose_settings(Settings, [*FOREST, "table=table.csv", *overrides])
    return prepare_table(Path("table.csv"), manifest, settings, is_class=True)


def test_a_row_with_no_feature_is_left_out_and_counted(study):
    table = lobules()
    table.loc[3, ["Acini count", "area"]] = np.nan
    data = prepared(table)
    assert (len(data.rows), data.flow[1:]) == (71, [("With no feature", 0, 1), ("Scored", 12, 71)])


def test_a_run_follows_the_cohorts_split_and_leaves_sealed_patients_alone(study):
    cohorts.write_cohort(study, 12, side=32, split=lambda number: "test" if number < 2 else "train")
    main(["split", "cohort=cohort.csv", "out=networks"])
    table = lobules().astype({"area": object})
    table.loc[:11, "area"] = "never parsed"
    table.to_csv("table.csv", index=False)
    command = ["train", *FOREST, "table=table.csv", "cohort=cohort.csv", "final=true", "out=run"]
    assert not main(command)

    assert Path("run/splits.csv").read_text() == Path("networks/splits.csv").read_text()
    rows, metrics = (
        pd.read_csv("run/predictions/out_of_fold.csv"),
        json.loads(Path("run/metrics.json").read_text()),
    )
    assert sorted(rows["object_id"]) == list(range(12, 72))
    for name, weights in (("kappa", None), ("kappa_linear", "linear"), ("kappa_quadratic", "quadratic")):
        expected = cohen_kappa_score(rows["label"], rows["predicted"], labels=range(6), weights=weights)
        assert metrics[name]["low"] < metrics[name]["value"] == pytest.approx(expected)
    by_fold = [roc_auc_score(part["label"] == 5, part["p_5"]) for _, part in rows.groupby("fold")]
    pairs = rows.groupby("fold")["label"].agg(lambda labels: (labels == 5).sum() * (labels != 5).sum())
    assert metrics["auc/5"]["value"] == pytest.approx(np.average(by_fold, weights=pairs))
    assert metrics["f1/3"]["value"] is None

    model, held_out = load_tabular("run/models/fold_0"), rows[rows["fold"] == 0]
    again = model.predict(table.loc[held_out["object_id"], ["area", "Acini count"]])
    assert again["p_5"].tolist() == pytest.approx(held_out["p_5"].tolist())
    assert len(model.card.seen["images"]) == 10 - held_out["patient_id"].nunique()
    assert len(load_tabular("run/models/final").card.seen["patients"]) == 10

    page = html.unescape(Path("run/report.html").read_text())
    for phrase in (
        "(RandomForestClassifier; n_estimators: 15) was trained to predict level",
        "10 patients by 3-fold",
        "A test set of 2 further patients",
        "had never been scored",
        "lobule train experiment=RUN/experiment.yaml",
    ):
        assert phrase in page

    # The same settings, so it finds the run finished.
    assert not main(["train", "experiment=run/experiment.yaml", "out=run"])
    tracker = Tracker(study, next(study.glob("splits/*")).name)
    runs = {run.info.run_name: run for run in tracker.client.search_runs([tracker.experiment])}
    assert len(tracker.client.search_runs([tracker.experiment])) == 5
    assert runs["run"].data.metrics["kappa_linear_low"] == metrics["kappa_linear"]["low"]


def test_test_patients_are_scored_only_when_asked_and_seen_ones_never(study):
    table = lobules().assign(split=["test"] * 24 + [""] * 48)
    table.to_csv("table.csv", index=False)
    assert not main(["train", *FOREST, "table=table.csv", "only_fold=1", "out=run"])

    def evaluate(*overrides):
        return evaluate_table.run(compose_settings(EvaluateSettings, ["run=run", *overrides]))

    out = evaluate("split=test")
    rows, metrics = pd.read_csv(out / "predictions.csv"), json.loads((out / "metrics.json").read_text())
    assert rows["predicted"].astype(str).tolist() == list(
        load_tabular("run/models/fold_1").predict(table[:24])["predicted"]
    )
    assert metrics["accuracy"]["value"] == pytest.approx((rows["predicted"] == table["level"][:24]).mean())
    assert len(json.loads(Path("splits/table/ledger.json").read_text())["test_scorings"]) == 1
    with pytest.raises(UserError, match="needs split=test"):
        evaluate()
    table.drop(columns="split").to_csv("copy.csv", index=False)
    with pytest.raises(UserError, match="may be sealed patient P00"):
        evaluate("table=copy.csv")
    with pytest.raises(UserError, match="was trained on"):
        evaluate("table=copy.csv", "same_patients=true")
    table.drop(columns="split").replace("^P", "Q", regex=True).to_csv("other.csv", index=False)
    assert len(pd.read_csv(evaluate("table=other.csv") / "predictions.csv")) == 72


def test_ranking_within_folds_finds_a_signal_and_nothing_in_shuffled_labels(study):
    random = np.random.default_rng(1)
    table = pd.DataFrame(random.normal(size=(150, 240))).add_prefix("f")
    table["score"] = np.round(45 + 12 * table["f7"] + random.normal(0, 5, 150))
    table["patient_id"], risk = [f"P{n}" for n in range(150)], np.where(table["score"] < 45, "low", "high")
    aucs = []
    for labels in (risk, random.permutation(risk)):
        table.assign(risk=labels).to_csv("table.csv", index=False)
        folder = train.run(
            compose_settings(
                Settings,
                [
                    "model=odx_classifier",
                    "table=table.csv",
                    "model.network.ranker=wilcoxon",
                    "permutations=0",
                ],
            )
        )
        aucs.append(json.loads((folder / "metrics.json").read_text())["auc"]["value"])
    assert aucs[0] > 0.85
    assert abs(aucs[1] - 0.5) < 0.13
    assert "score" not in load_tabular(folder / "models/fold_0").card.features


def test_columns_that_give_the_target_away_are_not_features(study):
    table, random = lobules(), np.random.default_rng(2)
    noisy = (table["level"] + random.integers(-1, 2, len(table))).clip(0, 5)
    leaks = {
        "MES": noisy,
        "Reader 2": noisy,
        "x": table["area"],
        "mean_level": table["level"] + table["area"],
    }
    leaks["binned"] = table["level"] * 10 + random.uniform(0, 9, len(table))
    data = prepared(table.assign(**leaks, vessels=random.integers(0, 6, len(table)), remark="fine"))
    assert list(data.features.values) == ["acini_count", "area", "vessels"]
    assert set(data.features.unused) == {"mes", "reader_2", "x", "mean_level", "binned"}
    assert list(prepared(table.assign(**leaks), "features=[MES]").features.values) == ["mes"]


def test_without_a_manifest_nobody_moves_and_patients_sealed_elsewhere_are_left_out(study):
    before = prepared(lobules(9)).split.repeats[0]
    assert before.items() <= prepared(lobules(12)[::-1]).split.repeats[0].items()
    cohorts.write_cohort(study, 6, side=32, split=lambda number: "" if number else "test")
    main(["split", "cohort=cohort.csv", "out=networks"])
    with pytest.raises(UserError, match="may be sealed patient P00"):
        prepared(lobules())
    data = prepared(lobules().assign(split=[""] * 71 + ["Test"]), "same_patients=true")
    assert set(lobules()["patient_id"]) - set(data.rows["patient_id"]) == {"P00", "P11"}


def test_the_target_may_come_from_the_patients_table_and_be_merged(study):
    risks = ["Low", "intermediate", "high"] * 4
    pd.DataFrame({"Patient": [f"p{n:02}" for n in range(12)], "Risk": risks}).to_csv("p.csv", index=False)
    assert prepared(lobules(), "patients=p.csv", "target=risk").target.classes == [
        "Low",
        "intermediate",
        "high",
    ]
    data = prepared(
        lobules(), "patients=p.csv", "target=risk", "classes={low:low,high:high,intermediate:ignore}"
    )
    assert (data.target.classes, data.rows["label"].value_counts().tolist()) == (["low", "high"], [24, 24])


@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        ({"area": ["1.5"] * 71 + ["1.5x"]}, [], "row 73, column area"),
        ({"level": 3}, [], "two classes"),
        ({"patient_id": "P99"}, [], "P99 is not in"),
        ({"slide_id": "P01"}, [], "gives this slide to patient P01"),
        ({}, ["target=area"], "72 values"),
        ({}, ["target=grade"], "target: table.csv has no column 'grade'"),
        ({}, ["features=[level]"], "is the target"),
    ],
)
def test_mistakes_are_explained(study, change, overrides, message):
    with pytest.raises(UserError, match=message):
        prepared(lobules().assign(**change), *overrides, manifest=cohorts.write_cohort(study, 12, side=32))


def test_only_trusted_types_of_a_known_version_are_loaded(tmp_path):
    card, frame = TabularCard("own", "level", ["area"], ["a", "b"]), pd.DataFrame({"area": [1, 2, 3, 4]})
    description = {"_target_": "sklearn.linear_model.LogisticRegression"}
    model = TabularModel.fit(card, build_estimator(description, 0), frame, np.array([0, 0, 1, 1]))
    model.estimator.extra_ = card
    model.save(tmp_path / "model")
    with pytest.raises(UserError, match="TabularCard"):
        load_tabular(tmp_path / "model")
    loaded = load_tabular(tmp_path / "model", trusted=["lobule.tabular.model.TabularCard"])
    assert loaded.predict(frame)["predicted"].tolist() == ["a", "a", "b", "b"]
    with pytest.raises(UserError, match="lacks area"):
        loaded.predict(frame.add_prefix("other_"))
    (tmp_path / "model/tabular.json").write_text('{"version": 4}')
    with pytest.raises(UserError, match="newer"):
        load_tabular(tmp_path / "model")


def test_torch_is_not_imported():
    modules = "lobule.commands.train, lobule.training.table_learner, lobule.tabular.storage"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_folds_balance_the_target_unless_the_study_has_placed_the_patients(study):
    manifest = cohorts.write_cohort(study, 18, side=32)
    table = lobules(18, 1).assign(level=[1] * 3 + [0] * 15).sample(frac=1, random_state=0)
    for seed in range(5):
        folds = prepared(table, f"split_seed={seed}", manifest=manifest).split.repeats[0]
        assert sorted(folds[f"P0{number}"] for number in range(3)) == ["0", "1", "2"]
    other = table.assign(level=[int(folds[patient] == "0") for patient in table["patient_id"]])
    assert prepared(other, "split_seed=4", manifest=manifest).split.repeats[0] == folds
