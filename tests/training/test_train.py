import json
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from mlflow import MlflowClient
from PIL import Image
from sklearn.metrics import f1_score

from lobule import UserError, api, load_model, read_annotations
from lobule.annotations import AreaRaster, ClassMap
from lobule.cli.main import main
from lobule.cohort.manifest import read_manifest
from lobule.frame import Window
from lobule.study import shipped
from lobule.training import network_learner
from lobule.training.module import FoldModule
from tests.cohorts import TINY, discs, read_csv, write_cohort
from tests.training.networks import SHALLOW

SHORT = [*TINY, "cohort=data/cohort.csv", "folds=2", "steps=4"]
QUICK = [*SHORT, SHALLOW]


def tracked(study):
    client = MlflowClient(f"sqlite:///{study}/mlflow.db")
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    return client, sorted(runs, key=lambda run: run.info.start_time)


def weights(run):
    return [path.read_bytes() for path in sorted(run.glob("models/*/weights.safetensors"))]


@pytest.fixture
def cohort(study):
    return write_cohort(study / "data", 4)


def test_a_run_learns_and_its_numbers_can_be_recomputed_from_its_files(study, cohort, capsys):
    assert (
        main(
            [
                "train",
                *SHORT,
                "model=unet",
                "batch_size=4",
                "steps=80",
                "lr=0.02",
                "classes={foreground:CD8+}",
                "out=run",
            ]
        )
        == 0
    )
    printed, run = capsys.readouterr(), study / "run"
    assert printed.err == ""
    assert "mlflow ui" in printed.out
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["dice"]["low"] < metrics["dice"]["value"] < metrics["dice"]["high"]
    assert metrics["dice"]["value"] > 0.9

    folds, truth, predicted = dict(read_csv(run / "splits.csv").to_numpy()), [], []
    for entry in read_manifest(run / "predictions" / "cohort.csv").entries:
        assert entry.extra["model"] == f"../models/fold_{folds[entry.patient_id]}"
        raster = AreaRaster(read_annotations(entry.annotations).shapes, ClassMap.build(["CD8+"]))
        predicted += [raster.render(Window(0, 0, 96, 96))[0]]
        truth += [np.asarray(Image.open(study / "data" / f"{entry.patient_id}_mask.png")) > 0]
    assert metrics["dice/CD8+"]["value"] == pytest.approx(f1_score(np.ravel(truth), np.ravel(predicted)))
    by_patient = [f1_score(true.ravel(), found.ravel()) for true, found in zip(truth, predicted, strict=True)]
    assert read_csv(run / "patients.csv")["dice"].astype(float).tolist() == pytest.approx(by_patient)
    seen = [set(load_model(path).card.seen["images"]) for path in sorted(run.glob("models/*/"))]
    assert (len(seen[0]), len(seen[1]), seen[0] & seen[1]) == (2, 2, set())

    moved = shutil.copytree(study, study / "moved")
    shutil.rmtree(study / "mlruns")
    client, (parent, *children) = tracked(moved)
    assert parent.data.metrics["dice/CD8_2B"] == metrics["dice"]["value"]
    assert parent.data.params["model.network.width"] == "2"
    assert {"data_hash", "split_hash"} <= parent.data.tags.keys()
    assert [child.data.tags["mlflow.parentRunId"] for child in children] == [parent.info.run_id] * 2
    assert [point.step for point in client.get_metric_history(children[0].info.run_id, "loss")] == list(
        range(8, 81, 8)
    )
    assert load_model(moved / children[0].info.artifact_uri / "model").card.plan.class_map.names == ("CD8+",)
    assert (moved / parent.info.artifact_uri / "report.html").exists()


def test_the_seed_decides_the_result_and_workers_do_not(study, cohort):
    first, again, other = (
        api.train(*QUICK, f"out={n}", extra) for n, extra in enumerate(["seed=0", "workers=1", "seed=1"])
    )
    assert weights(first) == weights(again) != weights(other)


def test_a_killed_run_resumes_to_the_same_weights(study, cohort):
    job = [*SHORT, "steps=30", "model.network.published=true", "checkpoint_minutes=0"]
    process = subprocess.Popen([sys.executable, "-m", "lobule", "train", *job, "out=killed"])
    killed = study / "killed"
    while not (killed / ".checkpoints" / "fold_1" / "last.ckpt").exists():
        assert process.poll() is None
        time.sleep(0.01)
    process.kill()
    process.wait()
    assert not (killed / "metrics.json").exists()
    finished = (killed / "models" / "fold_0").stat().st_mtime_ns

    api.train(*job, "out=killed")
    client, runs = tracked(study)
    assert [run.info.status for run in runs] == ["FINISHED"] * 3
    assert len(client.get_metric_history(runs[2].info.run_id, "loss")) <= 11
    assert (killed / "models" / "fold_0").stat().st_mtime_ns == finished
    whole = api.train(*job, "out=whole")
    assert weights(killed) == weights(whole)
    assert all(
        (killed / name).read_text() == (whole / name).read_text() for name in ("metrics.json", "curves.csv")
    )


def test_a_failed_run_is_marked_failed(study, cohort):
    with pytest.raises(UserError, match="diverged"):
        api.train(*QUICK, "lr=1e30")
    assert [run.info.status for run in tracked(study)[1]] == ["FAILED"] * 2
    assert all("diverged" in run.data.tags["error"] for run in tracked(study)[1])


def test_other_work_in_out_is_never_lost(study, cohort):
    before = weights(api.train(*QUICK, "out=run"))
    Image.fromarray(discs(9)[1]).save(study / "data" / "P00_mask.png")
    assert weights(api.train(*QUICK, "out=run")) != before
    assert weights(study / "run.earlier-1") == before
    assert len(read_manifest(study / "run.earlier-1" / "predictions" / "cohort.csv").entries) == 4
    (study / "mine").mkdir()
    (study / "mine" / "patients.csv").write_text("mine")
    with pytest.raises(UserError, match="written by something else"):
        api.train(*QUICK, "out=mine", "overwrite=true")


def test_only_the_runs_own_files_reach_mlflow(study, cohort):
    api.train(*QUICK, "out=data")
    assert {path.suffix for path in study.glob("mlruns/*/*/artifacts/*.*")} == {
        ".json",
        ".html",
        ".yaml",
        ".csv",
        ".npz",
    }
    assert not list(study.glob("mlruns/**/cohort.csv"))


def test_a_network_is_added_as_the_manual_says_and_editing_it_retrains(study, cohort, monkeypatch):
    manual = (shipped("docs") / "extending.md").read_text().split("\n## ")[1]
    code, config = re.findall(r"```\w+\n(.*?)```", manual, re.DOTALL)
    (study / "conf" / "model").mkdir(parents=True)
    (study / "conf" / "model" / "plain.yaml").write_text(config)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (study / "extensions").mkdir()
    for text in (code, code + "# edited"):
        (study / "extensions" / "plain.py").write_text(text)
        assert main(["train", *SHORT, "model=plain"]) == 0
    assert len(list(study.glob("runs/data/plain-*/metrics.json"))) == 2


def test_checkpoints_are_chosen_on_training_patients_and_test_patients_stay_unread(study, monkeypatch):
    write_cohort(study / "data", 44, side=64, split=lambda n: "test" if n < 2 else "")
    used, fit = [], network_learner.fit

    def spy(module: FoldModule, *arguments):
        used.append(
            [
                {tiles.path.stem for tiles, _ in part.sampler.chunks}
                for part in (module.train_batches, module.validation_batches)
            ]
        )
        fit(module, *arguments)
        assert module.best["score"] == max(row["val_dice"] for row in module.curves)

    monkeypatch.setattr(network_learner, "fit", spy)
    run = api.train(*QUICK, "steps=1", "batch_size=16")
    splits = read_csv(run / "splits.csv")
    for fold, (train, validation) in enumerate(used):
        assert (len(train), len(validation)) == (18, 3)
        assert train | validation == set(splits["patient_id"][splits["fold"] == str(1 - fold)])
    assert set(read_csv(run / "patients.csv")["patient_id"]) == {f"P{n:02}" for n in range(2, 44)}


def test_several_classes_with_ignore_repeats_and_an_unannotated_patient(study):
    write_cohort(study / "data", 5, annotations=lambda n: f"P{n:02}_mask.png" if n else "", mpp=lambda n: "")
    for n in range(5):
        classes = discs(n)[1] // 255 * np.repeat([1, 2, 3], 32).astype(np.uint8)
        Image.fromarray(classes).save(study / "data" / f"P{n:02}_mask.png")
    run = api.train(*QUICK, "repeats=2", "masks=index", classes={1: "duct", 2: "nest", 3: "ignore"})
    assert {"dice/duct", "dice/nest", "f1_macro"} <= json.loads((run / "metrics.json").read_text()).keys()
    assert read_csv(run / "patients.csv")["patient_id"].tolist() == ["P01", "P02", "P03", "P04"]
    assert len(weights(run)) == 4
    assert len(read_manifest(run / "predictions" / "cohort_repeat_1.csv").entries) == 4
