"""A division into training and test patients is followed or refused, wherever and however it is written."""

from pathlib import Path

import pandas as pd
import pytest

from lobule import api
from lobule.cohort.manifest import read_manifest
from lobule.cohort.own_split import own_split, with_marked_sides
from lobule.errors import UserError
from lobule.training.tabular_data import prepare_table
from tests.cohorts import read_csv, settings, write_cohort

PATIENTS = ["P00", "P01", "P02", "P03"]
# In each, the last patient alone is a test patient.
FOLLOWED = {
    "Set": ["train", "train", "train", "test"],
    "subset": ["Training", "Training", "Validation", "Testing"],
    "train_test": ["TRAIN", "val", "dev", "hold-out"],
    "Partition": ["Training set", "training set", "Tuning set", "Test set"],
    "Gruppe": ["", "NA", "", "held out"],
    "Cohort": ["discovery", "discovery", "internal validation", "External validation"],
    "usage": ["tr", "tr", "tr", "te"],
    "split": ["training", "trainval", "valid", "Holdout"],
    "fold": ["training", "training", "val", "testing"],
    "label": ["train", "train", "train", "testA"],
    "is_test": ["0", "0", "0", "1"],
    "Hold-out": ["", "", "", "x"],
    "in training set": ["TRUE", "TRUE", "TRUE", "FALSE"],
}
REFUSED = [
    ("Set", ["train", "train", "excluded", "test"], "row 4: Set is 'excluded'. Write train or test"),
    ("Set", ["train", "train", "train", "tset"], "row 5: Set is 'tset'"),
    ("cv", ["0", "1", "2", "test"], "row 2: cv is '0'.*folds go in a column fold"),
    ("source", ["TCGA train", "TCGA train", "TCGA train", "CPTAC test"], "source is 'TCGA train'"),
    ("Cohort", ["training", "training", "training", "validation"], "validation patients .* but no test"),
    ("Cohort", ["derivation", "derivation", "derivation", "Validation"], "validation patients"),
    ("train_test", ["0", "0", "0", "1"], "may mark the test patients"),
    ("is_train", ["x", "x", "x", ""], "may mark the test patients"),
    ("Partition", ["0", "0", "1", "2"], "row 2: Partition is '0'"),
    ("Test", ["no", "no", "no", "yes"], "may mark the test patients"),
]
ORDINARY = {
    "referral": ["internal", "external", "internal", "external"],
    "arm": ["test", "control", "test", "control"],
    "scan": ["valid", "invalid", "valid", "valid"],
    "HER2 test": ["FISH", "IHC", "FISH", "IHC"],
    "notes": ["HER2 test pending", "", "", "blurred"],
    "section": ["TS", "BS", "DX", "TS"],
    "published_split": ["train", "val", "train", "train"],
}


def table(name, **columns):
    pd.DataFrame({"patient_id": PATIENTS, **columns}).to_csv(name, index=False)
    return name


def manifest(**columns):
    images = [f"{patient}.svs" for patient in PATIENTS]
    for image in images:
        Path(image).touch()
    return read_manifest(table("cohort.csv", image=images, **columns))


def sealed(cohort):
    return [entry.patient_id for entry in cohort.entries if entry.split == "test"]


READERS = {
    "manifest": lambda columns: manifest(**columns),
    "splits": lambda columns: with_marked_sides(manifest(), table("splits.csv", **columns), None),
    "patients": lambda columns: with_marked_sides(manifest(), None, table("clinical.csv", **columns)),
}


@pytest.mark.parametrize("where", READERS)
@pytest.mark.parametrize("header", FOLLOWED)
def test_the_test_patient_is_found(study, where, header):
    cohort = READERS[where]({header: FOLLOWED[header]})
    assert sealed(cohort) == ["P03"]
    assert own_split(cohort, "splits.csv" if where == "splits" else None) == []


@pytest.mark.parametrize("where", READERS)
@pytest.mark.parametrize(("header", "values", "message"), REFUSED)
def test_what_is_unclear_is_refused(study, where, header, values, message):
    with pytest.raises(UserError, match=message):
        READERS[where]({header: values})


def test_other_columns_mark_nobody(study):
    assert {entry.split for entry in manifest(**ORDINARY).entries} == {None}


def test_marks_that_contradict_each_other_are_refused(study):
    with pytest.raises(UserError, match="row 5: Set is 'test', but by split this is a train patient"):
        manifest(split=["train"] * 4, Set=FOLLOWED["Set"])
    with pytest.raises(UserError, match=r"row 5: patient P03 is marked test here, but train in .*cohort.csv"):
        with_marked_sides(manifest(split=["train"] * 4), None, table("clinical.csv", Set=FOLLOWED["Set"]))


def test_a_test_patient_whose_id_is_spelt_otherwise_is_not_lost(study):
    Path("clinical.csv").write_text("Study ID,Set\nP00,train\nP01,train\nP02,train\nP-3,test\n")
    with pytest.raises(UserError, match=r"test patient P-3, who is not in .* no row for P03"):
        with_marked_sides(manifest(), None, "clinical.csv")


def test_folds_beside_marks(study):
    expected = [{"P00": "0", "P01": "1", "P02": "1", "P03": "test"}]
    assert own_split(manifest(fold=["0", "1", "1", "Hold-out"]), None) == expected
    assert own_split(manifest(), table("own.csv", fold=["0", "1", "1", ""], Set=FOLLOWED["Set"])) == expected
    with pytest.raises(UserError, match=r"P03 has split=test.*and also fold 0"):
        own_split(manifest(), table("own.csv", fold=["0", "1", "1", "0"], Set=FOLLOWED["Set"]))
    with pytest.raises(UserError, match="the fold external may be a test set"):
        own_split(manifest(fold=["0", "1", "1", "external"]), None)
    with pytest.raises(UserError, match="the fold Leeds test may be a test set"):
        own_split(manifest(fold=["0", "1", "1", "Leeds test"]), None)
    with pytest.raises(UserError, match="assigns no folds"):
        own_split(manifest(), table("own.csv", Set=FOLLOWED["Set"]))


@pytest.mark.parametrize("where", ["cohort", "splits", "patients"])
def test_the_test_patients_are_in_no_fold(study, where):
    marks = {"Partition": FOLLOWED["Partition"]}
    given = {"cohort": write_cohort(study, 4, side=32)}
    if where == "cohort":
        read_csv("cohort.csv").assign(**marks).to_csv("cohort.csv", index=False)
    else:
        given[where] = table("marks.csv", **marks)
    folds = read_csv(api.split(**given))["fold"].tolist()
    assert (sorted(folds[:3]), folds[3]) == (["0", "1", "2"], "test")


@pytest.mark.parametrize("header", ["subset", "split", "fold", "is_test"])
def test_a_table_of_features_loses_its_test_rows_and_learns_nothing_from_the_marks(study, header):
    table("features.csv", area=[1.5, 3.5, 2.5, 4.5], risk=list("aabb"), **{header: FOLLOWED[header]})
    data = prepare_table(Path("features.csv"), None, settings("target=risk"), True)
    assert (data.rows["patient_id"].tolist(), list(data.features.values)) == (PATIENTS[:3], ["area"])


def test_a_table_of_features_follows_the_clinical_tables_marks(study):
    table("features.csv", area=[1.5, 3.5, 2.5, 4.5])
    table("clinical.csv", risk=list("aabb"), Set=FOLLOWED["Set"])
    data = prepare_table(Path("features.csv"), None, settings("target=risk", "patients=clinical.csv"), True)
    assert data.rows["patient_id"].tolist() == PATIENTS[:3]


def test_a_runs_split_shows_the_test_patients_that_only_its_table_marks(study):
    table("features.csv", area=[1.5, 3.5, 2.5, 4.5], risk=list("aabb"), Set=FOLLOWED["Set"])
    data = prepare_table(Path("features.csv"), write_cohort(study, 4, side=32), settings("target=risk"), True)
    assert data.split.development == PATIENTS[:3]
    assert read_csv(api.split(cohort="cohort.csv"))["fold"].tolist()[3] == "test"
