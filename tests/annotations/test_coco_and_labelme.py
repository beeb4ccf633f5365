"""Synthetic files in COCO's and LabelMe's layouts."""

import base64
import math
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import shapely

from lobule.annotations import annotated_images, named_image, read_annotations
from lobule.errors import UserError
from lobule.frame import Window
from tests.annotations.samples import centres_inside, coco_json, feature, labelme_json, saved, slide_like

SLIDE, WHOLE = slide_like(), Window(0, 0, 200, 160)
NAMES = [f"images\\{SLIDE.path.name}", "other.png"]


def coco_shapes(folder, *items, **options):
    return read_annotations(saved(folder / "coco.json", coco_json(NAMES, items, **options)), SLIDE).shapes


def test_polygons_and_boxes(tmp_path):
    shapes = coco_shapes(
        tmp_path,
        {"id": 17, "segmentation": [[0, 0, 4, 0, 4, 4], [10, 10, 14, 10, 14, 14]], "bbox": [0, 0, 14, 14]},
        {"id": 18, "segmentation": [], "bbox": [1, 2, 3, 4], "category_id": "9"},
        {"id": 19, "bbox": [10, 20, 8, 2], "attributes": {"rotation": 90}, "score": 0.5},
        {"id": 20, "bbox": [0, 0, 9, 9], "image_id": 1},
    )
    assert shapes[["id", "label", "origin"]].to_numpy().tolist() == [
        ["17", "duct", "drawn"],
        ["18", "fat", "drawn"],
        ["19", "duct", "predicted"],
    ]
    assert shapes["geometry"][0].area == 16
    assert [shape.bounds for shape in shapes["geometry"][1:]] == [(1, 2, 4, 6), (13, 17, 15, 25)]


def test_shapes_drawn_on_a_smaller_copy_are_scaled(tmp_path):
    assert coco_shapes(tmp_path, {"bbox": [1, 2, 3, 4]}, size=(50, 40))["geometry"][0].bounds == (
        4,
        8,
        16,
        24,
    )
    with pytest.raises(UserError, match="50 × 50"):
        coco_shapes(tmp_path, {"bbox": [1, 2, 3, 4]}, size=(50, 50))


def test_compressed_run_lengths(tmp_path):
    mask = np.zeros((160, 200), bool)
    mask[20:120, 30:34] = mask[150:, 100] = mask[:5, 101] = True
    mask[50:60, 31:33] = False
    by_pycocotools = {"size": [160, 200], "counts": r"df4T3l1jM^Nn0b1RO^Nn0b1X1R^:[Mmn4"}
    shape = coco_shapes(tmp_path, {"segmentation": by_pycocotools})["geometry"][0]
    assert np.array_equal(centres_inside(shape, WHOLE), mask)


@pytest.mark.parametrize(("top", "bottom"), [(0, 160), (0, 9), (70, 77), (151, 160)])
def test_plain_run_lengths(tmp_path, top, bottom):
    mask = np.zeros((160, 200), bool)
    mask[top:bottom, 50:56] = np.random.default_rng(top).random((bottom - top, 6)) < 0.7
    counts = [len(list(run)) for _, run in groupby(mask.T.ravel())]
    shape = coco_shapes(tmp_path, {"segmentation": {"size": [160, 200], "counts": counts}})["geometry"][0]
    assert np.array_equal(centres_inside(shape, WHOLE), mask)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"id": 3, "segmentation": [[0, 0, 4]]}, "annotation 3 of"),
        ({"segmentation": {"size": [160, 200], "counts": [5, 5]}}, "don't add up"),
        ({"segmentation": {"size": [200, 160], "counts": [0, 32000]}}, "160 × 200"),
        ({"bbox": [0, 0, 1, 1], "category_id": 2}, "category 2"),
        ({"bbox": [0, 0, 1, 1], "image_id": 7}, "image 7"),
    ],
)
def test_bad_coco_is_refused(tmp_path, item, message):
    with pytest.raises(UserError, match=message):
        coco_shapes(tmp_path, item)


def test_an_image_that_coco_does_not_list_is_not_empty(tmp_path):
    path = saved(tmp_path / "coco.json", coco_json(["a.png", "b.png"], []))
    with pytest.raises(UserError, match="doesn't list"):
        read_annotations(path, SLIDE)
    with pytest.raises(UserError, match="lists 2 images"):
        read_annotations(path)
    assert annotated_images(path) == ["a.png", "b.png"]
    assert annotated_images(saved(tmp_path / "a.json", feature(shapely.Point(1, 2)))) is None


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["P1/he.png", "C:\\scans\\P2\\HE.png"], 1),
        (["he.jpg", "he.png"], 1),
        (["he.jpg", "he.2.png"], 0),
        (["he.png - Image0", "the.png"], 0),
        (["P1/he.png", "P3/he.png"], None),
        (["he_2.png"], None),
    ],
)
def test_finding_an_image_by_name(names, expected):
    assert named_image(names, Path("data/P2/he.png")) == expected


def test_another_patients_image_of_the_same_name_is_not_this_one(tmp_path):
    for patient in "P1", "P2":
        (tmp_path / patient).mkdir()
        (tmp_path / patient / "he.png").touch()
    assert named_image(["P1/he.png"], tmp_path / "P2" / "he.png") is None
    assert named_image(["renamed/he.png"], tmp_path / "P2" / "he.png") == 0


def test_labelme_shapes(tmp_path):
    patch = np.array([[1, 1, 0], [0, 1, 1]], np.uint8)
    encoded = base64.b64encode(saved(tmp_path / "patch.png", patch).read_bytes()).decode()
    content = labelme_json(
        ("polygon", [[0, 0], [4, 0], [4, 4]], {"group_id": 0}),
        ("rectangle", [[30, 20], [10, 10]], {"label": "__ignore__"}),
        ("polygon", [[50, 50], [54, 50], [54, 54]], {"group_id": 0}),
        ("Circle ", [[100, 100], [130, 140]], {}),
        ("mask", [[60, 70], [62, 71]], {"mask": encoded}),
        ("point", [[7, 8]], {"group_id": 0}),
        ("linestrip", [[0, 0], [3, 4], [9, 4]], {}),
    )
    shapes = read_annotations(saved(tmp_path / "a.json", content), SLIDE).shapes
    areas = [shape.area for shape in shapes["geometry"]]
    assert areas == pytest.approx([16, 200, math.pi * 50**2, 4, 0, 0], rel=0.002)
    assert shapes["label"].tolist()[:3] == ["duct", "ignore", "duct"]
    assert (shapes["geometry"][3].bounds, shapes["geometry"][4].coords[0]) == ((60, 70, 63, 72), (7, 8))
    with pytest.raises(UserError, match="shape 1 is malformed"):
        read_annotations(saved(tmp_path / "b.json", labelme_json(("circle", [[1, 2]], {}))))
