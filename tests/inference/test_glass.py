"""Prediction on synthetic slides of unusual stain and glass."""

import cv2
import numpy as np
import pytest
import shapely
from PIL import Image

from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.manifest import Entry
from lobule.errors import UserError
from lobule.inference.windows import InferenceRegion
from lobule.slides import write_pyramid
from tests.inference.test_windows import shapes, stages


def case_of(path):
    return Case(Entry("p", "s", path, mpp=0.5), ReadOptions())


def test_every_object_in_blue_trichrome_is_found(tmp_path):
    rgb = np.full((1000, 1100, 3), 244, np.uint8)
    rgb[100:900, 100:1000] = 140, 170, 230
    for y, x in np.mgrid[150:900:100, 150:1000:100].reshape(2, -1).T.tolist():
        cv2.circle(rgb, (x, y), 12, (40, 50, 130), -1)
    write_pyramid(tmp_path / "a.tif", rgb, 0.5)
    assert len(shapes(stages("ducts"), case_of(tmp_path / "a.tif"))) == 72


@pytest.mark.parametrize("glass", [(182, 182, 182), (236, 226, 205)])
@pytest.mark.parametrize("rim", [64, 256])
def test_a_tile_map_leaves_out_dim_and_warm_glass(tmp_path, glass, rim):
    rgb = np.full((768, 768, 3), glass, np.uint8)
    rgb[rim:-rim, rim:-rim] = 170, 100, 110
    Image.fromarray(rgb).save(tmp_path / "a.png")
    found = shapely.union_all(shapes(stages("tiles"), case_of(tmp_path / "a.png"))["geometry"])
    assert found.equals(shapely.box(rim, rim, 768 - rim, 768 - rim))


def test_a_slide_with_no_tissue_is_refused_unless_it_is_being_scored(tmp_path):
    write_pyramid(tmp_path / "a.tif", np.full((600, 600, 3), (236, 226, 205), np.uint8), 0.5)
    case = case_of(tmp_path / "a.tif")
    with pytest.raises(UserError, match=r"No tissue was found on .*a\.tif"):
        shapes(stages("ducts"), case)
    assert not InferenceRegion(case, wanted=lambda _: True).touches(case.extent.window(1))
