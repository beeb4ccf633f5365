"""Files that real tools wrote, against counts computed without Lobule."""

import json

import numpy as np
import pytest
import shapely
from PIL import Image
from scipy import ndimage

from lobule.annotations import AreaRaster, ClassMap, read_annotations
from lobule.errors import UserError
from lobule.frame import Window
from tests.annotations.samples import slide_like


def samples(public_data, folder):
    folder = public_data / "formats" / folder
    expected = json.loads((folder / "expected.json").read_text(encoding="utf-8"))
    return [(folder / name, facts) for name, facts in expected.items()]


def outlines(annotations):
    return annotations.shapes["geometry"].to_numpy()


def test_qupath(public_data):
    for path, facts in samples(public_data, "qupath_geojson"):
        annotations = read_annotations(path)
        count = facts["n_vertices"] if "MultiPoint" in facts["by_type"] else facts["n_shapes"]
        labels = set(facts["by_label_and_type"]) - {"(unclassified)"} or set(facts["names"]) or {"unlabelled"}
        assert (len(annotations), set(annotations.shapes["label"])) == (count, labels), path
        assert shapely.total_bounds(outlines(annotations)) == pytest.approx(facts["bbox_xyxy"])
        assert shapely.area(outlines(annotations)).sum() == pytest.approx(facts["polygon_area_px"], rel=1e-4)
        assert ("nucleus" in annotations.shapes) == bool(facts["n_nucleus_geometry"])


def test_asap(public_data):
    for path, facts in samples(public_data, "asap_xml"):
        annotations = read_annotations(path)
        assert len(annotations) == (
            facts["n_vertices"] if "PointSet" in facts["by_type"] else facts["n_shapes"]
        )
        assert set(annotations.shapes["label"]) == set(facts["groups"] or ["unlabelled"])
        # Splines bulge past their control points, and a four-cornered dot shrinks to its centre.
        assert shapely.total_bounds(outlines(annotations)) == pytest.approx(facts["bbox_xyxy"], abs=25)


@pytest.mark.parametrize(
    ("name", "areas"),  # as ImageScope recorded them; for the self-crossing layer 4, as QuPath did
    [
        ("NP391-16_PLP_LVC_20x.xml", {"layer 1": 172764736 - 109652 - 79695 - 48707}),
        ("NP015-15-14La-PLP.xml", {"layer 37335": 89228988}),
        ("TCGA-EJ-5519-01Z-00-DX1.xml", {"CaP": 3050322256, "layer 3": 1064952, "layer 4": 28797372}),
        ("123456_annotation_from_halo.xml", {"Layer 1": 9 * 39, "Tumor": 60.5}),
    ],
)
def test_imagescope(public_data, name, areas):
    annotations = read_annotations(public_data / "formats" / "aperio_xml" / name)
    assert annotations.shapes["label"].tolist() == list(areas)
    assert shapely.area(outlines(annotations)) == pytest.approx(list(areas.values()), rel=1e-3)


def test_ndpa(public_data):
    for path, facts in samples(public_data, "ndpa"):
        kept = sum(count for kind, count in facts["by_type"].items() if kind in ("freehand", "circle", "pin"))
        assert len(read_annotations(path, slide_like())) == kept


def test_nki_colour_masks(public_data):
    for path in sorted((public_data / "nki_epithelium_stroma" / "masks").iterdir())[:2]:
        shapes, rgb = read_annotations(path).shapes, np.array(Image.open(path)).astype(int)
        classes, _ = AreaRaster(shapes, ClassMap.build(["red", "green", "grey"])).render(
            Window(0, 0, 1128, 720)
        )
        for index, colour in enumerate([(0, 0, 0), (190, 0, 2), (0, 255, 1), (160, 159, 164)]):
            clear = np.abs(rgb - colour).max(axis=2) < 8
            assert (classes[clear] != index).sum() < 20


def test_tnbc_masks_are_exact_and_its_images_are_not_masks(public_data, tmp_path):
    path = public_data / "tnbc" / "GT_01" / "01_1.png"
    mask, shapes = np.array(Image.open(path)) > 0, read_annotations(path).shapes
    assert len(shapes) == ndimage.label(mask)[1]
    assert np.array_equal(
        AreaRaster(shapes, ClassMap.build(["foreground"])).render(Window(0, 0, 512, 512))[0], mask
    )
    Image.open(path).save(tmp_path / "mask.jpg", quality=50)
    assert read_annotations(tmp_path / "mask.jpg").shapes["label"].tolist() == ["foreground"] * len(shapes)
    photograph = public_data / "tnbc" / "Slide_11" / "11_2.png"
    Image.open(photograph).convert("RGB").save(tmp_path / "photograph.jpg")
    for image in photograph, tmp_path / "photograph.jpg":
        with pytest.raises(UserError, match="not a mask"):
            read_annotations(image)
