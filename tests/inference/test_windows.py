import cv2
import numpy as np
import pytest
import shapely
import torch
from PIL import Image

from lobule.annotations import ClassMap
from lobule.cohort.cases import Case, Reading
from lobule.cohort.manifest import Entry
from lobule.frame import Box
from lobule.inference.model import Model, ModelCard
from lobule.inference.windows import predict_slide
from lobule.settings import ModelSettings
from lobule.slides import open_raster
from lobule.tasks.plan import Plan
from lobule.tiles.scale import Scale


class Darkness(torch.nn.Module):
    """Foreground where it is dark, and core where it is dark all around."""

    def __init__(self, outputs):
        super().__init__()

    def forward(self, image):
        dark = -10 * image[:, :1]
        return torch.cat([-dark, dark, -torch.nn.functional.max_pool2d(-dark, 7, 1, 3)], 1)


def model_at(mpp):
    settings = ModelSettings(
        "dark", "segmentation", {"_target_": f"{__name__}:Darkness"}, [0.5] * 3, [0.5] * 3, False
    )
    plan = Plan("segmentation", ClassMap.build(["duct"]), Scale(mpp), 64, {"duct": 20})
    return Model(ModelCard(settings, plan, False, {"foreground": 0.5}, {})).eval()


@pytest.fixture
def image(tmp_path):
    pixels = np.full((450, 500, 3), 255, np.uint8)
    cv2.circle(pixels, (250, 250), 150, (0, 0, 0), 40)
    for centre in ((64, 64), (128, 40), (250, 256)):
        cv2.circle(pixels, centre, 20, (0, 0, 0), -1)
    Image.fromarray(pixels).save(tmp_path / "image.png")
    return tmp_path / "image.png"


@pytest.mark.parametrize("mpp", [0.5, 0.7, 1.0])
def test_windows_leave_no_seams(image, tmp_path, mpp):
    case, model = Case(Entry("p", "s", image, mpp=0.5), Reading()), model_at(mpp)
    whole, windowed = (predict_slide(model, case, tmp_path / f"{side}.tif", side=side) for side in (512, 64))
    assert len(whole) == len(windowed) == 4
    assert shapely.equals(whole["geometry"].to_numpy(), windowed["geometry"].to_numpy()).all()
    ring = max(windowed["geometry"], key=lambda shape: shape.area)
    assert len(ring.interiors) == 1
    assert ring.bounds == pytest.approx((80, 80, 421, 421), abs=1.5)
    assert ring.centroid.coords[0] == pytest.approx((250.5, 250.5), abs=0.2)
    maps = [open_raster(tmp_path / f"{side}.tif").read(0, 0, 500, 450) for side in (512, 64)]
    assert (maps[0] == maps[1]).all()


def test_a_core_is_predicted_in_the_slides_frame(image, tmp_path):
    case = Case(Entry("p", "s", image, mpp=0.5, region=Box(100, 10, 60, 60)), Reading())
    (disc,) = predict_slide(model_at(0.5), case, tmp_path / "core.tif")["geometry"]
    assert disc.centroid.coords[0] == pytest.approx((128.5, 40.5), abs=0.1)
