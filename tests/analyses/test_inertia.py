import json
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image
from sklearn.cluster import KMeans
from sklearn.metrics import roc_auc_score

from lobule import UserError
from lobule.analyses.inertia import Cleanup, InertiaSettings, measuring
from lobule.analyses.inertia.detection import detect, fit_quadrants
from lobule.analyses.inertia.measuring import ColourCounts, TileMap
from lobule.analyses.inertia.run import run
from lobule.annotations import shape_table, write_shapes
from lobule.cli.main import main
from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.manifest import Entry
from lobule.frame import Window
from lobule.settings.training import Sides

# Five colours for each compartment, far apart. The left third of a synthetic core is epithelium.
EPITHELIUM = np.array([(40, 30, 90), (90, 30, 140), (40, 90, 140), (100, 90, 80), (110, 100, 190)])
STROMA = np.array([(220, 110, 150), (170, 170, 150), (220, 170, 210), (220, 100, 220), (160, 110, 190)])
THIRDS = [(0, 0, 48, 96), (48, 0, 96, 96), (96, 0, 144, 96)]
SMALL = {"tile_um": 4.0, "min_area_um2": 100.0}


def core(spread, seed=0):
    """Each pixel is `spread` above or below its cluster's colour in red, so inertia per pixel is spread²."""
    random = np.random.default_rng(seed)
    parts = [colours[random.integers(0, 5, (96, 48))] for colours in (EPITHELIUM, STROMA)]
    for part, step in zip(parts, spread, strict=True):
        part[..., 0] += random.choice([-step, step], (96, 48))
    return np.hstack([*parts, np.full((96, 48, 3), 242)]).astype(np.uint8)


def write_core(folder, name, image, boxes=THIRDS, labels=("Epithelium", "stroma", "other"), **columns):
    Image.fromarray(image).save(folder / f"{name}.png")
    shapes = shape_table([shapely.box(*box) for box in boxes], labels, origin="drawn", **columns)
    write_shapes(folder / f"{name}.parquet", shapes)
    return {"patient_id": name, "image": f"{name}.png", "annotations": f"{name}.parquet", "mpp": 0.5}


def opened(folder, image, *shapes, mpp=0.5, **columns):
    write_core(folder, "a", image, *shapes, **columns)
    return Case(Entry("a", "a", folder / "a.png", (folder / "a.parquet",), mpp=mpp), ReadOptions())


def settings(**given):
    return InertiaSettings(analysis="inertia", cohort="cohort.csv", **SMALL | given)


def row(case, **given):
    return measuring.measure_inertia(case, settings(**given)).row(5, 0.5)


@pytest.fixture
def cores(study):
    rows = [
        write_core(study, f"P{n:02}", core((4 + n // 2 % 3 + 6 * (n % 2), 3 + n % 3), n))
        | {"label": "Malignant" if n % 2 else "normal"}
        for n in range(12)
    ]
    rows.append(
        write_core(study, "fat", core((1, 1), 12), THIRDS[1:], ("stroma", "other")) | {"label": "normal"}
    )
    pd.DataFrame(rows).to_csv("cohort.csv", index=False)
    return pd.DataFrame(rows)


def test_planted_clusters_give_the_known_inertia_whatever_the_blocks(tmp_path, monkeypatch):
    case = opened(tmp_path, core((6, 3)))
    found = row(case)
    assert found["epithelium_per_compartment"] == pytest.approx(36, rel=0.005)
    assert found["stroma_per_image"] == pytest.approx(9 / 3, rel=0.005)
    assert found["stroma_inertia"] == pytest.approx(9 * 96 * 48, rel=0.005)
    assert found["epithelium_area_um2"] == 24 * 48
    monkeypatch.setattr(measuring, "BLOCK", 37)
    assert row(case) == pytest.approx(found)


def test_a_finer_scan_of_the_same_tissue_has_the_same_inertia(tmp_path):
    image = core((6, 3))
    coarse = row(opened(tmp_path, image))
    (tmp_path / "fine").mkdir()
    fine = opened(tmp_path / "fine", image.repeat(2, 0).repeat(2, 1), np.array(THIRDS) * 2, mpp=0.25)
    assert row(fine) == pytest.approx(coarse | {"mpp": 0.25})


def test_clusters_agree_with_scikit_learn_on_a_real_core(public_data):
    path = public_data / "nki_epithelium_stroma" / "images" / "0.3_114_4_3.jpg"
    pixels = np.array(Image.open(path))[300:400, 400:550].reshape(-1, 3)
    for k in (2, 5):
        found = ColourCounts.of(pixels).cluster(k)
        assert found.inertia == pytest.approx(((pixels[:, None] - found.centres) ** 2).sum(2).min(1).sum())
        assert found.inertia == pytest.approx(
            KMeans(k, n_init=10, random_state=0).fit(pixels).inertia_, rel=0.01
        )


def test_fewer_colours_than_clusters_have_no_inertia():
    assert ColourCounts.of(STROMA[:3].repeat(9, axis=0)).cluster(5).inertia == pytest.approx(0, abs=1e-6)


def test_the_majority_filter_agrees_with_counting():
    classes = np.random.default_rng(0).integers(0, 4, (9, 11)).astype(np.uint8)
    found = TileMap(classes, Window(0, 0, 11, 9)).by_majority(3).classes
    for (y, x), own in np.ndenumerate(classes):
        counts = np.bincount(classes[max(0, y - 1) : y + 2, max(0, x - 1) : x + 2].ravel(), minlength=4)[1:]
        winners = np.flatnonzero(counts == counts.max()) + 1
        assert found[y, x] == (own if own == 0 or own in winners else winners[0])


def test_a_classifiers_map_keeps_its_own_grid(tmp_path):
    boxes = [(5, 3, 45, 83), (45, 3, 85, 83)]
    case = opened(tmp_path, core((6, 3)), boxes, ("epithelium", "stroma"), tile_um=[20.0, 20.0])
    classes = measuring.tile_maps(case, settings(majority=1))[0].under(Window(0, 0, 144, 96))
    expected = np.zeros((96, 144))
    expected[3:83, 5:45], expected[3:83, 45:85] = 1, 2
    assert (classes == expected).all()


def test_the_clean_up_removes_misplaced_tiles_and_nothing_else(tmp_path):
    image = core((6, 3))
    image[:24, :24], image[:24, 48:72] = image[72:, 72:96], 242
    case = opened(tmp_path, image)
    cleaned, untouched = row(case), row(case, cleanup=Cleanup.none)
    assert cleaned["stroma_removed"] == 1 / 8
    assert cleaned["stroma_per_compartment"] == pytest.approx(9, rel=0.01)
    assert cleaned["epithelium_removed"] == 1 / 8
    assert cleaned["epithelium_per_compartment"] == pytest.approx(36, rel=0.01)
    assert untouched["epithelium_per_compartment"] > 100


def test_glass_is_removed_even_where_it_outweighs_the_compartment(tmp_path):
    image = core((6, 3))
    image[:64, :48] = (228, 226, 233)
    found = row(opened(tmp_path, image))
    assert found["epithelium_area_um2"] == 32 * 48 / 4
    assert found["epithelium_per_compartment"] == pytest.approx(36, rel=0.02)


@pytest.mark.parametrize("glass", [(182, 182, 182), (236, 226, 205), (255, 255, 255)])
def test_glass_of_any_colour_that_was_labelled_stroma_is_removed(tmp_path, glass):
    image = core((6, 3))
    image[:, 96:] = glass
    found = row(opened(tmp_path, image, THIRDS, ("epithelium", "stroma", "stroma")))
    assert found["stroma_area_um2"] == 24 * 48
    assert found["stroma_per_compartment"] == pytest.approx(9, rel=0.01)


def test_the_clean_up_of_pixels_removes_the_lighter_cluster(tmp_path):
    image = core((6, 3))
    image[::4, :48] = 242
    found = row(opened(tmp_path, image), cleanup=Cleanup.lighter)
    assert found["epithelium_removed"] == 0.25
    assert found["epithelium_per_compartment"] == pytest.approx(36, rel=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_no_way_of_moving_the_thresholds_beats_the_fitted_one(seed):
    values, cancer = np.random.default_rng(seed).normal(size=(6, 2)), np.arange(6) < 3
    best = 0
    for signs in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
        ranks = (values * signs).argsort(0).argsort(0)
        for first in combinations(range(12), 6):
            scores = np.maximum(np.array(first)[ranks[:, 0]], np.setdiff1d(range(12), first)[ranks[:, 1]])
            best = max(best, (scores[cancer, None] > scores[~cancer]).mean())
    assert roc_auc_score(cancer, fit_quadrants(values, cancer).scores(values)) == pytest.approx(best)


def plane(size, seed):
    """Only patients with low `e` and high `s` are free of cancer."""
    table = pd.DataFrame(np.random.default_rng(seed).random((size, 2)), columns=["e", "s"])
    folds = (table.index % 3).astype(str)
    return table.assign(
        patient_id=table.index.astype(str), fold=folds, cancer=(table.e > 0.7) | (table.s < 0.4)
    )


def test_a_planted_quadrant_is_found_and_scored_within_folds():
    found = detect(plane(150, 0), ["e", "s"])
    rules = found.thresholds
    assert set(rules["normal_epithelium"]) == {"below"} and set(rules["normal_stroma"]) == {"above"}
    assert rules[["epithelium", "stroma"]].to_numpy() == pytest.approx(np.tile([0.7, 0.4], (3, 1)), abs=0.05)
    by_fold = [roc_auc_score(rows["cancer"], rows["score"]) for _, rows in found.scored.groupby("fold")]
    pairs = found.scored.groupby("fold")["cancer"].agg(lambda cancer: cancer.value_counts().prod())
    assert 0.95 < found.metrics["auc"].value == pytest.approx(np.average(by_fold, weights=pairs))
    assert found.metrics["specificity"].value == pytest.approx(
        1 - found.scored.query("~cancer")["called_cancer"].mean()
    )


def test_held_out_and_test_patients_move_no_threshold():
    table = plane(45, 0)
    table.loc[:8, "fold"] = "test"
    altered = table.assign(cancer=table["cancer"] ^ table["fold"].isin(["0", "test"]))
    before, after = (detect(each, ["e", "s"]).scored.query("fold == '0'") for each in (table, altered))
    assert before[["score", "called_cancer"]].equals(after[["score", "called_cancer"]])


def test_shuffled_labels_give_chance_on_held_out_patients_only():
    found = [detect(plane(24, seed).assign(cancer=np.arange(24) % 2 == 0), ["e", "s"]) for seed in range(40)]
    assert np.mean([each.metrics["auc"].value for each in found]) == pytest.approx(0.5, abs=0.06)
    assert np.mean([each.thresholds["auc_training"].mean() for each in found]) > 0.65


def test_the_command_finds_a_planted_difference(study, cores):
    main(["analyse", "analysis=inertia", "cohort=cohort.csv", "tile_um=4", "min_area_um2=100", "out=out"])
    metrics = json.loads((study / "out" / "metrics.json").read_text())
    assert metrics["auc"]["value"] == metrics["auc/per_image"]["value"] == 1
    assert metrics["p_chance"]["value"] < 0.05
    assert metrics["p_patient/epithelium_per_compartment"]["value"] < 0.01
    assert metrics["p_patient/stroma_per_compartment"]["value"] > 0.2
    excluded = pd.read_csv("out/excluded.csv")
    assert excluded["slide_id"].tolist() == ["fat"] and excluded["reason"][0].startswith("no epithelium")
    assert len(pd.read_csv("out/patients.csv")) == 12 and len(pd.read_csv("out/inertia.csv")) == 12 * 4
    assert (study / "out" / "figures" / "roc.svg").exists()


def test_test_patients_are_scored_by_the_others_thresholds(study, cores):
    cores.assign(split=["test"] * 4 + ["train"] * 9).drop(columns="label").to_csv("cohort.csv", index=False)
    (study / "p.csv").write_text("patient;Has cancer\n" + "".join(f"p{n:02};{n % 2}\n" for n in range(11)))
    found = run(settings(split=Sides.test, patients="p.csv", group="Has cancer", positive=["1"]))
    assert found.patients.dropna(subset="score")["patient_id"].tolist() == ["P00", "P01", "P02", "P03"]
    assert found.sections[0].tables["thresholds"]["training"].tolist() == [7]
    assert ("P11", "", "measured, but not compared: no Has cancer") in found.excluded


def test_a_site_that_tracks_the_diagnoses_is_pointed_out(cores):
    cores.assign(site=cores["label"]).to_csv("cohort.csv", index=False)
    found = run(settings())
    assert "site tracks the diagnoses" in found.warnings[0]
    assert (found.metrics["auc"].value, found.metrics["p_chance"].value) == (1, 1)
    assert found.summary.startswith("There is no clear sign")


def test_images_are_shown_by_their_own_diagnosis_even_where_a_patients_differ(cores):
    cores[:4].assign(patient_id=["A", "A", "B", "C"]).to_csv("cohort.csv", index=False)
    found = run(settings())
    images = next(each.tables["images"] for each in found.sections if "images" in each.tables)
    assert images[["diagnosis", "images", "patients"]].to_numpy().tolist() == [
        ["Malignant", 2, 2],
        ["normal", 2, 2],
    ]
    assert images["epithelium_per_image"].tolist() == pytest.approx(
        [(100 + 121) / 6, (16 + 25) / 6], rel=0.01
    )
    assert found.patients["group"].isna().tolist() == [True, False, False]


def test_patients_lost_in_measuring_are_not_blamed_on_the_diagnoses(cores):
    kept = cores.iloc[[0, 1, 2, -1]].assign(label=["normal", "Malignant", "normal", "Malignant"])
    kept.to_csv("cohort.csv", index=False)
    summary = run(settings(positive=["Malignant"])).summary
    assert "1 have cancer and 2 don't. Left out 1: no epithelium" in summary and "positive=" not in summary


def test_without_diagnoses_slides_are_still_measured(study, cores):
    cores[:2].drop(columns="label").to_csv("cohort.csv", index=False)
    found = run(settings())
    assert "no ROC curve" in found.summary and len(found.patients) == 2 and "auc" not in found.metrics


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"positive": ["tumour"]}, "Choose from: Malignant, normal"),
        ({"group": "stage"}, "column 'stage'"),
        ({"majority": 2}, "odd"),
        ({"split": Sides.test}, "no test patients"),
        ({"min_area_um2": 5000}, "too little epithelium"),
    ],
)
def test_mistakes_are_explained(cores, given, message):
    with pytest.raises(UserError, match=message):
        run(settings(**given))
