"""A model never predicts, is scored on or starts from the patients that it has seen."""

import json
import shutil
from pathlib import Path

import mlflow
import numpy as np
import pytest
from PIL import Image

from lobule import UserError, api, load_model, read_annotations
from tests.cohorts import TINY, discs, read_csv, write_cohort

TRAINING = [*TINY, "cohort=cohort.csv", "folds=2", "steps=25", "lr=0.02"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_cohort(folder, 8, split=lambda n: "test" * (n > 5))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        api.train(*TRAINING, final=True, out="run")
    return folder


@pytest.fixture
def run(trained, study):
    shutil.copytree(trained, study, dirs_exist_ok=True)
    return Path("run")


def models_of(manifest):
    rows = read_csv(manifest)
    names = rows["model"].map(lambda text: [Path(part).name for part in text.split(" + ")])
    return dict(zip(rows["patient_id"], names, strict=True))


def folds_of(run):
    return {
        patient: [f"fold_{fold}"]
        for patient, fold in read_csv(run / "splits.csv").to_numpy()
        if fold != "test"
    }


def test_a_training_patient_gets_their_out_of_fold_prediction(run):
    manifest = api.predict(run=run, cohort="cohort.csv", out="out")
    assert models_of(manifest) == folds_of(run) | {"P06": ["final"], "P07": ["final"]}
    for patient, (fold,) in folds_of(run).items():
        assert (
            Path(f"out/{patient}.geojson").read_bytes()
            == (run / f"predictions/{fold}/{patient}.geojson").read_bytes()
        )
    assert len(read_annotations("out/P00.geojson"))
    assert models_of(api.predict(run=run, cohort="cohort.csv", out="out", models="ensemble"))["P06"] == [
        "fold_0",
        "fold_1",
    ]
    alike = models_of(api.predict(run=run, cohort="cohort.csv", out="out", models="one"))
    assert {len(names) for names in alike.values()} == {1}
    assert ["final"] not in alike.values()


def test_a_new_patient_beside_training_patients_gets_one_fold_as_they_do(run):
    Image.fromarray(discs(99)[0]).save("new.png")
    Path("mixed.csv").write_text("patient_id,image,mpp\nP00,P00.png,0.5\nnew,new.png,0.5\n")
    assert models_of(api.predict(run=run, cohort="mixed.csv", out="out"))["new"] in (["fold_0"], ["fold_1"])


def test_a_patient_is_known_by_their_pixels_or_by_their_id(run):
    Image.open("P00.png").save("renamed.tif")
    Image.fromarray(discs(99)[0]).save("new.png")
    Path("other.csv").write_text("patient_id,image,mpp\nstranger,renamed.tif,0.5\np01,new.png,0.5\n")
    folds = folds_of(run)
    assert models_of(api.predict(run=run, cohort="other.csv")) == {
        "stranger": folds["P00"],
        "p01": folds["P01"],
    }
    with pytest.raises(UserError, match="trained on patient stranger"):
        api.predict(run=run / "models" / "final", cohort="other.csv")


def test_a_files_name_is_not_taken_for_another_patients_id(run):
    folds = folds_of(run)
    other = next(patient for patient in folds if folds[patient] != folds["P00"])
    Path("loose").mkdir()
    shutil.copy("P00.png", f"loose/{other}.png")
    assert models_of(api.predict(run=run, images="loose", mpp=0.5)) == {other: folds["P00"]}


def test_the_sealed_patients_are_scored_only_when_asked_and_that_is_counted(run):
    with pytest.raises(UserError, match="needs split=test"):
        api.evaluate(run=run)
    for times in (1, 2):
        out = api.evaluate(run=run, split="test")
        assert f"scoring number {times} " in (out / "report.html").read_text()
    assert read_csv(out / "patients.csv")["patient_id"].tolist() == ["P06", "P07"]
    again = api.evaluate(cohort="cohort.csv", predictions=out / "predictions" / "cohort.csv", split="test")
    assert (again / "metrics.json").read_text() == (out / "metrics.json").read_text()


def test_an_external_cohort_may_share_ids_but_not_images(run):
    Path("theirs").mkdir()
    for number in range(2):
        for part, suffix in zip(discs(50 + number), ("", "_mask"), strict=True):
            Image.fromarray(part).save(f"theirs/P0{number}{suffix}.png")
    theirs = write_cohort(Path("theirs"), 2)
    with pytest.raises(UserError, match=r"ids like P00, P01.*same_patients=false"):
        api.evaluate(run=run, cohort=theirs)
    out = api.evaluate(run=run, cohort=theirs, same_patients=False)
    assert json.loads((out / "metrics.json").read_text())["dice"]["value"] > 0.6
    assert "also has the patient ids P00, P01" in (out / "report.html").read_text()
    with pytest.raises(UserError, match="trained on patient P02"):
        api.evaluate(run=run, cohort=write_cohort(Path("theirs"), 3), same_patients=False)


def test_a_run_starts_from_the_folds_that_match_and_inherits_their_patients(run):
    Path("fewer.csv").write_text("".join(Path("cohort.csv").read_text().splitlines(True)[:6]))
    second = api.train(*TRAINING, cohort="fewer.csv", start_from=run, steps=1, lr=1e-9)
    for fold in ("fold_0", "fold_1"):
        before, after = (load_model(each / "models" / fold) for each in (run, second))
        assert after.card.seen == before.card.seen
        assert next(after.parameters()).detach() == pytest.approx(
            next(before.parameters()).detach(), abs=1e-6
        )
    with pytest.raises(UserError, match="has seen patients that fold_0 must not"):
        api.train(*TRAINING, start_from=run / "models" / "final")
    with pytest.raises(UserError, match="don't fit"):
        api.train(*TRAINING, "model.network.width=4", start_from=run)


def test_a_run_is_not_started_from_one_that_may_have_seen_its_patients_other_slides(run):
    theirs = write_cohort(Path("theirs"), 4, side=64)
    settings = {"cohort": theirs, "start_from": run / "models" / "final", "steps": 1, "only_fold": 0}
    with pytest.raises(UserError, match=r"ids like P0.*same_patients=false"):
        api.train(*TRAINING, **settings)
    with pytest.raises(UserError, match="has seen patients that fold_0 must not"):
        api.train(*TRAINING, **settings, same_patients=True)
    second = api.train(*TRAINING, **settings, same_patients=False)
    assert len(load_model(second / "models" / "fold_0").card.seen["patients"]) == 6 + 2


def test_mlflow_loads_and_registers_a_folds_model(run, study, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{study}/mlflow.db")
    (found,) = mlflow.search_runs(
        search_all_experiments=True, filter_string="run_name = 'final'", output_format="list"
    )
    mlflow.register_model(f"runs:/{found.info.run_id}/model", "ducts")
    image = np.array(Image.open("P07.png"))
    served = mlflow.pyfunc.load_model("models:/ducts/1").predict(image)
    assert (
        served["geometry"].tolist()
        == [shape.wkt for shape in load_model(run).predict(image)["geometry"]]
        != []
    )
