"""What DVC adds to a study: experiments, sharing, and tiles elsewhere. tests/adoption follows a study's life."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from lobule import UserError, api
from lobule.cli.main import main
from lobule.slides import SLIDE_SUFFIXES
from tests.cohorts import write_cohort
from tests.terminal import Terminal
from tests.training.test_train import tracked


@pytest.fixture
def terminal(study, monkeypatch, capsys):
    terminal = Terminal(monkeypatch, capsys)
    terminal("lobule init 'out=my study'", "cd 'my study'")
    write_cohort(Path("data/mine"), 4)
    params = yaml.safe_load(Path("params.yaml").read_text())
    params |= {"inputs": "data/mine", "generate": [], "common": {"cohort": "data/mine/cohort.csv"}}
    params |= {"models": ["unet"], "split": {"folds": 2}}
    params["train"] |= {"steps": 2, "patch": 64, "only_fold": 0, "model": {"network": {"width": 2}}}
    Path("params.yaml").write_text(yaml.safe_dump(params))
    return terminal


def test_an_experiment_is_tracked_in_the_study_and_a_clone_has_nothing_to_rerun(study, terminal):
    with terminal.dvc() as repo:
        repo.add("data/mine")
        repo.reproduce()
        terminal("git add -A && git commit -m first")
        (shown,) = (file["data"] for file in repo.metrics.show()[""]["data"].values())
        every = json.loads(Path("results/unet/metrics.json").read_text())
        assert {"dice", "f1", "kappa", "auc"} <= shown.keys() and len(shown) < 10
        assert shown == {name: every[name]["value"] for name in shown}
        assert "results/unet/curves.csv" in repo.plots.show()["workspace"]["sources"]["data"]
    with terminal.dvc() as repo:
        repo.experiments.run(params=["train.steps=3"], tmp_dir=True, name="longer")
    assert terminal.stages == ["train@unet"]
    assert [run.data.params.get("steps") for run in tracked(Path.cwd())[1]] == ["2", None, "3", None]
    differences = (api.compare(runs=["results/unet", "longer"]) / "settings.csv").read_text()
    assert differences.splitlines() == ["setting,unet,longer", "steps,2,3"]

    with terminal.dvc() as repo:
        with repo.config.edit() as config:
            config["core"]["remote"], config["remote"]["store"] = "store", {"url": str(study / "store")}
        repo.push()
    terminal("git commit -am second && git clone . ../clone", "cd ../clone")
    with terminal.dvc() as repo:
        repo.pull()
        repo.reproduce()
    assert terminal.stages == []
    assert Path("results/unet/models/fold_0/weights.safetensors").exists()

    Path("extensions/__pycache__").mkdir()
    Path("extensions/__pycache__/network.pyc").touch()
    with terminal.dvc() as repo:
        assert not repo.status()
    Path("extensions/network.py").write_text("WIDTH = 2\n")
    with terminal.dvc() as repo:
        assert "train@unet" in repo.status()


def test_tiles_go_to_scratch_and_losing_them_retrains_nothing(study, terminal):
    scratch, pipeline = study / "scratch", Path("dvc.yaml")
    edited = pipeline.read_text().replace("tile_folder: results/tiles", f"tile_folder: {scratch}")
    pipeline.write_text(
        edited.replace("persist: true\n          cache: true", "persist: true\n          cache: false")
    )
    terminal("dvc repro")
    assert (len(list(scratch.rglob("*.arrow"))), list(Path().rglob("*.arrow"))) == (4, [])
    shutil.rmtree(scratch)
    terminal("dvc repro")
    assert terminal.stages == ["tiles"]

    Path("tiles").symlink_to(scratch)
    tiles = api.tiles(cohort="data/mine/cohort.csv")
    assert all(path.resolve().is_relative_to(scratch) for path in tiles.values())
    slides = [f"slide{suffix}" for suffix in SLIDE_SUFFIXES - {".png", ".jpg", ".jpeg"}]
    assert terminal(f"git check-ignore tiles {' '.join(slides)}").split() == ["tiles", *slides]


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
