"""One study through its life, with the real `lobule`, `git` and `dvc` commands."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from PIL import Image

from lobule import UserError, api
from lobule.cli.main import main
from tests.cohorts import discs, write_cohort
from tests.training.test_train import tracked

AUTHOR = {
    f"GIT_{who}_{what}": value
    for who in ("AUTHOR", "COMMITTER")
    for what, value in (("NAME", "A"), ("EMAIL", "a@example.org"))
}


def shell(folder, command):
    environment = (
        os.environ | AUTHOR | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    )
    done = subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_study_reruns_only_what_changed(study):
    folder = api.init(out="my study").absolute()
    write_cohort(folder / "data" / "mine", 4)
    params = yaml.safe_load((folder / "params.yaml").read_text())
    params |= {
        "inputs": "data/mine",
        "generate": [],
        "common": {"cohort": "data/mine/cohort.csv"},
        "split": {"folds": 2},
    }
    params["train"] |= {"steps": 2, "patch": 64, "model": {"network": {"width": 2}}}
    (folder / "params.yaml").write_text(yaml.safe_dump(params))

    assert "built 4" in shell(folder, "dvc add data/mine && dvc repro && git add -A && git commit -m first")
    assert "Running stage" not in shell(folder, "dvc repro")

    experiment = shell(folder, "dvc exp run --temp -S train.steps=3")
    assert "Running stage 'train@imnet'" in experiment
    assert "Running stage 'tiles'" not in experiment
    assert [run.data.params.get("steps") for run in tracked(folder)[1]] == ["2", None, None, "3", None, None]

    Image.fromarray(discs(9)[1]).save(folder / "data" / "mine" / "P02_mask.png")
    edited = shell(folder, "dvc repro")
    assert "built 1 (P02), kept 3" in edited
    assert "Running stage 'train@imnet'" in edited
    assert json.loads(shell(folder, "dvc metrics diff --json"))["results/imnet/metrics.json"]["auc.value"][
        "diff"
    ]
    assert "results/imnet/curves.csv" in json.loads(shell(folder, "dvc plots show --json"))["data"]

    shell(folder, "dvc remote add -d store ../store && git add -A && git commit -m second && dvc push")
    shell(study, "git clone 'my study' clone && cd clone && dvc pull")
    assert "Running stage" not in shell(study / "clone", "dvc repro")
    assert (study / "clone/results/imnet/models/fold_0/weights.safetensors").exists()


def test_init_overwrites_nothing(study):
    (study / "params.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"already has params\.yaml"):
        api.init()
    assert [path.name for path in study.iterdir()] == ["params.yaml"]


def test_files_that_dvc_would_not_watch_are_refused(study, capsys):
    write_cohort(
        study / "data", 3, annotations=lambda n: "../P00_mask.png" if n == 0 else f"P{n:02}_mask.png"
    )
    (study / "data" / "P00_mask.png").rename(study / "P00_mask.png")
    assert main(["split", "cohort=data/cohort.csv", "--inputs", "data"]) == 2
    assert "would miss a change to" in capsys.readouterr().err
