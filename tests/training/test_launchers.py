"""Folds in other processes, and what happens when something dies."""

import errno
import json
import os
import signal
import socket
import sys
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient

from lobule import UserError, api, load_model
from lobule import threads as lanes
from lobule.cli.main import main
from lobule.jobs import run_calls, worker
from lobule.networks.imnet import IMNet
from lobule.settings import Launcher
from lobule.tracking import Tracker
from lobule.tracking.secrets import redacted
from lobule.training import cross_validation, network_learner
from lobule.training.module import FoldModule
from lobule.training.run_folder import FOLDERS, TOP_FILES
from tests.cohorts import TINY, read_csv, write_cohort
from tests.training.networks import SHALLOW
from tests.training.test_train import tracked, weights

QUICK = [*TINY, "cohort=data/cohort.csv", "folds=2", "steps=4", "device=cpu", "launcher.threads=1"]
QUICK += ["checkpoint_minutes=0"]
BRIEF = [*QUICK, SHALLOW]
AT_ONCE = "launcher.jobs=2"


@pytest.fixture(autouse=True)
def cohort(study):
    return write_cohort(study / "data", 5)


def statuses(study):
    return {run.info.run_name.split("-")[0]: run.info.status for run in tracked(study)[1]}


def written(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def at_step(monkeypatch, step, action):
    """Workers are forks of the test, so they see this too."""
    usual = FoldModule.training_step

    def training_step(module, batch):
        if module.steps_done == step:
            action(module)
        return usual(module, batch)

    monkeypatch.setattr(FoldModule, "training_step", training_step)


def test_a_killed_worker_costs_only_its_own_steps_and_the_result_is_that_of_one_process(
    study, monkeypatch, capsys
):
    def kill_one(module):
        if len(module.model.card.seen["patients"]) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    with monkeypatch.context() as patch:
        at_step(patch, 2, kill_one)
        assert main(["train", *BRIEF, AT_ONCE, "out=run"]) == 2
    assert "was killed by SIGKILL" in capsys.readouterr().err
    assert sorted(statuses(study).values()) == ["FAILED", "FAILED", "FINISHED"]
    (survivor,) = (study / "run").glob("models/*/")
    before = written(survivor)

    run = api.train(*BRIEF, AT_ONCE, "out=run")
    assert written(survivor) == before
    client, (_, *children) = tracked(study)
    assert list(statuses(study).values()) == ["FINISHED"] * 3
    for child in children:
        assert [point.step for point in client.get_metric_history(child.info.run_id, "loss")] == [1, 2, 3, 4]
    in_turn = api.train(*BRIEF, "launcher.jobs=1", "out=in_turn")
    assert weights(run) == weights(in_turn)
    assert all(
        (run / name).read_text() == (in_turn / name).read_text() for name in ("metrics.json", "curves.csv")
    )
    assert {path.name for path in run.iterdir()} == {*TOP_FILES, *FOLDERS, ".records"}


def test_a_final_model_is_added_without_retraining_or_changing_the_score(study):
    run = api.train(*BRIEF, "out=run")
    before, metrics = written(run / "models"), (run / "metrics.json").read_text()
    api.train(*BRIEF, "out=run", "final=true")
    assert before.items() <= written(run / "models").items()
    assert (run / "metrics.json").read_text() == metrics
    assert len(load_model(run / "models" / "final").card.seen["patients"]) == 5
    assert not list(run.glob("predictions/final*"))
    assert statuses(study) == dict.fromkeys(["run", "fold_0", "fold_1", "final"], "FINISHED")


def test_two_ranks_learn_one_model_from_different_batches_and_count_each_patient_once(study, monkeypatch):
    def record(module):
        state = {"pixels": module.train_batches[3][0], "weights": list(module.parameters())}
        torch.save(state, study / f"{len(module.model.card.seen['patients'])}-{module.global_rank}.pt")

    def load_pretrained(_):
        # Workers may have no internet, so the first to ask must be the submitter.
        assert os.getpid() == submitter or (study / "fetched").exists()
        (study / "fetched").touch()
        return [0.5] * 3, [0.2] * 3

    submitter = os.getpid()
    monkeypatch.setattr(IMNet, "load_pretrained", load_pretrained, raising=False)
    at_step(monkeypatch, 3, record)
    monkeypatch.setattr(network_learner, "export_onnx", lambda *_: None)
    run = api.train(*QUICK, "launcher.devices=2", "batch_size=4", AT_ONCE)
    first, second = (torch.load(study / f"3-{rank}.pt") for rank in (0, 1))
    assert len(first["pixels"]) == len(second["pixels"]) == 2
    assert not first["pixels"].equal(second["pixels"])
    assert all(map(torch.equal, first["weights"], second["weights"]))

    everyone = [f"P{number:02}" for number in range(5)]
    assert read_csv(run / "patients.csv")["patient_id"].tolist() == everyone
    assert read_csv(run / "predictions" / "cohort.csv")["patient_id"].tolist() == everyone
    client, (_, *children) = tracked(study)
    assert [len(client.get_metric_history(child.info.run_id, "loss")) for child in children] == [4, 4]
    with pytest.raises(UserError, match="multiple of 2"):
        api.train(*BRIEF, "launcher.devices=2", "batch_size=3")


def test_a_killed_rank_is_reported_and_the_fold_resumes_to_the_same_weights(study, monkeypatch):
    job = [*BRIEF, "launcher.devices=2", "only_fold=0"]
    with monkeypatch.context() as patch:
        at_step(patch, 2, lambda module: module.global_rank and os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(UserError, match="was killed by SIGKILL"):
            api.train(*job, "out=killed")
    assert weights(api.train(*job, "out=killed")) == weights(api.train(*job, "out=whole"))


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(lanes, "_cores", lambda: 2)


def test_spawned_workers_and_ranks_with_a_parallel_loader_give_the_weights_of_forked_ones(study, monkeypatch):
    """A machine with a GPU can't fork, and makes its batches in threads."""
    job = [*BRIEF, "launcher.devices=2", "only_fold=0", "final=true", AT_ONCE]
    forked = api.train(*job, "out=forked")
    monkeypatch.setattr(worker, "_can_fork", lambda: False)
    assert weights(api.train(*job, "workers=2", "out=spawned")) == weights(forked)
    assert len(weights(forked)) == 2


def test_a_search_finishes_in_spawned_workers_with_a_parallel_loader(study, monkeypatch):
    monkeypatch.setattr(worker, "_can_fork", lambda: False)
    api.tune(*BRIEF, AT_ONCE, "workers=2", "trials=2", "out=search")
    outcomes = set(read_csv("search/trials.csv")["outcome"])
    # Which trial reports first decides whether the other is pruned.
    assert outcomes in ({"complete (defaults)", "complete"}, {"complete (defaults)", "pruned"})


@pytest.mark.parametrize("scorer_fails", [False, True])
def test_with_a_spare_core_other_processes_score_and_track_to_the_same_files(
    study, two_cores, monkeypatch, scorer_fails
):
    finish, trainer = cross_validation.FoldJob.finish, os.getpid()

    def noted(job):
        (study / f"{job.fold.name}.{'here' if os.getpid() == trainer else 'aside'}").touch()
        if scorer_fails and os.getpid() != trainer:
            raise RuntimeError("CUDA-capable device is busy")
        finish(job)

    monkeypatch.setattr(cross_validation.FoldJob, "finish", noted)
    overlapped = api.train(*BRIEF, "launcher.jobs=1", "out=overlapped")
    expected = {"fold_0.aside", "fold_1.here", *(["fold_0.here"] if scorer_fails else [])}
    assert {path.name for path in study.glob("fold_*")} == expected
    client, (parent, *children) = tracked(study)
    assert [run.info.status for run in (parent, *children)] == ["FINISHED"] * 3
    assert [len(client.get_metric_history(child.info.run_id, "loss")) for child in children] == [4, 4]
    assert (parent.data.metrics["patients"], parent.data.metrics["folds"]) == (5, 2)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    in_turn = api.train(*BRIEF, "out=in_turn")
    assert weights(overlapped) == weights(in_turn)
    assert (overlapped / "metrics.json").read_text() == (in_turn / "metrics.json").read_text()


def test_a_failure_reaches_mlflow_through_the_tracking_process(study, two_cores):
    with pytest.raises(UserError, match="diverged"):
        api.train(*BRIEF, "launcher.jobs=1", "lr=1e30")
    assert [run.info.status for run in tracked(study)[1]] == ["FAILED"] * 2


def test_training_outlasts_mlflow_and_is_tracked_by_the_same_command(study, monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError("refused")

    with monkeypatch.context() as patch:
        at_step(patch, 2, lambda _: patch.setattr(MlflowClient, "log_batch", refuse))
        with pytest.raises(UserError, match=r"MLflow at mlflow\.db failed: refused"):
            api.train(*BRIEF, "out=run")
    before = written(study / "run" / "models")
    assert json.loads((study / "run" / "metrics.json").read_text())
    api.train(*BRIEF, "out=run")
    assert written(study / "run" / "models") == before
    client, runs = tracked(study)
    assert [run.info.status for run in runs] == ["FINISHED"] * 3
    assert [len(client.get_metric_history(run.info.run_id, "loss")) for run in runs] == [0, 4, 4]


def test_a_full_disk_is_named_and_leaves_finished_folds_whole(study, monkeypatch):
    usual = Path.write_bytes

    def write_bytes(path, content):
        if path.parent.name == "fold_1" and path.suffix == ".ckpt":
            usual(path, content[:100])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return usual(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    with pytest.raises(UserError, match="disk or your quota is full"):
        api.train(*BRIEF, "out=run")
    assert load_model(study / "run" / "models" / "fold_0")
    assert not list((study / "run").rglob("*.ckpt"))


def test_two_first_runs_at_once_share_tiles_and_tracking(study):
    calls = [lambda seed=seed: api.train(*BRIEF, "only_fold=0", f"seed={seed}") for seed in (0, 1)]
    runs = dict(run_calls(calls, Launcher(jobs=2), study))
    assert [run.info.status for run in tracked(study)[1]] == ["FINISHED"] * 4
    assert len(list(study.glob("tiles/**/*.arrow"))) == 5
    assert weights(runs[0]) != weights(runs[1])


def test_a_second_machine_is_kept_out_of_sqlite_only_while_the_first_writes(study, monkeypatch):
    with Tracker(study, "data").run("key", "name", {}):
        Tracker(study, "data")
        monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
        with pytest.raises(UserError, match="second machine"):
            Tracker(study, "data")
    (study / ".lobule" / "writers" / "0@killed-outright").touch()
    assert Tracker(study, "data").is_finished("key")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "at postgresql+psycopg2://ann:s3cret@db:5432/x failed",
            "at postgresql+psycopg2://ann:***@db:5432/x failed",
        ),
        ("'https://ann@lab.org:p@ss/w#rd@host/'", "'https://ann@lab.org:***@host/'"),
        ("redis://:s3cret@host", "redis://:***@host"),
        ("postgresql://db/x?user=ann&password=s3cret&a=1", "postgresql://db/x?user=ann&password=***&a=1"),
        ("http://host:5000/path by ann@lab.org", "http://host:5000/path by ann@lab.org"),
    ],
)
def test_passwords_are_hidden(text, expected):
    assert redacted(text) == expected


def test_a_piece_of_a_password_quoted_as_a_host_is_hidden():
    assert redacted('no host "tail@db"', "postgresql://ann:head@Tail@db/x") == 'no host "***@db"'


def test_lightnings_own_launcher_would_run_the_whole_command_again_in_each_rank(monkeypatch):
    """Why `train_in_ranks` starts the ranks itself: one fold of a command is what they must share."""
    from pytorch_lightning.plugins.environments import LightningEnvironment
    from pytorch_lightning.strategies.launchers import subprocess_script

    commands = []
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(sys, "argv", ["train.py", "folds=5"])
    monkeypatch.setattr(subprocess_script.subprocess, "Popen", lambda command, **_: commands.append(command))
    subprocess_script._SubprocessScriptLauncher(LightningEnvironment(), 2, 1)._call_children_scripts()
    assert [command[-1] for command in commands] == ["folds=5"]
