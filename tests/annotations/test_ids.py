"""An id never passes from one shape to another, since readers' grades are joined by it."""

import pytest
import shapely

from lobule.annotations import read_annotations
from tests.annotations.samples import WRITERS, feature, saved, slide_like

SLIDE = slide_like()
BOXES = [shapely.box(x, 20, x + 10, 40) for x in (10, 40, 70)]


def by_id(paths):
    shapes = read_annotations(paths, SLIDE).shapes
    return dict(zip(shapes["id"], shapes["geometry"], strict=True))


def assert_none_moved(before, after):
    assert all(after[name].equals(before[name]) for name in before.keys() & after.keys())


@pytest.mark.parametrize("reader", sorted(WRITERS.keys() - {"parquet"}))
def test_deleting_the_first_shape_changes_no_other_id(tmp_path, reader):
    before = by_id(WRITERS[reader](tmp_path, BOXES, SLIDE))
    after = by_id(WRITERS[reader](tmp_path, BOXES[1:], SLIDE))
    assert list(after) == list(before)[1:]
    assert not any(name.isdecimal() for name in before), "a table of positions must be refused"


def test_an_id_survives_a_new_label_and_another_first_vertex(tmp_path):
    before = by_id(saved(tmp_path / "a.geojson", [feature(BOXES[0])]))
    after = by_id(saved(tmp_path / "a.geojson", [feature(BOXES[0].reverse(), "grade 3")]))
    # Users' tables hold these ids, so the recipe must never change.
    assert list(before) == list(after) == ["czhcbnb"]


def test_repeated_ids_and_sets_of_points(tmp_path):
    def write(boxes):
        points = feature(shapely.MultiPoint([box.centroid for box in boxes])) | {"id": "cells"}
        return saved(tmp_path / "a.geojson", [points, *(feature(box) | {"id": "same"} for box in boxes)])

    before, after = by_id(write(BOXES)), by_id(write(BOXES[1:]))
    assert len(before.keys() & after.keys()) == 4
    assert_none_moved(before, after)


def test_two_files_that_both_count_from_one(tmp_path):
    ducts = [feature(box) | {"id": number} for number, box in enumerate(BOXES, 1)]
    cells = saved(tmp_path / "cells.csv", "id,x,y\n1,5,5\n2,6,6\n")
    before = by_id([saved(tmp_path / "a.geojson", ducts), cells])
    after = by_id([saved(tmp_path / "a.geojson", ducts[1:]), cells])
    assert list(after) == ["2", "3", "cells:1", "cells:2"]
    assert_none_moved(before, after)
