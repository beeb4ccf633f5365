"""`lobule compare` on run folders that are written here, so that every count is known."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from lobule import UserError, api
from lobule.cli.main import main
from lobule.commands.compare import _find_runs
from lobule.evaluation import Tallies
from lobule.evaluation.compared_runs import _verdict
from lobule.evaluation.tallies import Truths
from tests.terminal import Terminal

PATIENTS = [f"P{number:02}" for number in range(12)]


def stored(folder, missed, seed=0, patients=PATIENTS, truths=None, tuned_on=0, data="same", **settings):
    """A run of a cell detector that misses about `missed` of each patient's 100 cells, and finds no false ones."""
    misses = missed + np.random.default_rng([seed, *folder.name.encode()]).integers(0, 4, len(patients))
    counts = np.stack([100 - misses, 0 * misses, misses, misses, 100 - misses, 100 + 0 * misses], 1)
    tallies = Tallies(
        np.array(patients), np.full(len(patients), "fold_0"), {"points": np.stack([counts] * 2, 1)}
    )
    tallies.save(folder / "tallies" / "fold_0.npz")
    plan = {
        "task": "points",
        "class_map": {"version": 1, "names": [settings.pop("label", "cell")], "targets": {}},
        "scale": {"mpp": 0.5, "pixels": 1.0},
        "patch": 64,
        "diameters": {},
    }
    tags = {
        "version.lobule": "0.1.0",
        "data_hash": data,
        "split_hash": "s",
        "task": "points",
        "synthetic": "true",
    }
    (folder / "run.json").write_text(
        json.dumps({"version": 1, "id": folder.name, "plan": plan, "tags": tags})
    )
    config = {"out": folder.name, "model": {"name": "cellnet"}, "seed": seed, "lr": 0.1, "match_um": 3.0}
    (folder / "config.yaml").write_text(yaml.safe_dump(config | settings))
    (folder / "metrics.json").write_text("{}")
    if truths is not None:
        Truths(dict.fromkeys(patients, "drawn") | truths, tuned_on).save(folder / "truth.json")
    return misses


def rows(out):
    return pd.read_csv(out / "comparison.csv")


def test_one_seed_each_speaks_of_fitted_models_and_knows_that_fewer_errors_are_better(study, capsys):
    first, second = stored(study / "Müller (1)", 30), stored(study / "007", 10, lr=0.2)
    assert main(["compare", "runs=[Müller (1),007]", "out=out"]) == 0
    said, table = capsys.readouterr().out, rows(study / "out").set_index("metric")
    assert "On 12 patients, 007 is better than Müller (1) in Mean F1 of the classes." in said
    assert "3 or more seeds" in said
    assert table.loc["recall", "difference"] == pytest.approx(np.mean(first - second) / 100)
    assert table.loc["f1_macro", ["p", "p_holm"]].tolist() == [2 / 2**12] * 2
    assert table.loc["recall", "p_holm"] == pytest.approx(4 * 2 / 2**12)
    assert table.loc["count_error", "difference"] < 0
    assert table.loc["count_error", "verdict"] == table.loc["recall", "verdict"] == "second is better"
    assert table.loc["precision", "verdict"] == "within noise"
    assert (study / "out" / "settings.csv").read_text() == "setting,Müller (1),007\nlr,0.1,0.2\n"
    f1 = [(200 - 2 * misses) / (200 - misses) for misses in (first, second)]
    assert pd.read_csv(study / "out" / "patients.csv")["patient_id"][0] == PATIENTS[np.argmax(f1[1] - f1[0])]


def test_three_seeds_each_speak_of_recipes_and_training_noise_can_explain_a_gap(study, capsys):
    for lr, levels in {0.1: (20, 10, 15), 0.2: (10, 18, 14), 0.3: (60, 62, 58)}.items():
        for seed, missed in enumerate(levels):
            stored(study / "sweep" / f"{lr}-{seed}", missed, seed, lr=lr)
    table = rows(api.compare(runs=["sweep"])).query("main")
    assert table[["first", "second", "about", "verdict"]].to_numpy().tolist() == [
        ["cellnet lr=0.1", "cellnet lr=0.2", "recipes", "within noise"],
        ["cellnet lr=0.1", "cellnet lr=0.3", "recipes", "first is better"],
        ["cellnet lr=0.2", "cellnet lr=0.3", "recipes", "first is better"],
    ]
    assert table["p_holm"].min() == pytest.approx(3 * table["p"].min())
    assert "differs by more than noise in 2 of the 3 pairs." in capsys.readouterr().out

    two_each = rows(api.compare(runs=[f"sweep/{lr}-{seed}" for lr in (0.1, 0.2) for seed in (0, 1)])).query(
        "main"
    )
    assert two_each["about"].tolist() == ["fitted models"] * 4
    assert two_each["verdict"].iloc[0] == "second is better"
    api.compare(runs=["sweep/0.1-0", "sweep/0.1-1"])
    assert "is training noise" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("patients", "runs", "verdict"), [(5, 2, "too few"), (6, 2, "first"), (6, 3, "too few")]
)
def test_a_gap_that_no_test_could_confirm_is_not_called_noise(study, capsys, patients, runs, verdict):
    """Six patients reach p = 1/32, which Holm's correction for three pairs lifts above 0.05."""
    names = list("abc"[:runs])
    for number, name in enumerate(names):
        stored(study / name, 10 + 30 * number, patients=PATIENTS[:patients], lr=number)
    assert rows(api.compare(runs=names)).query("main")["verdict"].str.startswith(verdict).all()
    said = capsys.readouterr().out
    assert said.startswith(f"{patients} patients are too few to tell whether") == (verdict == "too few")
    assert "noise" not in said


def test_a_larger_bias_or_slope_is_not_called_better():
    assert {_verdict(name, 0.5, 0.01) for name in ("bias_area/duct", "calibration_slope")} == {"differ"}


def test_a_sweeps_replaced_runs_are_not_compared(study):
    for name in ("a", "b", "a.earlier-1"):
        (study / "sweep" / name).mkdir(parents=True)
        (study / "sweep" / name / "run.json").touch()
    assert [source for source, _ in _find_runs("sweep", study)] == ["sweep/a", "sweep/b"]


def test_dvc_experiments_are_compared_by_name(study, monkeypatch, capsys):
    terminal, misses = Terminal(monkeypatch, capsys), {}
    terminal("lobule init", "rm dvc.yaml", "git add -A && git commit -m first")
    for name, levels in {
        "worse": {"unet": 30},
        "better": {"unet": 10},
        "both": {"imnet": 20, "unet": 5},
    }.items():
        for model, missed in levels.items():
            misses[name, model] = stored(run := Path("results", model), missed, lr=missed, truths={})
            (run / "tallies" / "fold_0.npz").rename(run / "tallies.npz")
        with terminal.dvc() as repo:
            repo.add("results")
            repo.experiments.save(name=name, include_untracked=["results.dvc"])
    terminal("rm -r results")

    def recall(*runs):
        row = rows(api.compare(runs=list(runs))).set_index("metric").loc["recall"]
        return row["first"], row["second"], pytest.approx(100 * row["difference"])

    worse = misses["worse", "unet"]
    assert recall("worse", "better") == ("worse", "better", np.mean(worse - misses["better", "unet"]))
    assert recall("worse", "both:results/imnet")[1:] == (
        "both-imnet",
        np.mean(worse - misses["both", "imnet"]),
    )
    assert recall("both")[:2] == ("both-imnet", "both-unet")
    for wrong in ("missing", "HEAD", "both:results/other", "../nowhere"):
        with pytest.raises(UserError, match=f"{wrong} is neither.*dvc exp list"):
            api.compare(runs=["worse", wrong])
    terminal("rm -rf .dvc/cache")
    with pytest.raises(UserError, match="DVC can't get the files of worse"):
        api.compare(runs=["worse", "better"])


def test_copies_of_a_run_are_not_seeds(study):
    stored(study / "a", 20), stored(study / "b", 10, lr=0.2)
    assert set(rows(api.compare(runs=["a", "b"] * 3))["about"]) == {"fitted models"}


def test_only_shared_patients_with_the_same_annotations_are_paired(study, capsys):
    first = stored(study / "a", 30, truths={})
    others = [name.lower() for name in PATIENTS[1:]]
    second = stored(study / "b", 10, patients=others, truths={"p01": "redrawn"}, tuned_on=11, data="other")
    out = api.compare(runs=["a", "b"], metric="recall/cell")
    assert rows(out)["difference"][0] == pytest.approx(np.mean(first[2:] - second[1:]) / 100)
    assert pd.read_csv(out / "excluded.csv").to_numpy().tolist() == [
        ["P00", "not scored by b"],
        ["P01", "scored against different annotations"],
    ]
    for text in (capsys.readouterr().out, (out / "report.html").read_text()):
        assert "Optimistic: the settings of b were tuned on 11 patients" in text


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"data": "other"}, "12 scored against different annotations.*train a, b again"),
        ({"patients": ["X", "Y"]}, "two patients in common"),
        ({"match_um": 6.0}, r"differ in match_um \(3.0 and 6.0\)"),
        ({"label": "mitosis"}, "differ in classes"),
    ],
)
def test_runs_that_cannot_be_paired_are_refused(study, other, message):
    stored(study / "a", 30), stored(study / "b", 10, **other)
    with pytest.raises(UserError, match=message):
        api.compare(runs=["a", "b"])


def test_mistakes_are_named(study):
    for name in ("a", "b", "unfinished", "damaged"):
        stored(study / name, 30)
    (study / "unfinished" / "metrics.json").unlink()
    (study / "damaged" / "tallies" / "fold_0.npz").write_bytes(b"PK\x03\x04")
    (study / "patients.csv").write_text("mine")
    for settings, message in [
        ({"runs": ["a"]}, "from 2 to"),
        ({"runs": ["a", "missing"]}, "missing is neither"),
        ({"runs": ["a", "0" * 32]}, "MLflow has no run"),
        ({"runs": ["a", "unfinished"]}, "hasn't finished"),
        ({"runs": ["a", "damaged"]}, "damaged is incomplete"),
        ({"runs": ["a", "b"], "metric": "dice"}, "no 'dice'. Choose from: f1_macro"),
        ({"runs": ["a", "b"], "out": "."}, "patients.csv"),
    ]:
        with pytest.raises(UserError, match=message):
            api.compare(**settings)


def test_tabular_runs_on_other_features_are_paired(study):
    random, levels = np.random.default_rng(0), np.arange(24) % 2
    columns = {"telling": levels + random.normal(0, 0.3, 24), "idle": random.normal(size=24)}
    pd.DataFrame({"patient_id": range(24), "level": levels, **columns}).to_csv("table.csv", index=False)
    forest = "model=involution_forest", "model.network.n_estimators=5", "table=table.csv", "folds=2"
    runs = [api.train(*forest, features=[name], out=name) for name in columns]
    first = rows(api.compare(runs=runs)).iloc[0]
    aucs = [json.loads((run / "metrics.json").read_text())["auc"]["value"] for run in runs]
    assert [first["first_value"], first["second_value"]] == pytest.approx(aucs)
    assert first["verdict"] == "first is better"


def test_comparing_needs_no_torch():
    code = "import sys, lobule.commands.compare, lobule.tasks.segmentation; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
