"""What every reader promises. A new reader needs a writer in samples.WRITERS."""

import numpy as np
import pytest
import shapely

from lobule.annotations import ClassMap, LabelledAreas, read_annotations, readers, write_geojson
from lobule.errors import UserError
from lobule.frame import Box, Window
from tests.annotations.samples import WRITERS, centres_inside, saved, slide_like

SLIDE = slide_like(bounds=Box(24, 10, 150, 140))
BOXES = [shapely.box(40, 20, 90, 44), shapely.box(100, 70, 120, 130)]


@pytest.fixture(params=[*readers.all_readers(), "npy", "bmp"])
def write(request, tmp_path):
    return lambda boxes: WRITERS[request.param](tmp_path, boxes, SLIDE)


def test_shapes_arrive_in_level_0_pixels(write):
    shapes = read_annotations(write(BOXES), SLIDE).shapes
    assert list(shapes.columns[:5]) == ["id", "label", "geometry", "origin", "file"]
    assert shapely.hausdorff_distance(shapes["geometry"].to_numpy(), BOXES).max() < 1e-6
    assert shapes["id"].tolist() == read_annotations(write(BOXES), SLIDE).shapes["id"].tolist()
    assert shapes["id"].is_unique
    assert set(shapes["label"]) in ({"duct"}, {"foreground"})
    assert set(shapes["origin"]) == {"drawn"}


@pytest.mark.parametrize("downsample", [1, 2, 3.37])
def test_shapes_land_on_their_pixels(write, downsample):
    annotations = read_annotations(write(BOXES), SLIDE)
    areas = LabelledAreas(annotations, ClassMap.build(None, annotations.labels("areas")), SLIDE)
    window = Window(30.2, 12.2, int(130 / downsample), int(130 / downsample), downsample)
    assert np.array_equal(areas.render(window)[0], centres_inside(shapely.union_all(BOXES), window))


def test_converting_keeps_everything(write, tmp_path):
    before = read_annotations(write(BOXES), SLIDE)
    write_geojson(tmp_path / "out.geojson", before, SLIDE)
    after = read_annotations(tmp_path / "out.geojson", SLIDE)
    assert after.shapes[["id", "label", "origin"]].equals(before.shapes[["id", "label", "origin"]])
    assert shapely.hausdorff_distance(after.shapes["geometry"].to_numpy(), BOXES).max() < 1e-6


def test_a_file_without_shapes_means_nothing_there(write):
    annotations = read_annotations(write([]), SLIDE)
    assert (len(annotations), annotations.labels("areas")) == (0, [])
    areas = LabelledAreas(annotations, ClassMap.build(["duct"], []), SLIDE)
    assert not areas.render(Window(30, 20, 50, 50))[0].any()


@pytest.mark.parametrize(
    "spoil", [lambda data: data[: len(data) * 3 // 4], lambda _: b"", lambda _: b"\x89\xff" * 40]
)
def test_a_spoilt_file_is_refused_by_name(write, spoil):
    path = write(BOXES)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(UserError, match=path.name):
        read_annotations(path, SLIDE)


def test_a_new_format_is_one_file(tmp_path, monkeypatch):
    module = """
import shapely
from lobule.annotations import shape_table
FORMAT, SUFFIXES = "WKT", (".wkt",)
def read(source):
    return shape_table(shapely.from_wkt(source.path.read_text().splitlines()), "duct", origin="drawn")
"""
    saved(tmp_path / "wkt.py", module)
    monkeypatch.setattr(readers, "__path__", [*readers.__path__, str(tmp_path)])
    monkeypatch.setattr(readers, "all_readers", readers.all_readers.__wrapped__)
    assert read_annotations(saved(tmp_path / "a.wkt", BOXES[0].wkt)).shapes["geometry"][0] == BOXES[0]


def test_files_of_different_tools_share_one_table(tmp_path):
    paths = [WRITERS[name](tmp_path, BOXES, SLIDE) for name in ("asap", "geojson", "mask")]
    annotations = read_annotations(paths, SLIDE)
    assert annotations.shapes["file"].tolist() == [0, 0, 1, 1, 2, 2]
    assert annotations.shapes["id"].is_unique
    assert annotations.shapes["id"][:2].tolist() == read_annotations(paths[0], SLIDE).shapes["id"].tolist()
    assert list(annotations.masks) == [2]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.qpdata", "export_annotations.groovy"),
        ("a.docx", "Known endings"),
        ("a.xml", "none of these formats"),
    ],
)
def test_other_files_get_advice(tmp_path, name, message):
    assert readers.QUPATH_SCRIPT.is_file()
    with pytest.raises(UserError, match=message):
        read_annotations(saved(tmp_path / name, "<html/>"))
