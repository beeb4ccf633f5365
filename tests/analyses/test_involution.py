import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from PIL import Image
from shapely import box
from sklearn.metrics import cohen_kappa_score

from lobule.analyses.involution import InvolutionSettings
from lobule.analyses.involution.levels import FOREST_FILE
from lobule.analyses.involution.run import lobule_table, run
from lobule.annotations import read_annotations
from lobule.cli.main import main
from lobule.demo import generate_cohort
from lobule.errors import UserError
from lobule.settings.training import Sides, Unmarked
from lobule.study import shipped
from tests.cohorts import write_outlines

SETTINGS = InvolutionSettings(analysis="involution", cohort="cohort.csv")


def lobule(left, acini):
    squares = [box(left + 10 + 25 * n, 30, left + 30 + 25 * n, 50) for n in range(acini)]
    return [("intralobular stroma", box(left, 20, left + 15 + 25 * acini, 60))] + [
        ("epithelium", square) for square in squares
    ]


def write_slides(slides, name="cohort", **columns):
    """A patient for each list of shapes. A pixel is a micron."""
    for number, shapes in enumerate(slides):
        pixels = np.random.default_rng(number).integers(100, 220, (300, 500, 3), np.uint8)
        Image.fromarray(pixels).save(f"S{number}.png")
        write_outlines(Path(f"{name}{number}.geojson"), shapes)
    numbers = pd.Series(range(len(slides))).astype(str)
    files = {"image": "S" + numbers + ".png", "annotations": name + numbers + ".geojson"}
    pd.DataFrame({"patient_id": "P" + numbers, **files, "mpp": 1, **columns}).to_csv(
        f"{name}.csv", index=False
    )


def few_trees(folder):
    (folder / "conf/model").mkdir(parents=True)
    published = (shipped("conf") / FOREST_FILE).read_text()
    assert "n_estimators: 500" in published
    (folder / "conf" / FOREST_FILE).write_text(published.replace("500", "25"))


def test_ducts_and_specks_are_not_lobules(study):
    duct = [("intralobular stroma", box(20, 120, 120, 200)), ("epithelium", box(40, 140, 100, 180))]
    nests = [("epithelium", box(200 + 22 * n, 150, 220 + 22 * n, 170)) for n in range(5)]
    specks = [("intralobular stroma", box(200 + 22 * n, 170, 202 + 22 * n, 172)) for n in range(5)]
    write_slides([[*lobule(10, 5), *lobule(200, 3), *duct, *nests, *specks], duct])
    findings = run(SETTINGS)
    lobules = findings.files["lobules"]
    assert sorted(zip(lobules["acini_count"], lobules["tdlu_area_um2"], strict=True)) == [
        (3, 3600),
        (5, 5600),
    ]
    assert findings.excluded == [("P1", "S1", "no lobule was found")]
    assert lobules[["vessel_count", "fat_area_um2"]].isna().all(axis=None)
    assert findings.patients.loc[0, ["lobules", "acini_count"]].tolist() == [2, 4]


def test_unreviewed_regions_and_slides_without_regions_are_listed(study):
    regions = [
        ("Lobule", box(0, 0, 190, 99)),
        ("Lobule", box(190, 0, 400, 99)),
        ("Lobule", box(0, 200, 99, 299)),
    ]
    shapes = [*lobule(10, 2), *lobule(200, 4), *regions, ("Ignore*", box(250, 0, 400, 99))]
    write_slides([shapes, lobule(10, 4)])
    findings = run(SETTINGS)
    assert findings.files["lobules"]["acini_count"].tolist() == [2]
    ignored, empty, regionless = (excluded.reason for excluded in findings.excluded)
    assert "ignored" in ignored and "holds no epithelium" in empty and "find=true" in regionless
    assert lobule_table(replace(SETTINGS, find=True))["slide_id"].tolist() == ["S1"]


def test_a_whole_slide_counts_only_where_it_was_reviewed(study):
    shapes = [*lobule(10, 5), *lobule(200, 3)]
    write_slides([[*shapes, ("Box", box(0, 0, 190, 99))], shapes], image=["S0.tif", "S1.tif"])
    for name in ("S0", "S1"):
        tifffile.imwrite(f"{name}.tif", np.array(Image.open(f"{name}.png")), tile=(128, 128))

    def acini(**change):
        table = lobule_table(replace(SETTINGS, classes={"Box": "ROI"}, **change))
        return table.groupby("slide_id")["acini_count"].agg(sorted).to_dict()

    assert acini(unmarked=Unmarked.unknown) == {"S0": [5]}
    assert acini(unmarked=Unmarked.background) == {"S0": [5], "S1": [3, 5]}
    with pytest.raises(UserError, match=r"row 3.*unmarked=background"):
        acini()
    write_slides([[("lobule", box(0, 0, 190, 99))]] * 2, "regions", image=["S0.tif", "S1.tif"])
    assert acini(regions="regions.csv") == {"S0": [5], "S1": [5]}
    assert acini(regions="regions.csv", unmarked=Unmarked.unknown) == {"S0": [5]}


def test_each_core_of_a_microarray_keeps_its_own_lobules(study):
    write_slides([[*lobule(10, 5), *lobule(300, 3)]])
    cores = pd.concat([pd.read_csv("cohort.csv")] * 2)
    cores = cores.assign(patient_id=["A", "B"], slide_id=["a", "b"], region=["0 0 250 300", "250 0 250 300"])
    cores.to_csv("cohort.csv", index=False)
    assert lobule_table(SETTINGS)[["patient_id", "acini_count"]].to_numpy().tolist() == [["A", 5], ["B", 3]]


def read_cohort(labels, **columns):
    """A lobule per patient, with one more acinus each, and a row of readers' labels."""
    write_slides([lobule(10, 3 + number) for number in range(len(labels))], **columns)
    write_slides([[("lobule", box(0, 0, 499, 99))]] * len(labels), "regions")
    name = read_annotations("regions0.geojson").shapes["id"][0]
    reads = pd.DataFrame(labels).add_prefix("reader ")
    reads.assign(slide_id=[f"s{n}" for n in range(len(labels))], object_id=name).to_csv(
        "reads.csv", index=False
    )
    return replace(SETTINGS, regions="regions.csv", readers="reads.csv")


def test_consensus_follows_de_bel_and_one_ungradable_read_leaves_a_lobule_out(study):
    settings = read_cohort([[0, 0, 5, 4], [1, 1, 2, 2], [0, 1, 2, 5], [3, 3, 3, "Ungradable"], [""] * 4])
    lobules = lobule_table(settings).set_index("patient_id")
    assert lobules["level"].to_dict() == {"P0": 0, "P1": 2, "P2": 2, "P4": None}


def test_the_forest_never_sees_the_patient_or_a_sealed_one(study):
    few_trees(study)
    settings = read_cohort([[level] for level in (0, 1, 2, 3, 4, 5, 5)], split=["train"] * 5 + ["test"] * 2)
    for side, patients in ((Sides.train, 5), (Sides.all, 7), (Sides.test, 2)):
        levels = run(replace(settings, split=side)).files["levels"]
        assert len(levels.dropna()) == patients
        assert (levels["forest"] != levels["level"]).all()
        assert levels["forest"].max() < 5


@pytest.mark.parametrize(
    ("labels", "change", "message"),
    [
        ([[1], [6]], {}, "row 3: 6 is not a level"),
        ([[1], [2]], {"find": True}, "no read is of a measured lobule"),
        ([[1], [2]], {"classes": {"epithelium": "tumour"}}, "no area is labelled epithelium"),
        ([[1], [2]], {"gap_um": -1}, "out of range"),
        ([[1], [2]], {"readers": None, "patients": "patients.csv"}, r"age=COLUMN \(age_at_biopsy\)"),
    ],
)
def test_mistakes_are_explained(study, labels, change, message):
    Path("patients.csv").write_text("patient_id,Age at biopsy\nP0,50\nP1,60\n")
    with pytest.raises(UserError, match=message):
        run(replace(read_cohort(labels), **change))


def test_a_site_that_explains_an_association_is_named_and_can_be_adjusted_for(study):
    site = np.repeat([0, 1], 8)
    write_slides(
        [lobule(10, 3 + 8 * at + n % 4) for n, at in enumerate(site)], site=np.array(["x", "y"])[site]
    )
    clinical = {"patient_id": [f"P{n}" for n in range(16)], "density": 50 * site + np.tile([1, 4, 4, 1], 4)}
    pd.DataFrame(clinical).to_csv("patients.csv", index=False)
    plain, adjusted = (run(replace(SETTINGS, patients="patients.csv", covariates=c)) for c in ([], ["site"]))
    assert (
        plain.summary.startswith("Involution goes with density")
        and "site tracks density" in plain.warnings[0]
    )
    assert adjusted.summary.startswith("No clinical variable") and not adjusted.warnings


def test_the_demos_truth_is_recovered_and_the_trained_forest_agrees(study):
    few_trees(study)
    generate_cohort(study / "data/demo", patients=12, mpp=2)
    assert not main(["analyse", "analysis=involution", "out=found"])
    lobules = pd.read_csv("found/lobules.csv", index_col="object_id")
    truth = pd.concat(read_annotations(path).shapes for path in study.glob("data/demo/truth/*.structures.*"))
    truth = truth.assign(area=shapely.area(truth["geometry"].to_numpy()) * 4).set_index("id")
    parts = (
        truth.groupby(["parent", "label"])["area"]
        .agg(["sum", "size"])
        .unstack(fill_value=0)
        .loc[lobules.index]
    )
    assert lobules["acini_count"].tolist() == parts["size", "acinus"].tolist()
    assert lobules["vessel_count"].tolist() == parts["size", "vessel"].tolist()
    lobular = truth["area"][lobules.index] - parts["sum", "fat"] - parts["sum", "vessel"]
    assert lobules["tdlu_area_um2"].tolist() == pytest.approx(lobular.tolist(), rel=1e-3)
    found = lobule_table(InvolutionSettings(analysis="involution", find=True))
    acini = truth[truth["label"] == "acinus"].groupby("parent").size()
    assert sorted(found["acini_count"]) == sorted(acini)

    tests = pd.read_csv("found/associations.csv").set_index(["variable", "measure"])
    assert tests.loc[("age", "acini_count"), "high"] < 0
    assert tests.loc[("age", "acini_count"), "q"] < 0.01
    assert tests.loc[("age", "mean_level"), "low"] > 0 < tests.loc[("age", "mean_forest_level"), "low"]
    assert (tests.loc["null_marker", ["q", "q_adjusted"]] > 0.05).all(axis=None)
    levels, metrics = pd.read_csv("found/levels.csv"), json.loads(Path("found/metrics.json").read_text())
    expected = cohen_kappa_score(levels["level"], levels["forest"], labels=range(6), weights="linear")
    assert metrics["kappa_linear/forest"]["value"] == pytest.approx(expected)
    assert expected > 0.5

    assert not main(["train", "model=involution_forest", "only_fold=0", "out=run"])
    trained = pd.read_csv("run/predictions/out_of_fold.csv").merge(levels, on="object_id")
    assert len(trained) > 5
    assert trained["predicted"].tolist() == trained["forest"].tolist()
