import html
import json
import re
import shlex
import shutil

import pandas as pd
import pytest
import yaml
from mlflow import MlflowClient
from PIL import Image

from lobule import UserError, api
from lobule.cli.main import main
from lobule.study import shipped
from lobule.training.run_folder import TOP_FILES
from tests.cohorts import discs, write_cohort
from tests.report.conftest import LABEL


def page(run):
    return html.unescape((run / "report.html").read_text())


def test_every_patient_is_accounted_for_and_the_sealed_one_only_counted(trained):
    run = trained / "plain"
    assert pd.read_csv(run / "tables" / "flow.csv").to_numpy().tolist() == [
        ["In the cohort", 8, 8],
        ["Sealed for testing", 1, 1],
        ["Not annotated", 1, 1],
        ["Scored", 6, 6],
    ]
    assert "52.5 (46.25 to 58.75)" in page(run)
    written = page(run) + "".join(
        path.read_text() for path in [*run.glob("tables/*"), *run.glob("figures/*")]
    )
    assert not re.search("SEALED|Doe[0-9]", re.sub('src="[^"]*"', "", written))


def test_the_page_tells_of_tuning_and_of_the_test_set(trained):
    plain, tuned = page(trained / "plain"), page(trained / "tuned")
    assert "Optimistic" not in plain
    assert "had never been scored" in plain
    assert "Optimistic: the settings of this run were tuned on 1 patient " in tuned
    assert "had been scored 1 time." in tuned
    assert "Optimistic: the settings of tuned" in page(trained / "compared")


def test_the_methods_follow_the_settings(trained):
    plain, tuned = page(trained / "plain"), page(trained / "tuned")
    for phrase in (
        "width: 2",
        "6 patients by 2-fold",
        "2 steps on batches of 2 patches of 64 pixels",
        "was preset",
    ):
        assert phrase in plain
    assert "The threshold was fixed at 0.1." in tuned
    assert "was preset" not in tuned
    assert "too few patients" in plain and "With no patients set aside" in tuned


def test_the_pages_commands_reproduce_the_settings(in_trained, capsys):
    command = re.search("<pre>(lobule .*?)</pre>", page(in_trained / "tuned"))[1]
    train = shlex.split(command.replace("RUN", "tuned"))
    assert main([*train[1:], "--cfg", "job"]) == 0
    again = yaml.safe_load(capsys.readouterr().out)
    assert again | {"out": "tuned"} == yaml.safe_load((in_trained / "tuned" / "config.yaml").read_text())


def test_dvc_keeps_every_result(trained):
    stage = (shipped("dvc.yaml")).read_text()
    for name in (*TOP_FILES, "figures", "tables"):
        assert (trained / "plain" / name).exists()
        assert f"results/${{item}}/{name}" in stage


def test_runs_are_compared_by_mlflow_id_with_or_without_their_folders(in_trained, tmp_path):
    client = MlflowClient(f"sqlite:///{in_trained}/mlflow.db")
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    ids = {run.data.params.get("out"): run.info.run_id for run in runs}
    (logged,) = (run for run in runs if "runs" in run.data.params)
    assert "report.html" in [file.path for file in client.list_artifacts(logged.info.run_id)]
    with pytest.raises(UserError, match="one of its folds"):
        api.compare(runs=["plain", next(run.info.run_id for run in runs if "fold" in run.data.params)])

    away = shutil.move(in_trained / "tuned", tmp_path)
    try:
        by_id = pd.read_csv(api.compare(runs=[ids["plain"], ids["tuned"]]) / "comparison.csv")
    finally:
        shutil.move(away, in_trained / "tuned")
    by_folder = pd.read_csv(in_trained / "compared" / "comparison.csv")
    pd.testing.assert_frame_equal(by_id.drop(columns="second"), by_folder.drop(columns="second"))
    dice = [
        json.loads((in_trained / run / "metrics.json").read_text())["dice"]["value"]
        for run in ("plain", "tuned")
    ]
    assert by_id.loc[0, ["first_value", "second_value"]].tolist() == pytest.approx(dice)


def test_an_external_cohort_is_set_beside_the_runs_own(in_trained, tmp_path):
    """Its patients look like the run's. Then they are made paler, and given twice the true pixel size."""
    for number in range(4):
        for part, suffix in zip(discs(50 + number, 64), ("", "_mask"), strict=True):
            Image.fromarray(part).save(tmp_path / f"P0{number}{suffix}.png")

    def outside(**columns):
        cohort = write_cohort(tmp_path, 4, 64, patient_id=lambda n: f"P0{n + 2}", **columns)
        out = api.evaluate(run="plain", cohort=cohort, same_patients=False, out=tmp_path / "results")
        return pd.read_csv(out / "tables/appearance_shift.csv")["outside"].tolist(), page(out)

    counts, text = outside()
    assert counts == [0, 0, 0, 0] and "lie outside" not in text
    beside = pd.read_csv(tmp_path / "results/tables/cross_validated.csv").set_index("metric")
    assert beside["cross_validated"]["auc"] == pytest.approx(
        json.loads((in_trained / "plain/metrics.json").read_text())["auc"]["value"]
    )
    assert "predicted by the mean of the 2 folds' models" in text
    # That the run also had patients of these ids doesn't send each to one fold's model.
    assert pd.read_csv(tmp_path / "results/patients.csv")["fold"].nunique(dropna=False) == 1

    for number in range(4):
        pale = 255 * (discs(50 + number, 64)[0] / 255) ** 0.6
        Image.fromarray(pale.round().astype("uint8")).save(tmp_path / f"P0{number}.png")
    counts, text = outside(mpp=lambda _: 1.0)
    assert counts == [4, 4, 4, 4]
    assert "outside the training patients' range of haematoxylin, eosin, pixel size and object size" in text


def test_a_run_and_an_evaluation_of_its_predictions_are_paired(in_trained, tmp_path):
    scored = api.evaluate(
        cohort="data/cohort.csv", predictions="plain/predictions/cohort.csv", classes={"foreground": LABEL}
    )
    table = pd.read_csv(api.compare(runs=["plain", scored], out=tmp_path) / "comparison.csv")
    assert table["difference"].dropna().tolist() == pytest.approx([0] * table["difference"].count())
    assert table["metric"][0] == "dice" and table["difference"][0] == 0
