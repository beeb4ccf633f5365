import json

import numpy as np
import pandas as pd
import pytest
import shapely

from lobule.annotations import json_stream, read_annotations, shape_table, source, write_geojson, write_shapes
from lobule.errors import UserError
from tests.annotations.samples import feature, saved

BOX = shapely.box(0, 0, 4, 4)


@pytest.mark.parametrize("chunk", [7, 300, 1000, 2**20])
@pytest.mark.parametrize("collection", [True, False])
def test_where_a_file_is_cut_changes_nothing(tmp_path, monkeypatch, chunk, collection):
    monkeypatch.setattr(json_stream, "CHUNK_BYTES", chunk)
    labels = ['a "}] b', "c\\", '"features": [', "Müller {", "NaN"] * 4
    features = [
        feature(shapely.box(n, 0, n + 1, 1), label, measurements={"area": n or float("nan")})
        for n, label in enumerate(labels)
    ]
    whole = {"type": "FeatureCollection", "bbox": [0, 0, 1, 1], "features": features, "crs": {"a": [{}, {}]}}
    text = "\ufeff" + json.dumps(whole if collection else features, ensure_ascii=False)
    shapes = read_annotations(saved(tmp_path / "a.json", text)).shapes
    assert shapes["label"].tolist() == labels
    assert shapely.bounds(shapes["geometry"].to_numpy())[:, 0].tolist() == list(range(20))
    np.testing.assert_array_equal(shapes["area"], [np.nan, *range(1, 20)])

    features[13]["geometry"]["coordinates"] = [[[0, 0], [1, None], [1, 1], [0, 0]]]
    with pytest.raises(UserError, match="object 14 "):
        read_annotations(saved(tmp_path / "a.json", whole if collection else features))


def test_qupath_dialects(tmp_path):
    child = feature(BOX, objectType="cell", measurements=[{"name": "label", "value": "NaN"}])
    features = [
        {"type": "Feature", "geometry": None, "properties": {"objectType": "root", "childObjects": [child]}},
        feature(BOX, classification={"names": ["Tumor", "Positive"]}) | {"id": "PathAnnotationObject"},
        feature(BOX, classification=None, name="named") | {"id": 7},
        feature({"type": "Polygon", "coordinates": [[[0, 0, 9], [4, 0, 9], [4, 4, 9], [0, 4, 9]]]}, " "),
        feature(shapely.GeometryCollection([BOX, shapely.Point(1, 2)])) | {"id": "both"},
    ]
    shapes = read_annotations(saved(tmp_path / "a.geojson", features)).shapes
    assert shapes["label"].tolist() == ["duct", "Tumor: Positive", "named", "unlabelled", "duct", "duct"]
    assert shapes["id"].is_unique
    assert [name.partition("~")[0] for name in shapes["id"][[2, 4, 5]]] == ["7", "both", "both"]
    assert shapes["origin"].tolist() == ["predicted"] + ["drawn"] * 5
    assert shapely.equals(shapes["geometry"].to_numpy()[:5], BOX).all()


@pytest.mark.parametrize(("write", "name"), [(write_geojson, "a.geojson"), (write_shapes, "a.parquet")])
def test_round_trip(tmp_path, write, name):
    ring = shapely.box(0.1, 0.2, 10, 10) - shapely.box(2, 2, 4, 1 / 0.3)
    geometries = [
        ring,
        ring | shapely.box(20, 20, 30, 30),
        shapely.Point(1, 2),
        shapely.LineString([(0, 0), (1, 1)]),
    ]
    table = shape_table(
        geometries,
        ["CD8+", 'Mü"ller', "unlabelled", "007"],
        origin=["predicted", "drawn"] * 2,
        ids=["007", "7", "b", "a"],
        nucleus=[BOX, None, None, None],
        score=[0.25, np.nan, 1, 0],
    )
    write(tmp_path / name, table)
    pd.testing.assert_frame_equal(read_annotations(tmp_path / name).shapes, table)


@pytest.mark.parametrize("as_text", [json.dumps, str])
def test_a_class_saved_as_text_by_geopandas(tmp_path, as_text):
    classes = [{"name": "Tumor", "color": [200, 0, 0]}, {"name": "Ignore*"}, {"names": ["Tumor", "Positive"]}]
    features = [feature(BOX, classification=as_text(one), measurements='{"area": 16}') for one in classes]
    shapes = read_annotations(saved(tmp_path / "a.geojson", [*features, feature(BOX, "{odd}")])).shapes
    assert shapes["label"].tolist() == ["Tumor", "Ignore*", "Tumor: Positive", "{odd}"]
    assert shapes["area"].tolist()[:3] == [16] * 3


def test_labels_that_qupath_would_refuse_come_back_the_same(tmp_path):
    labels = ["two\nlines", "two\r\nlines", "a::b", "a: :b", ":a", "a:", ":", "Tumor: Positive"]
    write_geojson(tmp_path / "a.geojson", shape_table([BOX] * len(labels), labels, origin="predicted"))
    features = json.loads((tmp_path / "a.geojson").read_bytes())["features"]
    classes = [item["properties"]["classification"]["name"] for item in features]
    # QuPath's rule: split at colons, no part may be blank or hold a line break.
    assert all(part.strip() and not {*part} & {*"\r\n"} for name in classes for part in name.split(":"))
    assert classes[-1] == "Tumor: Positive"
    annotations = read_annotations(tmp_path / "a.geojson")
    assert annotations.shapes["label"].tolist() == labels
    assert annotations.unreviewed_predictions == len(labels)


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(TypeError):
        write_geojson(tmp_path / "a.geojson", shape_table([BOX, "no geometry"], "duct", origin="drawn"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[" * 100_000, "nested more than"),
        ({"cells": [], "annotations": []}, "not a GeoJSON feature"),
        ([[1, 2]], "not a GeoJSON feature"),
        ("12", "not a GeoJSON feature"),
        ("null", "not a GeoJSON feature"),
        ([feature({"type": "Circle", "coordinates": [1, 2]})], "object 1 "),
        ([feature(BOX)] * 4, "more than 3 shapes"),
    ],
)
def test_bad_json_is_refused(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(source, "MOST_SHAPES", 3)
    with pytest.raises(UserError, match=message):
        read_annotations(saved(tmp_path / "a.json", content))


def test_written_features_are_what_the_json_module_reads_back(tmp_path):
    ring = shapely.box(0, 0, 9, 9) - shapely.box(2, 2, 3.25, 4)
    geometries = [
        shapely.Point(1e-7, 2),
        ring,
        shapely.box(0.1, 0, 1 / 3, 1),
        shapely.MultiPoint([(1, 2), (3, 4)]),
    ]
    ids, label = ['a"b', "c\\d", "é\t", "4"], 'say "µ"'
    scores = {"score": [0.5, np.nan, np.inf, 1e-9], 'the "count"': pd.array([1, None, 3, 4], "Int64")}
    write_geojson(
        tmp_path / "a.geojson", shape_table(geometries, label, origin="predicted", ids=ids, **scores)
    )
    features = json.loads((tmp_path / "a.geojson").read_bytes())["features"]
    assert [shapely.geometry.shape(each["geometry"]) for each in features] == geometries
    assert [each["id"] for each in features] == ids
    assert {each["properties"]["classification"]["name"] for each in features} == {label}
    assert [each["properties"].get("measurements") for each in features] == [
        {"score": 0.5, 'the "count"': 1},
        None,
        {'the "count"': 3},
        {"score": 1e-9, 'the "count"': 4},
    ]
