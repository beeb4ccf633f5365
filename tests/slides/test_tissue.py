import cv2
import numpy as np
import pytest

from lobule.frame import Box
from lobule.slides import find_tissue, open_slide, write_pyramid

MPP = 4
PENS = [(40, 130, 90), (50, 90, 190), (35, 35, 40), (205, 45, 55), (150, 200, 170)]
DENSE, PALE, FAT = Box(100, 100, 300, 300), Box(500, 100, 300, 300), Box(100, 500, 700, 300)


def view(image, box):
    return image[box.y : box.y + box.height, box.x : box.x + box.width]


def section(glass):
    """Synthetic dense tissue, pale tissue and fat, beside five pen strokes and an unscanned strip."""
    rgb = np.full((1000, 1400, 3), 255, np.uint8)
    view(rgb, DENSE)[:] = (130, 70, 160)
    view(rgb, PALE)[:] = (252, 242, 249)
    for y in range(FAT.y, FAT.y + FAT.height + 1, 25):
        for x in range(FAT.x, FAT.x + FAT.width + 1, 25):
            cv2.circle(rgb, (x, y), 13, (240, 205, 225), 1)
    rgb = rgb * (np.array(glass) / 255) + np.random.default_rng(0).normal(0, 1.5, rgb.shape)
    rgb = rgb.clip(0, 255).astype(np.uint8)
    for number, colour in enumerate(PENS):
        cv2.line(rgb, (950, 100 + 170 * number), (1300, 150 + 170 * number), colour, 60)
    cv2.line(rgb, (100, 100), (400, 100), PENS[0], 60)
    rgb[920:] = 255
    return rgb


@pytest.mark.parametrize("glass", [(255, 255, 255), (243, 243, 243), (226, 222, 227)])
def test_pale_and_fatty_tissue_stay_and_pen_goes(tmp_path, glass):
    write_pyramid(tmp_path / "a.tif", section(glass), MPP)
    tissue = find_tissue(open_slide(tmp_path / "a.tif"))
    assert tissue.mask.shape == (tissue.window.height, tissue.window.width)
    mask = cv2.resize(tissue.mask.astype(np.uint8), (1400, 1000), interpolation=cv2.INTER_NEAREST)
    assert min(view(mask, box).mean() for box in (Box(100, 160, 300, 240), PALE, FAT)) > 0.98
    assert not mask[:, 880:].any()
    assert not mask[850:].any()
    assert not mask[80:120, 100:400].any()


@pytest.mark.parametrize(
    ("colour", "found"), [((235, 190, 215), True), ((70, 30, 110), True), ((240,) * 3, False)]
)
@pytest.mark.parametrize("side", [1, 50, 700])
def test_an_image_of_one_thing(tmp_path, side, colour, found):
    cv2.imwrite(str(tmp_path / "a.png"), np.full((side, side, 3), colour[::-1], np.uint8))
    assert (find_tissue(open_slide(tmp_path / "a.png")).mask == found).all()


def test_a_region(tmp_path):
    write_pyramid(tmp_path / "a.tif", section((243, 243, 243)), MPP)
    tissue = find_tissue(open_slide(tmp_path / "a.tif"), Box(450, 50, 400, 400))
    assert tissue.window.corners == (450, 50, 850, 450)
    assert tissue.mask.mean() == pytest.approx(300**2 / 400**2, abs=0.03)


def test_real_pale_stroma_is_not_taken_for_glass(public_data):
    path = next((public_data / "tnbc").rglob("Slide_*/03_4.png"))
    assert find_tissue(open_slide(path)).mask.all()
