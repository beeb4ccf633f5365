import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lobule import UserError, api
from lobule.cohort.splits import Stratum, deal
from tests.cohorts import read_csv, write_cohort

TRAITS = {"label": lambda n: "pure" if n % 4 else "adjacent", "site": lambda n: "ABC"[n % 3]}


def folds(manifest, **settings):
    return dict(read_csv(api.split(cohort=manifest, **settings))[["patient_id", "fold"]].to_numpy())


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("xyz")), min_size=5), st.integers(2, 5))
def test_folds_are_even_in_size_and_in_each_label(traits, count):
    patients = {str(n): Stratum((True, (label,)), (site,)) for n, (label, site) in enumerate(traits)}
    assigned = deal(patients, {}, count, 0)
    for labels in ("a", "b", "c", "abc"):
        own = [assigned[str(n)] for n, (label, _) in enumerate(traits) if label in labels]
        assert np.ptp(np.bincount(np.array(own, int), minlength=count)) <= 1


def test_row_order_and_training_seed_change_nothing(study):
    manifest = write_cohort(study / "data", 12, **TRAITS)
    first = folds(manifest)
    shutil.rmtree(study / "splits")
    read_csv(manifest).sample(frac=1, random_state=0).to_csv(manifest, index=False)
    assert folds(manifest, seed=5, model="unet") == first
    assert folds(manifest, split_seed=1) != first
    table = read_csv(manifest).assign(fold=lambda rows: rows["patient_id"].map(first))
    assert pd.crosstab(table["label"], table["fold"]).to_numpy().tolist() == [[1, 1, 1], [3, 3, 3]]


def test_adding_patients_or_correcting_labels_moves_nobody(study):
    before = folds(write_cohort(study / "data", 10, **TRAITS), test_fraction=0.2)
    after = folds(write_cohort(study / "data", 20, label=lambda n: "pure" if n % 2 else "adjacent"))
    assert before.items() <= after.items()
    assert [list(each.values()).count("test") for each in (before, after)] == [2, 4]


def test_the_test_set_is_the_same_under_every_scheme(study):
    manifest = write_cohort(study / "data", 12, **TRAITS)
    schemes = [
        {"test_fraction": 0.25},
        {"folds": 4},
        {"split_by": "site"},
        {"split_by": "patient"},
        {"split_seed": 3},
    ]
    sealed = [{p for p, fold in folds(manifest, **scheme).items() if fold == "test"} for scheme in schemes]
    assert len(sealed[0]) == 3
    assert all(each == sealed[0] for each in sealed)


def test_another_manifest_of_the_same_patients_shares_the_split(study):
    manifest = write_cohort(study / "data", 9, **TRAITS)
    before = folds(manifest)
    read_csv(manifest)[2:].drop(columns="label").to_csv(study / "data" / "cells.csv", index=False)
    assert folds(study / "data" / "cells.csv").items() <= before.items()


def test_an_unrelated_cohort_with_the_same_ids_has_its_own(study):
    folds(write_cohort(study / "first", 9), test_fraction=0.3)
    second = write_cohort(study / "second", 9, side=64)
    with pytest.raises(UserError, match=r"may be sealed patient P0\d of splits/first.*same_patients=false"):
        folds(second)
    assert "test" not in folds(second, same_patients=False).values()
    assert "test" not in folds(second).values()


def test_other_slides_of_the_same_patients_get_their_places(study):
    before = folds(write_cohort(study / "first", 9), test_fraction=0.3)
    second = write_cohort(study / "second", 9, side=64, patient_id=lambda n: f"p-{n}")
    assert list(folds(second, same_patients=True).values()) == list(before.values())
    assert list(folds(second).values()) == list(before.values())


def test_a_patient_who_is_sealed_later_is_not_trained_on_through_another_cohort(study):
    first, second = write_cohort(study / "first", 9), write_cohort(study / "second", 9, side=64)
    folds(first), folds(second)
    folds(write_cohort(study / "first", 9, split=lambda n: "" if n else "test"))
    with pytest.raises(UserError, match="may be sealed patient P00"):
        folds(second)
    assert folds(second, same_patients=True)["P00"] == folds(second)["P00"] == "test"


@pytest.mark.parametrize(
    "ids",
    [("007", "7"), ("12", "12.0"), ("P-01", "P01"), ("P 02", "P02"), ("B_3", "b03"), ("14-225", "14225")],
)
def test_ids_that_differ_only_in_punctuation_or_zeros_need_the_users_word(study, ids):
    manifest = write_cohort(study, 4, patient_id=[*ids, "X", "Y"].__getitem__)
    with pytest.raises(UserError, match=r"\(row \d\) and .* differ only in punctuation or zeros"):
        folds(manifest)
    assert len(folds(manifest, distinct_ids=True)) == len(folds(manifest)) == 4
    with pytest.raises(UserError, match=r"ids X \(row 4\) and X\. \(row 5\) differ"):
        folds(write_cohort(study, 4, patient_id=[*ids, "X", "X."].__getitem__))


def test_ids_with_other_numbers_are_not_taken_for_each_other(study):
    ids = ["1-11", "11-1", "10", "100", "1", "1.5", "1.50", "A1B", "AB1", "P10", "P01"]
    assert len(folds(write_cohort(study, len(ids), patient_id=ids.__getitem__))) == len(ids)


@pytest.mark.parametrize(("answer", "is_sealed"), [("same_patients", True), ("distinct_ids", False)])
def test_a_sealed_id_that_returns_without_its_zeros_needs_the_users_word(study, answer, is_sealed):
    folds(write_cohort(study, 5, patient_id=lambda n: f"00{7 - n}", split=lambda n: "" if n else "test"))
    manifest = write_cohort(study, 6, patient_id=lambda n: f"00{7 - n}" if n < 5 else "7")
    read_csv(manifest)[1:].to_csv(manifest, index=False)
    with pytest.raises(UserError, match=r"patient 7 \(row 6\) may be sealed patient 007"):
        folds(manifest)
    assert (folds(manifest, **{answer: True})["7"] == "test") == is_sealed
    assert (folds(manifest)["7"] == "test") == is_sealed


def test_test_patients_may_be_marked_in_the_patients_table(study):
    (study / "patients.csv").write_text("Patient,Set\nP00,test\nP01,train\nP02,train\nP03,train\n")
    assert folds(write_cohort(study, 4), patients="patients.csv")["P00"] == "test"


def test_sites_may_be_in_the_patients_table(study):
    manifest = write_cohort(study, 4, site=lambda n: "" if n else "01")
    (study / "patients.csv").write_text("Patient,Site\np00,1\nP01,2\nP02,1\nP03,2\n")
    assert list(folds(manifest, split_by="site", patients="patients.csv").values()) == ["01", "2", "01", "2"]
    (study / "patients.csv").write_text("Patient,Site\np00,2\nP01,2\nP02,1\nP03,2\n")
    with pytest.raises(UserError, match="one site for patient P00, but found 01, 2"):
        folds(manifest, split_by="site", patients="patients.csv")


def test_leaving_out_sites_and_patients(study):
    manifest = write_cohort(study / "data", 6, **TRAITS)
    assert list(folds(manifest, split_by="site").values()) == list("ABCABC")
    assert all(patient == fold for patient, fold in folds(manifest, split_by="patient").items())


def test_repeats_differ_and_each_holds_everyone_out_once(study):
    table = read_csv(api.split(cohort=write_cohort(study / "data", 12), repeats=3))
    wide = table.pivot(index="patient_id", columns="repeat", values="fold")
    assert wide.shape == (12, 3)
    assert len({frozenset(map(frozenset, wide.groupby(repeat).groups.values())) for repeat in wide}) == 3


def test_the_users_own_assignment_is_kept(study):
    manifest = write_cohort(study / "data", 4, fold=lambda n: ["1", "2.0", "2", "Test"][n])
    assert list(folds(manifest).values()) == ["1", "2", "2", "test"]
    (study / "own.csv").write_text("Patient ID;Fold\np00 ;a\nP01;b\nP02;a\nP03;b\n")
    with pytest.raises(UserError, match="P03 was sealed for testing"):
        folds(manifest, splits="own.csv")
    (study / "own.csv").write_text("Patient ID;Fold\np00 ;a\nP01;b\nP02;a\nP03;test\n")
    assert list(folds(manifest, splits="own.csv").values()) == [*"aba", "test"]
    read_csv(manifest).drop(columns="fold").to_csv(study / "data" / "cells.csv", index=False)
    assert list(folds(study / "data" / "cells.csv", folds=2).values()) == [*"011", "test"]


@pytest.mark.parametrize("renamed", [str, lambda n: f"P{9 - n:02}"], ids=["by a spreadsheet", "shuffled"])
def test_a_renamed_patient_keeps_their_place(study, renamed):
    before = folds(write_cohort(study / "data", 10), test_fraction=0.2)
    after = folds(write_cohort(study / "data", 10, patient_id=renamed))
    assert [after[renamed(n)] for n in range(10)] == list(before.values())


def test_pooling_two_cohorts_keeps_both_test_sets_and_all_folds(study):
    manifests = {name: write_cohort(study / name, 8, side=side) for name, side in (("a", 64), ("b", 96))}
    before = {
        name + p: fold
        for name, path in manifests.items()
        for p, fold in folds(path, test_fraction=0.25, same_patients=False).items()
    }
    pooled = [(name + f"P{n:02}", f"{name}/P{n:02}.png") for name in manifests for n in range(8)]
    pd.DataFrame(pooled, columns=["patient_id", "image"]).to_csv(study / "all.csv", index=False)
    assert folds(study / "all.csv") == before


def test_any_of_a_patients_images_identifies_them(study):
    manifest = write_cohort(study / "data", 12, patient_id=lambda n: f"P{n // 2}")
    before = folds(manifest, test_fraction=0.3)
    for half in (0, 1):
        read_csv(manifest)[half::2].to_csv(study / "data" / f"{half}.csv", index=False)
        assert folds(study / "data" / f"{half}.csv") == before


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        (
            {"patient_id": lambda n: ["A", "a ", "B", "C"][n], "fold": str},
            {},
            "row 3: patient A is in fold 1 and also",
        ),
        ({"patient_id": lambda n: "AABC"[n], "site": str}, {"split_by": "site"}, "one site for patient A"),
        ({"fold": lambda n: n or "NA"}, {}, "no fold is given for patient P00"),
        ({"fold": lambda n: n or "#REF!"}, {}, "no fold is given for patient P00"),
        ({"fold": lambda n: 1}, {}, "at least two folds"),
        ({"fold": str, "split": lambda n: "" if n else "test"}, {}, "split=test .* also fold 0"),
        ({"split": lambda n: "train"}, {"test_fraction": 0.25}, "free to be sealed"),
        ({}, {"folds": 5}, "fold 4 would be empty"),
    ],
)
def test_unsound_splits_are_refused_and_not_remembered(study, columns, settings, message):
    with pytest.raises(UserError, match=message):
        folds(write_cohort(study / "data", 4, **columns), **settings)
    assert not (study / "splits").exists()


def test_one_image_under_two_patients_is_refused_even_in_another_format(study):
    manifest = write_cohort(study / "data", 4, image=lambda n: f"P{n:02}.png" if n else "copy.tif")
    Image.open(study / "data" / "P03.png").convert("RGBA").save(study / "data" / "copy.tif")
    with pytest.raises(UserError, match=r"same pixels as copy\.tif in row 2, under patients P03 and P00"):
        folds(manifest)


def test_cores_of_one_slide_are_patients_unless_they_overlap(study):
    columns = {"image": lambda n: "P00.png", "annotations": lambda n: "P00_mask.png"}
    assert (
        len(set(folds(write_cohort(study, 3, region=lambda n: f"{32 * n} 0 32 96", **columns)).values())) == 3
    )
    with pytest.raises(UserError, match="must not overlap"):
        folds(write_cohort(study, 3, region=lambda n: f"{30 * n} 0 32 96", **columns))


def test_the_seal_holds_in_a_subfolder(study, monkeypatch):
    before = folds(write_cohort(study / "data", 8), test_fraction=0.25)
    monkeypatch.chdir(study / "data")
    assert folds("cohort.csv") == before
