import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
import torch
import yaml
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import accuracy_score
from torch import nn

from lobule import api
from lobule.cli.compose import compose_settings
from lobule.cli.main import main
from lobule.cohort.identifiers import match_key
from lobule.cohort.inventory import Inventory
from lobule.commands.train import open_learner
from lobule.errors import UserError
from lobule.files import digest
from lobule.settings.tuning import TuneSettings
from lobule.study import shipped
from lobule.tracking import Tracker
from lobule.training.tuning import trials as ledger
from lobule.training.tuning.running import prepare_launch
from lobule.training.tuning.search import Search, defaults_in, space_of, with_values
from lobule.training.tuning.storage import JOURNAL, open_storage
from tests.cohorts import read_csv, write_cohort
from tests.services.daemons import wait_until

ONE_WORKER = ["launcher.jobs=1", "launcher.threads=1"]
NETWORK = ["model=small", "cohort=cohort.csv", "folds=2", *ONE_WORKER]
FOREST = ["model=involution_forest", "table=table.csv", "model.network.n_estimators=5", *ONE_WORKER]


class Small(nn.Conv2d):
    """`fault` is what befalls its training. `once` is a kill in the second fold that isn't repeated."""

    def __init__(self, outputs, fault="none"):
        super().__init__(3, outputs, 1)
        self.fault = fault
        # It starts by finding nothing, so a low learning rate shows within a few steps.
        nn.init.zeros_(self.weight)
        self.bias.data = 2.0 * (torch.arange(outputs) == 0)

    def forward(self, image):
        if self.training:
            with Path("steps.log").open("a") as log:
                log.write("x")
            if self.fault == "kill" or (self.fault == "once" and Path("steps.log").stat().st_size == 16):
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "memory":
                raise MemoryError("no more")
        return super().forward(image) * (np.nan if self.fault == "diverge" else 1)


class Pretrained(Small):
    def __init__(self, outputs, fault, encoder):
        super().__init__(outputs, fault)
        self.encoder = encoder

    def load_pretrained(self):
        if self.encoder == "gone":
            raise UserError("Can't load weights.")
        Path(f"{self.encoder}.fetched").touch()


def write_network_study(folder, **columns):
    write_cohort(folder, 6, side=64, **columns)
    model = {"name": "small", "network": {"_target_": "tests.training.test_tune.Small", "fault": "none"}}
    content = yaml.safe_dump({"model": model, "patch": 64, "batch_size": 2, "steps": 10, "lr": 0.05})
    (folder / "conf/model").mkdir(parents=True)
    (folder / "conf/model/small.yaml").write_text(f"# @package _global_\n{content}")


def write_table_study(folder):
    random = np.random.default_rng(0)
    level = random.choice([0, 1], 90)
    features = {name: level + random.normal(0, 1, 90) for name in "abc"}
    table = pd.DataFrame({"patient_id": np.repeat(list("ABCDEFGHI"), 10), **features, "level": level}).round(
        3
    )
    table.to_csv(folder / "table.csv", index=False)
    return table


def value_of(run, metric):
    return json.loads((Path(run) / "metrics.json").read_text())[metric]["value"]


def tracked_trials(root):
    tracker = Tracker(root, next((root / "splits").iterdir()).name)
    runs = tracker.client.search_runs([tracker.experiment], "attributes.run_name LIKE 'trial_%'")
    return tracker.client, sorted(runs, key=lambda run: int(run.info.run_name.removeprefix("trial_")))


def fingerprints_of(root, patients):
    cohort_id = json.loads(next(root.glob("splits/*/ledger.json")).read_text())["cohort_id"]
    return sorted(digest(cohort_id, match_key(patient)) for patient in patients)


def started(*arguments):
    return subprocess.Popen([sys.executable, "-m", "lobule", "tune", *arguments])


def test_a_search_prunes_spares_the_sealed_and_leaves_an_experiment_that_gives_its_score(
    study, monkeypatch, capsys
):
    write_network_study(study, split=lambda number: "test" if number > 3 else "train")
    case = Inventory.case

    def noted(inventory, entry):
        (study / f"{entry.patient_id}.read").touch()
        return case(inventory, entry)

    monkeypatch.setattr(Inventory, "case", noted)
    assert not main(["tune", *NETWORK, "trials=8", "weight_decay=0.02", "out=search"])
    assert "Optimistic" in capsys.readouterr().out
    open_patients = ["P00", "P01", "P02", "P03"]
    for pattern in ("*.read", "tiles/*/*/*.arrow"):
        assert sorted(path.stem for path in study.glob(pattern)) == open_patients

    trials, best = pd.read_csv("search/trials.csv"), yaml.safe_load(Path("search/best.yaml").read_text())
    assert (trials.loc[0, "outcome"], trials.loc[0, "lr"]) == ("complete (defaults)", 0.05)
    assert "weight_decay" not in trials and trials["lr"].nunique() == 8
    assert trials["steps"].min() < 10 and trials["steps"].sum() == Path("steps.log").stat().st_size
    assert best["tuned_on"] == fingerprints_of(study, open_patients)
    assert not [*study.glob("search/.running/*"), *study.glob("search/**/*.onnx")]

    client, children = tracked_trials(study)
    assert [float(run.data.params["lr"]) for run in children] == pytest.approx(list(trials["lr"]))
    (parent,) = {run.data.tags["mlflow.parentRunId"] for run in children}
    assert client.get_run(parent).data.metrics == {
        "optimistic_dice": pytest.approx(trials["optimistic_dice"].max())
    }
    assert {Path(file.path).stem for file in client.list_artifacts(parent, "figures")} == {
        "history",
        "importance",
    }

    assert not main(["train", "experiment=search/best.yaml", "out=best", *ONE_WORKER])
    assert value_of("best", "dice") == pytest.approx(trials["optimistic_dice"].max(), abs=1e-3)
    assert "tuned on 4 patients" in Path("best/report.html").read_text()


def test_trials_that_diverge_run_out_of_memory_or_are_killed_fail_alone(study):
    write_network_study(study)
    faults = "search.model.network.fault=[diverge,memory,kill]"
    trials = read_csv(api.tune(*NETWORK, faults, trials=7, steps=1) / "trials.csv")
    errors = trials.groupby("model.network.fault")["error"].first()
    assert (
        "diverged" in errors["diverge"] and "MemoryError" in errors["memory"] and "killed" in errors["kill"]
    )
    assert list(trials["outcome"]) == ["complete (defaults)", *["failed"] * 6]
    assert {run.info.status for run in tracked_trials(study)[1]} == {"FINISHED", "FAILED", "KILLED"}


def test_a_killed_trial_carries_on_from_its_checkpoint_to_the_same_score(study):
    write_network_study(study)
    killed = pd.read_csv(
        api.tune(*NETWORK, "model.network.fault=once", trials=1, checkpoint_minutes=0) / "trials.csv"
    )
    assert Path("steps.log").stat().st_size == 21
    whole = pd.read_csv(api.tune(*NETWORK, trials=1, prune=False) / "trials.csv")
    assert list(killed["trial"]) == [1]
    assert killed.loc[0, "optimistic_dice"] == whole.loc[0, "optimistic_dice"] > 0


def test_a_search_in_which_nothing_works_says_why_and_stops(study):
    write_network_study(study)
    with pytest.raises(UserError, match=r"None of 5 trials.*MemoryError"):
        api.tune(*NETWORK, "model.network.fault=memory", trials=50)


def test_a_tabular_search_scores_as_scikit_learn_does_and_resumes(study, capsys):
    table, command = write_table_study(study), ["tune", *FOREST, "metric=accuracy", "out=search"]
    assert not main([*command, "trials=3"])
    before = read_csv("search/trials.csv")
    with Path("search", JOURNAL).open("a") as journal:
        journal.write('{"op_code": 5, "cut short by a full di')
    assert not main([*command, "trials=6"])
    trials = read_csv("search/trials.csv")
    assert len(trials) == len(tracked_trials(study)[1]) == 6 and trials[:3].equals(before)

    (study / "conf/experiment").mkdir(parents=True)
    (study / "conf/experiment/won.yaml").write_text(Path("search/best.yaml").read_text())
    run = api.train(experiment="won")
    folds, predicted = (
        table["patient_id"].map(pd.read_csv(run / "splits.csv", index_col=0)["fold"]),
        table["level"] * 0,
    )
    for fold in range(3):
        training, forest = table[folds != fold], RandomForestClassifier(5, random_state=0)
        forest.fit(training[list("abc")], training["level"])
        predicted[folds == fold] = forest.predict(table.loc[folds == fold, list("abc")])
    scores = pd.read_csv("search/trials.csv")["optimistic_accuracy"]
    assert scores[0] == pytest.approx(accuracy_score(table["level"], predicted))
    assert value_of(run, "accuracy") == pytest.approx(scores.max())

    table.assign(a=table["a"] + 1).to_csv("table.csv", index=False)
    assert main([*command, "trials=6"]) == 2
    assert "other data, settings or ranges" in capsys.readouterr().err
    assert not main([*command, "minutes=0.00001", "overwrite=true"])
    assert len(read_csv("search/trials.csv")) == 1


def test_a_metric_of_which_less_is_better_is_minimised(study):
    write_table_study(study)
    search = api.tune(*FOREST, trials=4, metric="calibration_error", prune=False)
    scores = pd.read_csv(search / "trials.csv")["optimistic_calibration_error"]
    assert f"Trial {scores.idxmin()} is the best" in (search / "best.yaml").read_text()


def network_search(*overrides):
    settings = compose_settings(TuneSettings, [*NETWORK, *overrides])
    return Search.of(open_learner(settings.training), settings, in_database=False)


def test_where_no_fold_has_an_auc_a_search_takes_the_next_metric(study):
    table = write_table_study(study)
    table.assign(level=table["patient_id"].map(ord) % 2)[:40].to_csv("table.csv", index=False)
    trials = pd.read_csv(api.tune(*FOREST, split_by="patient", trials=1) / "trials.csv")
    assert trials["optimistic_kappa"].notna().all()
    with pytest.raises(UserError, match="no fold holds out more than one class"):
        api.tune(*FOREST, split_by="patient", metric="auc")


@pytest.mark.parametrize(("split", "metric"), [("split_by=patient", "f1"), ("folds=2", "auc")])
def test_a_classifiers_default_metric_is_defined_on_its_folds(study, split, metric):
    write_network_study(study, label=lambda number: "ab"[number % 2])
    assert network_search("model.task=classification", "labels=images", split).metric == metric


def test_for_slurm_every_encoder_of_a_search_is_fetched_beforehand(study, capsys):
    write_network_study(study)
    network = f"model.network._target_={__name__}.Pretrained", "+model.network.encoder=a"
    search = network_search(*network, "search.model.network.encoder=[b,gone,c]", "launcher=slurm")
    prepare_launch(search, 3)
    assert sorted(path.stem for path in study.glob("*.fetched")) == ["a", "b", "c"]
    assert "encoder=gone will fail" in capsys.readouterr().out


def test_two_commands_share_a_search_and_one_finishes_it_when_the_other_is_killed(study):
    write_table_study(study)
    command = [*FOREST, "trials=12", "out=search"]
    with started(*command) as first:
        wait_until(lambda: any(study.glob("search/.running/*/lock")) or first.poll() is not None)
        first.kill()
    with started(*command) as second:
        assert not main(["tune", *command])
    assert not second.returncode
    trials = read_csv("search/trials.csv")
    assert len(trials) == 12 and set(trials["outcome"]) <= {"complete (defaults)", "complete", "pruned"}
    names = [run.info.run_name for run in tracked_trials(study)[1]]
    assert len(set(names)) == len(names) >= 12


def test_a_trial_of_another_machine_is_recovered_only_once_it_is_silent(study):
    write_table_study(study)
    settings = compose_settings(TuneSettings, FOREST)
    search = Search.of(open_learner(settings.training), settings, in_database=False)
    search.claim_folder()
    stored = search.open()
    for silence in (ledger.HEARTBEAT_SECONDS, ledger.SILENT_SECONDS + 1):
        trial = stored.ask()
        trial.suggest_int("model.network.min_samples_leaf", 3, 3)
        trial.set_user_attr("alive", time.time() - silence)
    ledger.recover(search, stored)
    assert [trial.state.name for trial in stored.trials] == ["RUNNING", "FAIL", "WAITING"]
    assert stored.ask().suggest_int("model.network.min_samples_leaf", 1, 20) == 3


def test_a_nested_search_is_blind_to_the_fold_that_scores_it(study):
    table = write_table_study(study)
    run = api.tune(*FOREST, trials=3, nested=True, final=True)
    folds, winners = read_csv(run / "splits.csv"), read_csv(run / "tables/winners.csv").set_index("fold")
    assert list(winners.index) == ["fold_0", "fold_1", "fold_2", "final"] and (run / "models/final").is_dir()
    held_out = table["patient_id"].isin(folds.loc[folds["fold"] == "0", "patient_id"])
    search = run.parent / winners.loc["fold_0", "search"]
    tuned_on = yaml.safe_load((search / "best.yaml").read_text())["tuned_on"]
    assert tuned_on == fingerprints_of(study, set(table.loc[~held_out, "patient_id"]))
    alone = api.train(experiment=str(search / "best.yaml"), only_fold="0")
    assert read_csv(alone / "predictions/fold_0.csv").equals(read_csv(run / "predictions/fold_0.csv"))

    table.loc[held_out, list("abc")] *= -1
    table.to_csv("table.csv", index=False)
    again = api.tune(*FOREST, trials=3, nested=True, only_fold="0")
    other = again.parent / read_csv(again / "tables/winners.csv").loc[0, "search"]
    assert other != search and read_csv(other / "trials.csv").equals(read_csv(search / "trials.csv"))


def test_a_nested_run_of_a_network_is_an_ordinary_run(study):
    write_network_study(study)
    nested, default = api.tune(*NETWORK, trials=1, nested=True), api.train(*NETWORK)
    # With one trial the defaults win everywhere.
    assert value_of(nested, "dice") == value_of(default, "dice")
    page = (api.compare(runs=[default, nested]) / "report.html").read_text()
    assert "nested" in page and "Optimistic" not in page + (nested / "report.html").read_text()
    assert api.tune(*ONE_WORKER, experiment=str(nested / "experiment.yaml")) == nested
    (stored,) = optuna.get_all_study_summaries(open_storage(next(study.glob("runs/*/tune-*")), False))
    assert stored.n_trials == 1


@pytest.mark.parametrize("path", sorted(shipped("conf").glob("model/*.yaml")), ids=lambda path: path.stem)
def test_every_model_has_a_space_of_its_own_settings(study, path):
    settings = compose_settings(TuneSettings, [f"model={path.stem}", "cohort=c.csv"])
    space = space_of(settings)
    if settings.model.task == "tabular":
        assert all(key.startswith("model.network.") for key in space)
    else:
        defaults = defaults_in(space, settings.training)
        assert defaults.keys() == space.keys()
        assert with_values(settings.training, defaults) == settings.training


def test_the_command_line_fixes_changes_and_drops_ranges(study):
    overrides = ["lr=0.1", "augment={stain:0}", "search.augment.blur=null", "search.batch_size=[4,8]"]
    space = space_of(
        compose_settings(TuneSettings, ["search=general", *overrides, "search.passes=within 2x"])
    )
    assert {key: str(span) for key, span in space.items()} == {
        "augment.scale": "0 to 0.4",
        "batch_size": "4, 8",
        "passes": "12.5 to 50 log",
        "weight_decay": "0.0001 to 0.3 log",
    }
    frozen = compose_settings(TuneSettings, ["model=classifier", "model.network.frozen=true"])
    assert list(space_of(frozen)) == ["lr", "weight_decay"]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("trials=0", "from 1 to"),
        ("search.lr=high", "can't read 'high'"),
        ("search.lr=0 to 1 log", "start above 0"),
        ("search.scale=1 to 2", "only these can be searched"),
        ("search.augment.stain=0 to 3", "augment.stain=3.0 is out of range"),
        ("search.optimizer=[adamw,lion]", "search.optimizer"),
        ("experiment=nowhere/best.yaml", "there is no file"),
        ("storage=optuna.db", "give a URI"),
    ],
)
def test_mistakes_are_named_before_any_work(study, capsys, override, words):
    assert main(["tune", "cohort=c.csv", override]) == 2
    assert words in capsys.readouterr().err
