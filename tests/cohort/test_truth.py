"""Synthetic cohorts in which some rows hold a model's untouched predictions."""

import json

import pandas as pd
import pytest
import shapely

from lobule import UserError, api, read_annotations
from lobule.annotations import shape_table, write_geojson
from lobule.training.preparation import prepare
from tests.cohorts import TINY, read_csv, settings, write_cohort


def with_predictions(study, predicted, patients=6, **columns):
    """The predictions are the true discs, a pixel smaller."""
    manifest = write_cohort(
        study,
        patients,
        64,
        annotations=lambda n: f"{n}.geojson" if n in predicted else f"P{n:02}_mask.png",
        **columns,
    )
    for n in predicted:
        outlines = shapely.buffer(read_annotations(f"P{n:02}_mask.png").shapes["geometry"].to_numpy(), -1)
        write_geojson(study / f"{n}.geojson", shape_table(outlines, "foreground", origin="predicted"))
    return manifest


def slides(entries):
    return [entry.slide_id for entry in entries]


def test_predictions_are_trained_on_but_not_scored(study):
    manifest = with_predictions(study, [1, 4, 5], patient_id=lambda n: "AABCDE"[n])
    prepared = prepare(manifest, settings())
    assert slides(prepared.scored_on("ABCDE")) == ["P00", "P02", "P03"]
    assert len(prepared.trained_on("ABCDE")) == 6 and sorted(prepared.tiles) == list("ABCDE")
    assert list(filter(prepared.can_validate, "ABCDE")) == ["B", "C"]
    assert len(prepare(manifest, settings("predicted_truth=true")).scored_on("ABCDE")) == 6


def test_a_run_states_that_it_trained_on_predictions(study):
    with_predictions(study, [1, 4])
    run = api.train("cohort=cohort.csv", *TINY, steps=1, folds=2)
    assert sorted(read_csv(run / "patients.csv")["patient_id"]) == ["P00", "P02", "P03", "P05"]
    flow = pd.read_csv(run / "tables" / "flow.csv").set_index("step")["patients"].to_dict()
    assert flow == {"In the cohort": 6, "Unreviewed predictions: trained on, not scored": 2, "Scored": 4}
    page = (run / "report.html").read_text()
    assert "2 images of 2 patients" in page and "for training, and never for scoring" in page
    with pytest.raises(UserError, match="no truth to score against"):
        api.train(
            *TINY, cohort=run / "predictions" / "cohort.csv", classes=["foreground"], check_alignment=False
        )


def test_evaluate_leaves_out_predicted_truth_unless_asked_and_says_so(study):
    manifest = with_predictions(study, [1, 4])
    out = api.evaluate(cohort=manifest, predictions=manifest)
    assert list(read_csv(out / "patients.csv")["patient_id"]) == ["P00", "P02", "P03", "P05"]
    assert "nobody has reviewed: P01, P04" in (out / "report.html").read_text()
    out = api.evaluate(cohort=manifest, predictions=manifest, predicted_truth=True, out="both")
    assert len(read_csv(out / "patients.csv")) == 6
    assert "agreement between two models" in (out / "report.html").read_text()


def test_a_test_set_of_predictions_is_refused_and_not_logged(study):
    manifest = with_predictions(study, [0, 1], split=lambda n: "test" if n < 2 else "train")
    with pytest.raises(
        UserError, match=r"row 2, 3: the areas in 0\.geojson, 1\.geojson.*predicted_truth=true"
    ):
        api.evaluate(cohort=manifest, predictions=manifest, split="test")
    assert not [
        path for path in study.glob("splits/*/ledger.json") if json.loads(path.read_text())["test_scorings"]
    ]


def test_a_corrected_file_is_truth(study):
    manifest = with_predictions(study, [1, 4])
    content = json.loads((study / "1.geojson").read_text())
    content["features"].pop()
    (study / "1.geojson").write_text(json.dumps(content))
    assert slides(prepare(manifest, settings()).scored_on(["P01", "P04"])) == ["P01"]


def test_a_prediction_of_nothing_is_not_truth_either(study):
    manifest = with_predictions(study, [1, 4], model=lambda n: "run/fold_0" if n in (1, 4) else "")
    write_geojson(study / "4.geojson", shape_table([], [], origin="predicted"))
    assert slides(prepare(manifest, settings()).scored_on(["P00", "P01", "P04"])) == ["P00"]


def test_predicted_cells_dont_disqualify_drawn_areas_on_the_same_image(study):
    manifest = write_cohort(study, 3, 64, annotations=lambda n: f"P{n:02}_mask.png;cells.geojson")
    write_geojson(study / "cells.geojson", shape_table([shapely.Point(16, 16)], "cell", origin="predicted"))
    assert len(prepare(manifest, settings()).scored_on(["P00", "P01", "P02"])) == 3


def test_a_classifiers_labels_are_not_truth(study):
    manifest = write_cohort(
        study,
        4,
        64,
        annotations=lambda n: "",
        label=lambda n: ["In situ", "benign"][n % 2],
        p_in_situ=lambda n: 0.9 - 0.8 * (n % 2),
        p_benign=lambda n: 0.1 + 0.8 * (n % 2),
    )
    given = {"cohort": manifest, "predictions": manifest, "task": "classification"}
    with pytest.raises(UserError, match="the labels are a model's predictions"):
        api.evaluate(**given)
    with pytest.raises(UserError, match="no truth to score against"):
        api.train(cohort=manifest, model="classifier")
    metrics = json.loads((api.evaluate(**given, predicted_truth=True) / "metrics.json").read_text())
    assert metrics["accuracy"]["value"] == 1
