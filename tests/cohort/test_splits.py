import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lobule import UserError, api
from lobule.cohort.stratify import Stratum, deal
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
    assert "test" not in folds(write_cohort(study / "second", 9, side=64)).values()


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
        for p, fold in folds(path, test_fraction=0.25).items()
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
