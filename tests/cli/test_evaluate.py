import json
import shutil
import weakref

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient
from PIL import Image
from shapely import box
from sklearn.metrics import f1_score

from lobule import UserError, api
from lobule.tasks.classification.images import ImageClassification
from tests.cohorts import discs, read_csv, write_cohort, write_outlines


@pytest.fixture
def theirs(study):
    manifest = write_cohort(
        study, 6, patient_id=lambda n: f"P{n // 2}", split=lambda n: "test" if n < 2 else ""
    )
    for n in range(6):
        Image.fromarray(discs(n, radius=7 + n)[1]).save(study / f"found{n}.png")
    return read_csv(manifest).assign(annotations=[f"found{n}.png" for n in range(6)])


def dice(predictions, **settings):
    predictions.to_csv("theirs.csv", index=False)
    out = api.evaluate(cohort="cohort.csv", predictions="theirs.csv", **settings)
    return json.loads((out / "metrics.json").read_text())["dice"]["value"]


def expected(numbers):
    return pytest.approx(
        f1_score(
            *(
                np.ravel([discs(n, radius=radius(n))[1] > 0 for n in numbers])
                for radius in (lambda n: 9, lambda n: 7 + n)
            )
        )
    )


def test_test_patients_are_scored_only_on_request_and_that_is_logged(study, theirs):
    assert dice(theirs) == expected(range(2, 6))
    assert dice(theirs, split="test") == dice(theirs[::-1], split="test") == expected(range(2))
    (ledger,) = study.glob("splits/*/ledger.json")
    assert [scoring["what"] for scoring in json.loads(ledger.read_text())["test_scorings"]] == [
        "theirs.csv"
    ] * 2


def test_a_patient_is_scored_whole_or_not_at_all(theirs, capsys):
    assert dice(theirs[:4]) == expected([2, 3])
    assert "no predictions for 1 of the 2 annotated patients" in capsys.readouterr().out
    with pytest.raises(UserError, match="no prediction for slide P05"):
        dice(theirs[:5])
    with pytest.raises(UserError, match="split=test"):
        dice(theirs[:2])
    with pytest.raises(UserError, match="no such patient_id"):
        dice(theirs.assign(patient_id="nobody"))


def test_the_page_accounts_for_everyone_and_shows_a_patients_worst_image(study):
    def patient(number):
        return "many" if number < 12 else f"P{number}"

    blank, sealed = lambda n: "" if n == 13 else f"P{n:02}_mask.png", lambda n: "test" * (n == 14)
    theirs = read_csv(write_cohort(study, 15, 64, patient_id=patient, annotations=blank, split=sealed))[:12]
    Image.fromarray(discs(11, 64, radius=6)[1]).save("poor.png")
    Image.fromarray(discs(0, 64, radius=8)[1]).save("fair.png")
    theirs.loc[[0, 11], "annotations"] = "fair.png", "poor.png"
    dice(theirs, out="scored")
    worst = f1_score(*(discs(11, 64, radius)[1].ravel() > 0 for radius in (9, 6)))
    assert f"Image P11, the worst of 12, has {worst:.2f}." in (study / "scored/report.html").read_text()
    assert pd.read_csv("scored/tables/flow.csv").to_numpy().tolist() == [
        ["In the cohort", 4, 15],
        ["Sealed for testing", 1, 1],
        ["Not annotated", 1, 1],
        ["Not predicted", 1, 1],
        ["Scored", 1, 12],
    ]


def test_two_tools_are_tracked_and_compared_by_folder_or_by_id(study, theirs):
    values = [dice(theirs, out="first"), dice(read_csv("cohort.csv"), out="second")]
    client = MlflowClient(f"sqlite:///{study}/mlflow.db")
    experiment = client.get_experiment_by_name("evaluations").experiment_id
    runs = {run.data.params["out"]: run for run in client.search_runs([experiment])}
    assert [runs[name].data.metrics["dice"] for name in ("first", "second")] == pytest.approx(values)
    shutil.rmtree("second")
    row = pd.read_csv(api.compare(runs=["first", runs["second"].info.run_id]) / "comparison.csv").iloc[0]
    assert [row["first_value"], row["second_value"]] == pytest.approx(values)
    mean = api.compare(runs=["first", "first"], metric="dice_per_patient")
    assert set(pd.read_csv(mean / "patients.csv")["metric"]) == {"dice"}
    dice(theirs, split="test", out="sealed")
    with pytest.raises(UserError, match="two patients in common"):
        api.compare(runs=["first", "sealed"])


def test_predictions_in_another_frame_are_refused(study, theirs):
    write_outlines(study / "far.geojson", [("foreground", box(500, 500, 520, 520))])
    with pytest.raises(UserError, match=r"theirs\.csv, row 4: many shapes lie outside"):
        dice(theirs.assign(annotations="far.geojson"))


def test_each_images_counts_are_added_up_and_let_go(study, monkeypatch):
    manifest = write_cohort(study, 8, side=64, patient_id=lambda n: f"P{n // 4}", label=lambda n: "ab"[n % 2])
    tally, earlier, held = ImageClassification.tally, [], []

    def watched(*arguments):
        held.append(sum(each() is not None for each in earlier))
        counts = tally(*arguments)
        earlier.append(weakref.ref(counts["scores"]))
        return counts

    monkeypatch.setattr(ImageClassification, "tally", watched)
    out = api.evaluate(cohort=manifest, predictions=manifest, task="classification", labels="images")
    assert json.loads((out / "metrics.json").read_text())["accuracy"]["value"] == 1
    assert len(held) == 8 and max(held) <= 1


def test_only_its_own_results_are_replaced(study, theirs):
    assert dice(theirs, out="mine") == dice(theirs, out="mine")
    (study / "patients.csv").write_text("patient_id,age\nP1,50\n")
    with pytest.raises(UserError, match="written by something else"):
        dice(theirs, out=".")
    assert "age" in (study / "patients.csv").read_text()


def test_the_clinical_table_makes_subgroups_or_is_refused(study):
    manifest = write_cohort(study, 4, 64, annotations=lambda n: f"found{n}.png")
    for n in range(4):
        Image.fromarray(discs(n, 64, 7 + n)[1]).save(study / f"found{n}.png")
    theirs = read_csv(manifest)
    write_cohort(study, 4, 64)
    (study / "clinical.csv").write_text("Code,er\nP00,pos\nP01,pos\nP02,neg\nP03,neg\n")
    given = {"patients": "clinical.csv", "patient_column": "Code"}
    dice(theirs, **given, out="ev")
    groups = read_csv(study / "ev" / "tables" / "subgroups.csv").query("metric == 'dice'").set_index("group")
    for group, numbers in (("pos", [0, 1]), ("neg", [2, 3])):
        true, found = (
            np.ravel([discs(n, 64, radius(n))[1] > 0 for n in numbers])
            for radius in (lambda n: 9, lambda n: 7 + n)
        )
        assert float(groups["value"][group]) == pytest.approx(f1_score(true, found), abs=1e-4)
    (study / "clinical.csv").write_text("Code,er\nX0,pos\nX1,neg\n")
    with pytest.raises(UserError, match="has none of the patients"):
        dice(theirs, **given)
    (study / "clinical.csv").write_text("Code,er\nP00,pos\nP01,pos\nP02,pos\nP03,pos\n")
    with pytest.raises(UserError, match=r"none of its columns \(er\) divides"):
        dice(theirs, **given)
