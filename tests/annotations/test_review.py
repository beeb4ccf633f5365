"""Each case is one row of pixels, written as text: a class index, or . where nothing counts."""

from types import SimpleNamespace

import numpy as np
import pytest

from lobule.annotations import IGNORE, ClassMap, LabelledAreas
from lobule.errors import UserError
from lobule.frame import Box, Window
from lobule.slides import open_slide, write_pyramid
from tests.annotations.samples import centres_inside, drawn, slide_like

CLASSES = ClassMap.build({"duct": "duct", "fat": "fat", "layer 1": "ROI", "note": "skip"}, [])
ROW = Window(0, 0, 12, 1)


def labelled(*files, whole_slide=True, **options):
    annotations = drawn(*([(label, (left, 0, right, 1)) for label, left, right in file] for file in files))
    return LabelledAreas(annotations, CLASSES, slide_like(10, 1, whole_slide=whole_slide), **options)


def row(*files, **options):
    areas = labelled(*files, **options)
    classes, objects = areas.render(ROW)
    counts = classes != IGNORE
    assert np.array_equal(counts, centres_inside(areas.reviewed, ROW))
    assert [areas.touches(ROW.part(column, 0, 1, 1)) for column in range(12)] == counts[0].tolist()
    assert np.array_equal(np.append(0, areas.objects["class_index"])[objects], classes * counts)
    return "".join("." if value == IGNORE else str(value) for value in classes[0])


def test_a_plain_image_is_reviewed_throughout():
    shapes = [("duct", 1, 3), ("Ignore*", 2, 4), ("note", 5, 6), ("fat", 9, 20)]
    assert row(shapes, whole_slide=False) == "01..000002.."
    assert row(shapes, whole_slide=False, region=Box(1, 0, 5, 1)) == ".1..00......"


@pytest.mark.parametrize("name", ["ROI", "Region*", "Region of Interest", "roi 2", "layer 1"])
@pytest.mark.parametrize("whole_slide", [True, False])
def test_only_regions_count(name, whole_slide):
    assert row([(name, 2, 6), ("duct", 5, 8)], whole_slide=whole_slide) == "..0001......"


def test_a_whole_slide_without_regions_needs_unmarked(monkeypatch):
    shapes = [("duct", 1, 3), ("background", 8, 9)]
    with pytest.raises(UserError, match="unmarked=background"):
        labelled(shapes)
    with pytest.raises(UserError, match="not a choice"):
        labelled(shapes, unmarked="negative")
    assert row(shapes, unmarked="unknown") == ".11.....0..."
    tissue = SimpleNamespace(mask=np.array([[False, True, True, False, False]]), window=Window(0, 0, 5, 1, 2))
    monkeypatch.setattr("lobule.annotations.areas.find_tissue", lambda slide, region: tissue)
    assert row(shapes, unmarked="background") == ".11000..0..."


def test_unmarked_background_on_a_real_pyramid(tmp_path):
    rgb = np.full((1024, 1024, 3), 243, np.uint8)
    rgb[200:700, 200:700] = np.random.default_rng(0).normal((200, 120, 170), 12, (500, 500, 3))
    write_pyramid(tmp_path / "slide.tif", rgb, 2.0)
    annotations = drawn([("duct", (650, 400, 900, 450))])
    areas = LabelledAreas(annotations, CLASSES, open_slide(tmp_path / "slide.tif"), unmarked="background")
    classes, _ = areas.render(Window(0, 0, 1024, 1024))
    assert classes[[300, 420, 20], [300, 880, 20]].tolist() == [0, 1, IGNORE]


def test_background_counts_only_where_every_class_was_searched_for():
    shapes = [("ROI: duct", 0, 6), ("ROI: Fat, cells", 4, 10), ("duct", 1, 2), ("duct", 8, 9), ("fat", 7, 8)]
    assert row(shapes) == ".1..00.2...."
    assert labelled(shapes).objects["id"].tolist() == ["3", "5"]


def test_an_unreviewed_shape_on_top_hides_the_one_below():
    assert row([("ROI: duct", 0, 10), ("duct", 0, 9), ("fat", 2, 7), ("duct", 4, 5)]) == "11..1..11..."


def test_a_bare_region_leaves_out_the_classes_of_other_files():
    ducts, fat = [("ROI", 0, 6), ("duct", 1, 2)], [("ROI", 4, 10), ("fat", 7, 8)]
    assert row(ducts, fat) == ".1..00.2...."
    assert row(ducts, fat[1:]) == ".1.........."
    assert not labelled(ducts, fat).notes
    assert "covers 'fat'" in labelled(ducts, fat[1:]).notes[0]


def test_a_file_of_regions_alone_serves_files_without_any():
    assert row([("ROI", 0, 6)], [("duct", 1, 2), ("fat", 5, 8)]) == "010002......"


def test_regions_for_another_task_say_nothing_about_this_one():
    assert row([("ROI: cells", 0, 6)], whole_slide=False) == "............"
    assert row([("ROI: cells", 0, 6)], [("duct", 7, 8)], unmarked="unknown") == ".......1...."


def test_an_object_beside_a_region_is_not_in_it():
    assert labelled([("ROI", 0, 4), ("duct", 4, 6), ("duct", 3, 5)]).objects["id"].tolist() == ["3"]
