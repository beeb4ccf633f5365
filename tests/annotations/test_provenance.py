"""Which predictions count as accepted by a person. All shapes are synthetic."""

import json
import shutil

import numpy as np
import pytest
import shapely

from lobule.annotations import read_annotations, shape_table, write_geojson, write_shapes, writing
from lobule.annotations.readers.parquet import faithful_copy
from lobule.annotations.writing import ShapeSpool, write_with_copy
from lobule.frame import Window
from lobule.inference.maps import LABELS, Maps
from tests.annotations.samples import feature, saved, slide_like

FAR = 90_000.123  # where single precision is coarse
DUCTS = [shapely.Point(FAR + 100 * n, FAR).buffer(20.7) for n in range(4)]
CELLS = [shapely.Point(FAR + 30 * n, FAR + 200) for n in range(3)]


@pytest.fixture
def predicted(tmp_path):
    """As `predict within=ROI` writes it: the drawn region that was searched, and seven predictions."""
    spool = ShapeSpool(tmp_path)
    spool.add(shape_table([shapely.box(0, 0, 2 * FAR, 2 * FAR)], "ROI", origin="drawn", ids=["region-1"]))
    spool.add(shape_table(DUCTS + CELLS, ["duct"] * 4 + ["Tumor:Positive"] * 3, origin="predicted"))
    write_with_copy(tmp_path / "a.geojson", spool)
    return tmp_path / "a.geojson"


def resaved(path):
    """The features as QuPath exports them: rounded, rings reversed, classes split at colons, in another order."""
    features = json.loads(path.read_text())["features"][::-1]
    for item in features:
        outline = shapely.geometry.shape(item["geometry"]).reverse()
        outline = shapely.transform(outline, lambda xy: xy.astype(np.float32).astype(float).round(2))
        item["geometry"] = shapely.geometry.mapping(outline)
        item["properties"]["classification"] = {
            "names": item["properties"]["classification"]["name"].split(":")
        }
    return features


def unreviewed(folder, features):
    return read_annotations(saved(folder / "exported.geojson", features)).unreviewed_predictions


def test_batches_that_differ_in_columns_come_back_from_the_spools_file(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "BATCH_ROWS", 3)
    spool = ShapeSpool(tmp_path)
    spool.add(shape_table(DUCTS, "duct", origin="predicted", ids=list("abcd")))
    for number, cell in enumerate(CELLS + CELLS[:1]):
        spool.add(shape_table([cell], "cell", origin="predicted", ids=[str(number)], score=[number / 4]))
    write_with_copy(tmp_path / "a.geojson", spool)
    assert faithful_copy(tmp_path / "a.geojson") == tmp_path / "a.parquet"
    for path in (tmp_path / "a.parquet", shutil.copy(tmp_path / "a.geojson", tmp_path / "b.geojson")):
        shapes = read_annotations(path).shapes
        assert shapes["geometry"].tolist() == DUCTS + CELLS + CELLS[:1]
        assert shapes["score"].fillna(-1).tolist() == [-1, -1, -1, -1, 0, 0.25, 0.5, 0.75]


def test_copies_of_a_prediction_are_unreviewed(predicted, tmp_path):
    renamed = shutil.copy(predicted, tmp_path / "truth.json")
    for path in (predicted, renamed, tmp_path / "a.parquet"):
        assert read_annotations(path, slide_like()).unreviewed_predictions == 7
    assert unreviewed(tmp_path, resaved(predicted)) == 7
    assert unreviewed(tmp_path, resaved(predicted)[3:]) == 4, "an export that omits the cells is no review"


@pytest.mark.parametrize(
    "correct",
    [
        lambda features: features.pop(0),
        lambda features: features[0].update(geometry={"type": "Point", "coordinates": [FAR + 62, FAR + 200]}),
        lambda features: features[3].update(geometry=(DUCTS[3] - DUCTS[3].buffer(-18)).__geo_interface__),
        lambda features: features[3]["properties"].update(classification={"name": "lobule"}),
        lambda features: features.append(feature(shapely.box(0, 0, 9, 9), "Duct")),
        lambda features: features.append(feature(shapely.box(0, 0, FAR, FAR), "ROI")),
    ],
    ids=["deleted", "moved", "reshaped", "reclassified", "added", "region"],
)
def test_a_correction_accepts_the_file_for_good(predicted, tmp_path, correct):
    correct(features := resaved(predicted))
    annotations = read_annotations(saved(tmp_path / "corrected.geojson", features))
    assert annotations.unreviewed_predictions == 0
    assert (annotations.shapes["origin"] == "predicted").sum() >= 6
    for write, name in ((write_geojson, "b.geojson"), (write_shapes, "c.parquet")):
        write(tmp_path / name, annotations)
        assert read_annotations(tmp_path / name).unreviewed_predictions == 0


def test_outlines_that_were_there_before_accept_nothing(predicted, tmp_path):
    region = feature(shapely.box(0, 0, 2 * FAR, 2 * FAR), "ROI")
    own = [region, *(feature(duct.buffer(2)) for duct in DUCTS)]
    assert unreviewed(tmp_path, resaved(predicted) + own) == 7
    assert unreviewed(tmp_path, [*resaved(predicted), feature(shapely.box(0, 0, 9, 9), "fat")]) == 7
    both = read_annotations([saved(tmp_path / "region.geojson", [region]), predicted])
    assert both.unreviewed == {1: 7}


def test_predictions_without_stamps(tmp_path):
    features = [feature(duct, metadata={"lobule_origin": "predicted"}) for duct in DUCTS]
    assert unreviewed(tmp_path, features) == 4
    assert unreviewed(tmp_path, [*features, feature(shapely.box(0, 0, FAR, FAR), "ROI")]) == 0


def test_a_predicted_label_map_is_unreviewed(tmp_path):
    labels = np.zeros((256, 256), np.uint8)
    labels[10:20, 10:20] = labels[40:50, 40:50] = 1
    maps = Maps({LABELS: tmp_path / "mask.tif"}, Window(0, 0, 256, 256), ("duct",), 256)
    maps.writers[LABELS].add(0, 0, labels)
    maps.finish(0.5)
    assert read_annotations(tmp_path / "mask.tif").unreviewed_predictions == 2
    assert read_annotations(saved(tmp_path / "drawn.tif", labels)).unreviewed_predictions == 0
