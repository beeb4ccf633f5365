"""A study's seal holds from any folder. The cohorts are synthetic."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest
import shapely
import yaml

from lobule import UserError, api
from lobule.cli.main import main
from lobule.cli.planning import plan_jobs
from lobule.jobs.running import run_locally
from lobule.settings import Device, Launcher
from lobule.study import in_study, study_root, tracking_root
from tests.cohorts import TINY, read_csv, write_cohort, write_outlines


def new_study(folder):
    (folder / ".dvc").mkdir(parents=True)
    (folder / "train.py").touch()
    return folder


def sealed_in(splits):
    table = read_csv(splits)
    return set(table["patient_id"][table["fold"] == "test"])


def seal(folder, manifest="data/cohort.csv", **settings):
    with chdir(folder):
        sealed = sealed_in(api.split(cohort=manifest, test_fraction=0.25, folds=2, **settings))
    assert len(sealed) == 2
    return sealed


def split_from(folder, manifest):
    """The patients who are kept out of training, and the study that says so."""
    folder.mkdir(exist_ok=True)
    with chdir(folder):
        splits = api.split(cohort=manifest, folds=2).resolve()
    return sealed_in(splits), splits.parents[2]


def copy_manifest(manifest, copy, rows=slice(None)):
    table = read_csv(manifest)[rows]
    for column in ("image", "annotations"):
        table[column] = [str(manifest.parent / name) for name in table[column]]
    copy.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(copy, index=False)
    return copy


def forget_studies():
    """As for another user, or for a study that an earlier Lobule sealed."""
    shutil.rmtree(Path(os.environ["XDG_STATE_HOME"], "lobule"))


def study_for(command, *arguments):
    return plan_jobs(command, list(arguments))[0].study


@pytest.fixture
def home(study):
    write_cohort(new_study(study / "home") / "data", 8)
    return study / "home"


@pytest.fixture
def archive(study):
    return write_cohort(study / "archive", 8)


@pytest.mark.parametrize(
    ("folder", "manifest"),
    [
        (".", "home/data/cohort.csv"),
        ("unrelated", "../home/data/cohort.csv"),
        ("other", "../home/data/cohort.csv"),
        ("home/data", "cohort.csv"),
        ("unrelated", "../link_to_study/data/cohort.csv"),
        ("other", "data/cohort.csv"),
        ("unrelated", "../copies/cohort.csv"),
    ],
)
def test_a_seal_holds_from_any_folder(study, home, folder, manifest):
    sealed = seal(home)
    forget_studies()
    (study / "link_to_study").symlink_to(home)
    (new_study(study / "other") / "data").symlink_to(home / "data")
    copy_manifest(home / "data/cohort.csv", study / "copies/cohort.csv")
    assert split_from(study / folder, manifest) == (sealed, home)
    assert list(study.glob("**/ledger.json")) == [home / "splits/data/ledger.json"]


def test_training_from_the_parent_leaves_the_sealed_out_and_is_kept_in_the_study(study, home, monkeypatch):
    sealed = seal(home)
    (home / "conf/experiment").mkdir(parents=True)
    (home / "conf/experiment/short.yaml").write_text("# @package _global_\nsteps: 1\nonly_fold: 0\nfolds: 2")
    assert main(["train", *TINY, "cohort=home/data/cohort.csv", "experiment=short"]) == 0
    (run,) = home.glob("runs/data/*")
    assert sealed_in(run / "splits.csv") == sealed
    assert sealed.isdisjoint(path.name[:3] for path in home.glob("tiles/**/*.arrow"))
    assert (home / "mlflow.db").exists()
    assert list(study.iterdir()) == [home]

    monkeypatch.chdir(new_study(study / "other"))
    results = api.evaluate(run=run, split="test")
    assert set(read_csv(results / "patients.csv")["patient_id"]) == sealed
    assert len(json.loads((home / "splits/data/ledger.json").read_text())["test_scorings"]) == 1


def test_a_runs_own_files_are_not_taken_from_another_study_that_names_them_alike(study, home, monkeypatch):
    sealed = seal(home)
    table = {
        "patient_id": [f"P{n:02}" for n in range(8)],
        "area": [3, 1, 4, 1, 5, 9, 2, 6],
        "level": [1, 2] * 4,
    }
    pd.DataFrame(table).to_csv(home / "table.csv", index=False)
    forest = "model=involution_forest", "model.network.n_estimators=2", "table=table.csv", "split_by=patient"
    with chdir(home):
        run = api.train(*forest, cohort="data/cohort.csv", only_fold=min({*table["patient_id"]} - sealed))
    monkeypatch.chdir(new_study(study / "other"))
    write_cohort(study / "other/data", 2)
    results = api.evaluate(run=run, split="test")
    assert set(read_csv(results / "patients.csv")["patient_id"]) == sealed


def test_an_analysis_from_outside_leaves_the_sealed_out(study, home, monkeypatch):
    manifest = write_cohort(home / "data", 8, annotations=lambda _: "duct.geojson")
    write_outlines(home / "data/duct.geojson", [("1", shapely.box(0, 0, 20, 20))])
    sealed = seal(home)
    monkeypatch.setattr("lobule.commands.analyse._track", lambda *_: None)
    results = api.analyse(analysis="grading", cohort=manifest)
    assert set(read_csv(results / "excluded.csv")["patient_id"]) == sealed


def test_every_kind_of_input_names_its_study(study, home):
    seal(home)
    (home / "runs/a").mkdir(parents=True)
    (home / "runs/a/config.yaml").write_text("cohort: data/cohort.csv")
    (study / "moved").mkdir()
    (study / "moved/config.yaml").write_text(yaml.safe_dump({"cohort": str(home / "data/cohort.csv")}))
    for line in (
        "check cohort=home/data/cohort.csv",
        "tiles cohort=home/data/cohort.csv",
        "tune cohort=home/data/cohort.csv",
        "train model=odx_classifier table=home/analyses/patients.csv",
        "predict run=moved images=home/data/*.png",
        "evaluate cohort=home/data/cohort.csv predictions=theirs.csv",
        "evaluate run=home/runs/a split=test",
        "evaluate run=moved split=test",
        "analyse analysis=grading predictions=home/predictions/cohort.csv",
        "analyse analysis=agreement table=home/readers.csv",
        "export run=home/runs/a",
        "compare runs=[home/runs/a,home/runs/a]",
    ):
        assert study_for(*line.split()) == home, line
    assert study_for("predict", "run=home/runs/a", "images=new/*.png") == study


def test_a_manifest_in_an_archive_is_sealed_by_the_study_that_uses_it(study, archive):
    sealed = seal(home := new_study(study / "home"), archive)
    assert split_from(study / "unrelated", archive) == (sealed, home)
    assert split_from(archive.parent, "cohort.csv") == (sealed, home)
    assert split_from(study, copy_manifest(archive, study / "all.csv")) == (sealed, home)
    assert not [path for path in archive.parent.iterdir() if path.suffix not in (".png", ".csv")]

    other = new_study(study / "other")
    with pytest.raises(UserError, match=r"sealed for testing in the study .*home, and not in .*other"):
        split_from(other, archive)
    with chdir(other):
        assert study_for("predict", "run=elsewhere", f"cohort={archive}") == other
        (other / "data").mkdir()
        (other / "data/tnbc").symlink_to(archive.parent)
        with pytest.raises(UserError, match="sealed for testing in the study"):
            study_for("train", "data=tnbc")
    # The remedy that the message gives.
    shutil.copytree(home / "splits", other / "splits")
    assert split_from(other, archive) == (sealed, other)


def test_a_study_whose_data_is_a_link_to_an_archive(study, archive, monkeypatch):
    (home := new_study(study / "home")).joinpath("data").symlink_to(archive.parent)
    sealed = seal(home)
    assert split_from(study / "unrelated", archive) == (sealed, home)
    forget_studies()
    assert split_from(study, "home/data/cohort.csv") == (sealed, home)
    forget_studies()
    monkeypatch.setenv("PWD", str(home / "data"))
    assert split_from(home / "data", "cohort.csv") == (sealed, home)


def test_two_studies_of_one_archive_keep_their_own_splits_and_nothing_chooses_between_them(study, archive):
    first, second = new_study(study / "first"), new_study(study / "second")
    seals = []
    for seed, folder in enumerate((first, second)):
        copy_manifest(archive, folder / "data/cohort.csv")
        seals.append(seal(folder, split_seed=seed))
    assert seals[0] != seals[1]
    assert split_from(first, second / "data/cohort.csv") == (seals[1], second)
    with pytest.raises(UserError, match="sealed for testing in the study"):
        split_from(study / "unrelated", archive)


def test_another_studys_manifest_of_this_studys_images_is_refused(study, home):
    sealed, other = seal(home), new_study(study / "other")
    forget_studies()
    manifest = copy_manifest(home / "data/cohort.csv", other / "data/cohort.csv")
    with pytest.raises(UserError, match="sealed for testing in the study"):
        split_from(other, manifest)
    own = write_cohort(study / "own", 2)
    with chdir(other), pytest.raises(UserError, match="sealed for testing in the study"):
        study_for("analyse", "analysis=morphometry", f"cohort={own}", f"second_cohort={home}/data/cohort.csv")
    rows = read_csv(manifest)
    rows[~rows["patient_id"].isin(sealed)].to_csv(manifest, index=False)
    assert split_from(other, manifest) == (set(), other)


def test_test_patients_that_the_manifest_marks_bind_no_study(study):
    manifest = write_cohort(study / "archive", 6, split=lambda n: "test" if n < 2 else "train")
    for name in ("first", "second"):
        assert split_from(study / name, manifest) == ({"P00", "P01"}, study / name)


def test_a_table_without_images_keeps_its_study(study):
    table = study / "table.csv"
    pd.DataFrame({"patient_id": list("abcd"), "x": range(4)}).to_csv(table, index=False)
    (ledger := new_study(study / "home") / "splits/table/ledger.json").parent.mkdir(parents=True)
    places = {name: {"test": name == "a", "folds": {}} for name in "abcd"}
    ledger.write_text(
        json.dumps({"version": 1, "cohort_id": "c", "manifests": ["../table.csv"], "places": places})
    )
    with chdir(study / "home"):
        api.import_cohort(
            "source=folder", f"path={write_cohort(study / 'few', 1).parent}", "pattern={patient}.png"
        )
    assert study_for("train", "model=odx_classifier", "table=table.csv") == study / "home"


def test_dvcs_temporary_copy_is_its_own_study_and_tracks_in_the_real_one(study, home, monkeypatch):
    sealed = seal(home)
    shutil.copytree(home, study / "copy")
    copy = (study / "copy").rename(home / ".dvc/copy")
    monkeypatch.setenv("DVC_ROOT", str(home))
    for manifest in ("data/cohort.csv", home / "data/cohort.csv"):
        assert split_from(copy, manifest) == (sealed, copy)
    with chdir(copy):
        assert tracking_root() == home
        with in_study(study):
            assert tracking_root() == study


def test_workers_and_jobs_are_in_their_commands_study(study, home):
    code = "from lobule.study import study_root; print(study_root())"
    with in_study(home):
        outcomes = dict(run_locally([study_root], Launcher(jobs=1), Device.cpu, lambda: None))
        job = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (outcomes, job.stdout.strip(), study_root()) == ({0: home}, str(home), study)


@pytest.mark.parametrize("name", ["why?", "My%20Study", "it's $x [1]"])
def test_a_study_with_signs_in_its_name_has_its_own_conf(study, name):
    home = new_study(study / name)
    (home / "conf").mkdir()
    (home / "conf/config.yaml").write_text("folds: 4")
    splits = api.split(cohort=write_cohort(home / "data", 4))
    assert (splits.parents[2], read_csv(splits)["fold"].nunique()) == (home, 4)
