import json

import pandas as pd
import pytest
import shapely

from lobule.annotations import read_annotations
from lobule.demo import generate_cohort
from lobule.errors import UserError
from lobule.slides import open_slide

TINY = {"side_um": 448, "mpp": 2}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_manifest_lists_slides_that_state_their_pixel_size(small):
    manifest = pd.read_csv(small.folder / "cohort.csv")
    assert list(manifest) == ["patient_id", "slide_id", "image", "annotations", "site", "label", "synthetic"]
    assert manifest["synthetic"].all()
    assert manifest["label"].tolist() == small.patients.loc[manifest["patient_id"], "group"].tolist()
    for image in manifest["image"]:
        assert open_slide(small.folder / image).mpp == pytest.approx(0.5)


def test_annotations_are_the_true_ducts_and_a_region_over_the_slide(small):
    for slide, path in small.slides["annotations"].items():
        region, *ducts = json.loads((small.folder / path).read_text())["features"]
        assert region["properties"]["classification"]["name"] == "ROI: duct"
        assert shapely.geometry.shape(region["geometry"]).equals(shapely.box(0, 0, 1024, 1024))
        assert len(ducts) == len(small.outlines(slide, "duct")) >= 2
        for duct in ducts:
            assert duct["properties"]["classification"]["name"] == "duct"
            assert shapely.geometry.shape(duct["geometry"]).equals(
                small.structures.loc[duct["id"], "geometry"]
            )


def test_truth_reads_as_annotations_with_nothing_to_repair(small):
    for kind, table in (("nuclei", small.nuclei), ("structures", small.structures)):
        read = read_annotations(small.folder / "truth" / f"P002-1.{kind}.parquet")
        assert read.shapes["id"].tolist() == table.query("slide == 'P002-1'").index.tolist()
        assert read.notes == []


def test_a_seed_gives_the_same_bytes_and_more_patients_change_nobody(tmp_path):
    def generated(name, **settings):
        return contents(generate_cohort(tmp_path / name, **TINY, **settings).parent)

    first, more = generated("first", patients=1), generated("more", patients=3)
    assert generated("again", patients=1) == first
    for path, content in first.items():
        if path.suffix == ".csv":
            assert more[path].startswith(content)
        elif path.name != "truth.json":
            assert more[path] == content
    other = generated("other", patients=1, seed=1)
    assert all(other[path] != first[path] for path in first if path.name not in ("cohort.csv", "cells.csv"))


def test_the_tissue_does_not_depend_on_the_pixel_size(small, tmp_path):
    generate_cohort(tmp_path, patients=1, side_um=512, mpp=2)
    coarse = pd.read_parquet(tmp_path / "truth" / "P001-1.nuclei.parquet")
    centres = shapely.transform(shapely.centroid(shapely.from_wkb(coarse["geometry"])), lambda xy: 4 * xy)
    assert shapely.distance(centres, small.nuclei.loc[coarse["id"], "centre"].to_numpy()).max() < 0.5


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"patients": 0}, "patients"),
        ({"seed": -1}, "seed"),
        ({"side_um": 100}, "side_um"),
        ({"mpp": float("nan")}, "mpp"),
        ({"side_um": 2048, "mpp": 0.25}, "4096 px"),
    ],
)
def test_settings_past_the_limits_are_refused(tmp_path, settings, named):
    with pytest.raises(UserError, match=named):
        generate_cohort(tmp_path / "demo", **settings)
    assert not any(tmp_path.iterdir())


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(UserError, match="not an empty folder"):
            generate_cohort(out)
    assert list(contents(tmp_path).values()) == [b"mine"]


def test_a_failure_leaves_nothing(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("lobule.demo.cohort.write_shapes", full_disk)
    with pytest.raises(OSError, match="No space"):
        generate_cohort(tmp_path / "demo", patients=2, **TINY)
    assert not any(tmp_path.iterdir())
