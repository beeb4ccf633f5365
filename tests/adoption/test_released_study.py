"""A tiny synthetic study that Lobule 0.3.0 wrote still opens, and gives the values that it gave then.

released/make_study.py made the archive. Its runs are a segmenter (`discs`), a second one (`unet`), a cell detector
(`points`), a cell classifier (`cells`), a grader (`grades`) and two tabular models (`forest`, `ranked`).
"""

import hashlib
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
import yaml
from PIL import Image

import lobule
from lobule import UserError, api
from lobule.data.store import PatientTiles
from lobule.slides import open_raster
from tests.cohorts import discs, read_csv
from tests.manual import RELEASED_STUDY

COHORT = "data/cohort.csv"
QUICK = ("model=nuclei_cnn", "model.network.width=4", "folds=2", "patch=64", "batch_size=2", "scale=0.5")
FOREST = ("model=involution_forest", "model.network.n_estimators=3", "table=data/features.csv", "target=risk")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The study as it was written, which no test changes."""
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(RELEASED_STUDY) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(autouse=True)
def _a_copy_is_the_working_study(released, study):
    shutil.copytree(released, study, dirs_exist_ok=True)


def read_json(path):
    return json.loads(Path(path).read_bytes())


def contents(*folders):
    """The bytes of every file that a user sees."""
    files = (path for folder in folders for path in Path(folder).rglob("[!.]*"))
    return {path.read_bytes() for path in files if path.is_file() and ".records" not in path.parts}


def assert_same_metrics(folder, expected_folder, redefined=("calibration_error",), **tolerance):
    """Compare the values. Intervals, and the `redefined` metrics, are computed differently since 0.4.0."""
    found, expected = (read_json(Path(each, "metrics.json")) for each in (folder, expected_folder))
    for name in (name for name in expected if not name.startswith(redefined)):
        assert found[name]["value"] == pytest.approx(expected[name]["value"], **tolerance), name


@pytest.mark.parametrize("run", ["discs", "unet", "points", "cells", "grades"])
def test_a_network_gives_the_same_scores(run):
    pixels = np.asarray(Image.open("data/P07.png"))[:64, :64]
    scores = lobule.load_model(f"runs/{run}/models/fold_0").scores(pixels)
    assert scores.ravel()[::37] == pytest.approx(read_json("expected.json")["scores"][run], abs=1e-4)


@pytest.mark.parametrize("run", ["forest", "ranked"])
def test_a_tabular_model_gives_the_same_probabilities(run):
    found = lobule.load_tabular(f"runs/{run}/models/fold_0").predict(pd.read_csv("data/features.csv"))
    assert found["p_high"].tolist() == pytest.approx(read_json("expected.json")["tabular"][run])


@pytest.mark.parametrize(
    ("runs", "cohort", "folder"),
    [
        (["runs/discs"], COHORT, "predictions"),
        (["runs/points", "runs/cells"], COHORT, "chained"),
        (["runs/grades"], "data/grades.csv", "graded"),
    ],
)
def test_the_same_folds_predict_the_same_shapes(runs, cohort, folder):
    rows = read_csv(api.predict(run=runs, cohort=cohort, out="again"))
    assert rows["model"].tolist() == read_csv(f"{folder}/cohort.csv")["model"].tolist()
    for name in rows["annotations"]:
        found, expected = (lobule.read_annotations(Path(each, name)).shapes for each in ("again", folder))
        assert len(found) == len(expected) > 0
        assert found["label"].tolist() == expected["label"].tolist()
        # Another processor may round a score to the other side of the threshold, and move an outline by a pixel.
        assert shapely.hausdorff_distance(found["geometry"], expected["geometry"]).max() < 1.5
        numbers = expected.select_dtypes("number")
        pd.testing.assert_frame_equal(found[numbers.columns], numbers, rtol=0.02)


@pytest.mark.parametrize(("run", "folder"), [("discs", "test"), ("forest", "forest-test")])
def test_the_sealed_patients_get_the_same_scores_and_nothing_is_lost(run, folder, released):
    api.evaluate(run=f"runs/{run}", split="test", out=folder)
    assert_same_metrics(folder, released / folder, abs=0.01)
    assert len(read_json("splits/data/ledger.json")["test_scorings"]) == 3
    # Predictions have hashes, so unchanged ones may be replaced.
    assert contents(released / folder) - contents(folder) <= contents(released / folder / "predictions")


def test_stored_predictions_and_their_probability_maps_score_as_they_did():
    scored = api.evaluate(cohort=COHORT, predictions="runs/discs/predictions/cohort.csv", task="segmentation")
    found, expected = read_json(scored / "metrics.json"), read_json("runs/discs/metrics.json")
    for name in ("dice", "f1", "aji", "kappa"):
        assert found[name]["value"] == pytest.approx(expected[name]["value"])
    # A run's AUC is a mean over its folds, so the test set's is the one to compare with.
    scored = api.evaluate(
        cohort=COHORT, predictions="test/predictions/cohort.csv", task="segmentation", split="test"
    )
    assert_same_metrics(scored, "test")
    stored = tifffile.imread("predictions/P00.probabilities.tif").reshape(96, 96, -1)
    assert np.array_equal(open_raster("predictions/P00.probabilities.tif").read(0, 0, 96, 96), stored)


def test_runs_compare_as_they_did_and_nothing_is_lost(released):
    api.compare(runs=["runs/discs", "runs/unet"], out="comparison")
    found, expected = (pd.read_csv(each / "comparison/comparison.csv") for each in (Path(), released))
    # The folds' AUCs are weighted differently since 0.4.0.
    columns = ["first_value", "second_value", "difference", "p"]
    found, expected = (table.set_index("metric").drop(index="auc")[columns] for table in (found, expected))
    pd.testing.assert_frame_equal(found.loc[expected.index], expected)
    assert contents(released / "comparison") <= contents("comparison")


def test_nobody_moves_when_the_ledger_is_migrated_and_a_patient_joins():
    before = read_json("splits/data/ledger.json")
    Image.fromarray(discs(100)[0]).save("data/A.png")
    rows = read_csv(COHORT)
    newcomer = pd.DataFrame([{"patient_id": "A", "image": "A.png", "mpp": 0.5}])
    pd.concat([newcomer, rows]).drop(columns="split").to_csv(COHORT, index=False)
    folds = read_csv(api.split(cohort=COHORT, folds=2)).set_index("patient_id")["fold"].to_dict()
    assert folds.pop("A") in "01"
    assert folds == read_csv("runs/discs/splits.csv").set_index("patient_id")["fold"].to_dict()
    after = read_json("splits/data/ledger.json")
    assert (before["version"], after["version"]) == (1, 2)
    assert before["places"].items() < after["places"].items()
    assert after["test_scorings"] == before["test_scorings"]


def test_tiles_decode_as_they_did_and_are_cut_the_same_again():
    def hashes(path):
        return [hashlib.sha256(part.tobytes()).hexdigest() for part in PatientTiles(Path(path)).decode(0)]

    expected = read_json("expected.json")["tiles"]
    rebuilt = api.tiles(*QUICK, cohort=COHORT)
    assert {path: hashes(path) for path in expected} == expected
    assert len(rebuilt) == 6
    for path in rebuilt.values():
        assert hashes(path) in [each for name, each in expected.items() if Path(name).name == path.name]


def test_a_searchs_winner_trains_into_an_old_run_that_is_kept_whole(released):
    Path("runs/discs/notes.md").write_text("Mine")
    run = api.train(experiment="search/best.yaml", out="runs/discs", overwrite=True)
    best, used = (
        yaml.safe_load(Path(name).read_bytes()) for name in ("search/best.yaml", run / "config.yaml")
    )
    for name in ("lr", "weight_decay", "steps", "loss", "augment", "tuned_on"):
        assert used[name] == best[name] or best[name].items() <= used[name].items()
    # The same seed and steps as the winning trial, but for rounding in the loss.
    assert read_json(run / "metrics.json")["dice"]["value"] == pytest.approx(0.349, abs=0.01)
    assert "ptimistic" in (run / "report.html").read_text(encoding="utf-8")
    assert contents(released / "runs/discs") <= contents("runs/discs.earlier-1")
    assert (run / "notes.md").read_text() == "Mine"


def test_a_tabular_run_is_repeated_exactly_and_the_old_one_is_kept_whole(released):
    run = api.train(*FOREST, cohort=COHORT, folds=2, out="runs/forest")
    assert_same_metrics(run, released / "runs/forest", redefined=("calibration_error", "auc"))
    found, expected = (
        pd.read_csv(each / "predictions/out_of_fold.csv") for each in (run, released / "runs/forest")
    )
    pd.testing.assert_frame_equal(found, expected)
    assert contents(released / "runs/forest") <= contents("runs/forest.earlier-1")


def test_a_search_is_replaced_only_when_asked_and_nothing_is_lost(released):
    search = {"cohort": COHORT, "folds": 2, "trials": 1, "out": "search"}
    with pytest.raises(UserError, match="overwrite=true"):
        api.tune(*FOREST, **search)
    api.tune(*FOREST, **search, overwrite=True)
    journal = (released / "search/study.journal").read_bytes()
    assert Path("search/study.journal").read_bytes().startswith(journal)
    assert contents(released / "search") - contents("search") == {journal}


def test_predicting_again_replaces_lobules_files_and_keeps_a_correction():
    corrected = read_json("predictions/P00.geojson")
    del corrected["features"][0]
    Path("predictions/P00.geojson").write_text(json.dumps(corrected))
    with pytest.raises(UserError, match="1 of 8 slides were not predicted"):
        api.predict(run="runs/discs", cohort=COHORT, probabilities=True, out="predictions")
    assert read_json("predictions/P00.geojson") == corrected
    listed = pd.read_csv("predictions/cohort.csv", index_col="slide_id")
    assert len(listed) == 8 and listed.loc["P00", "annotations"] == "P00.geojson"
    assert listed["model"].isna().to_dict() == {slide: slide == "P00" for slide in listed.index}
    assert read_json("predictions/P01.probabilities.json")["version"] == 2
    assert not list(Path("predictions").glob("*earlier*"))
