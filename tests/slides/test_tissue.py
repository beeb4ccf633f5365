import cv2
import numpy as np
import pytest
from PIL import Image

from lobule.frame import Box
from lobule.slides import find_tissue, open_slide, write_pyramid

MPP = 4
PENS = [(40, 130, 90), (50, 90, 190), (35, 35, 40), (205, 45, 55), (150, 200, 170)]
GLASSES = [(255, 255, 255), (243, 243, 243), (226, 222, 227), (182, 182, 182), (236, 226, 205)]
PINK, TRICHROME, NUCLEUS = (205, 150, 195), (70, 130, 200), (50, 30, 80)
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


@pytest.mark.parametrize("glass", GLASSES)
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


def mask_of(folder, rgb, mpp=8):
    """The tissue of a synthetic image, saved as a JPEG pyramid, on the image's own pixels."""
    write_pyramid(folder / "a.tif", rgb.clip(0, 255).astype(np.uint8), mpp)
    mask = find_tissue(open_slide(folder / "a.tif", mpp)).mask
    return cv2.resize(mask.astype(np.uint8), rgb.shape[1::-1], interpolation=cv2.INTER_NEAREST) > 0


def canvas(colour=(244, 244, 244), size=(400, 600)):
    return np.full((*size, 3), colour, np.uint8)


def noisy(rgb, deviation=1.5):
    return rgb + np.random.default_rng(0).normal(0, deviation, rgb.shape)


@pytest.mark.parametrize("colour", [TRICHROME, (40, 80, 180), (70, 160, 140), (200, 50, 60)])
@pytest.mark.parametrize("piece", [Box(50, 50, 500, 250), Box(20, 100, 560, 70), Box(0, 0, 600, 400)])
def test_tissue_of_an_inks_colour_stays_as_a_section_a_core_or_a_whole_image(tmp_path, colour, piece):
    rgb = canvas()
    view(rgb, piece)[:] = colour
    for y, x in np.mgrid[10 : piece.height : 25, 10 : piece.width : 25].reshape(2, -1).T.tolist():
        cv2.circle(rgb, (piece.x + x, piece.y + y), 2, (110, 60, 120), -1)
    mask = mask_of(tmp_path, rgb)
    assert view(mask, piece).all()
    assert mask.sum() < 1.2 * piece.width * piece.height


@pytest.mark.parametrize("pen", PENS)
def test_pen_beside_blue_tissue_goes(tmp_path, pen):
    rgb = canvas()
    rgb[50:250, 50:550] = TRICHROME
    cv2.line(rgb, (60, 320), (540, 340), pen, 40)
    mask = mask_of(tmp_path, rgb)
    assert mask[50:250, 50:550].all() and not mask[270:].any()


def test_blue_stroma_between_large_red_glands_stays(tmp_path):
    rgb = canvas()
    rgb[40:360, 40:560] = TRICHROME
    for y, x in np.mgrid[80:340:80, 80:540:80].reshape(2, -1).T.tolist():
        cv2.circle(rgb, (x, y), 30, (190, 90, 130), -1)
    assert mask_of(tmp_path, rgb)[40:360, 40:560].all()


@pytest.mark.parametrize("ink", [(68, 34, 57), (41, 52, 146), (35, 90, 70), (20, 15, 20)])
def test_a_ring_and_a_dot_drawn_on_tissue_go(tmp_path, ink):
    rgb, drawn = canvas(), np.zeros((400, 600), np.uint8)
    rgb[30:370, 30:570] = PINK
    cv2.circle(drawn, (200, 200), 70, 1, 30)
    cv2.circle(drawn, (450, 200), 30, 1, -1)
    rgb[drawn > 0] = ink
    mask, near = mask_of(tmp_path, rgb, 16), cv2.dilate(drawn, np.ones((11, 11))) > 0
    assert not mask[drawn > 0].any()
    assert (mask | near)[30:370, 30:570].all()


@pytest.mark.parametrize("glass", GLASSES[1:])
@pytest.mark.parametrize("rim", [24, 200])
@pytest.mark.parametrize("lit_alike", [True, False])
def test_dim_or_warm_glass_is_glass_even_in_a_tight_crop(tmp_path, glass, rim, lit_alike):
    rgb, piece = canvas(glass, (800, 800)), Box(rim, rim, 800 - 2 * rim, 800 - 2 * rim)
    view(rgb, piece)[:] = np.multiply((235, 190, 215), np.divide(glass, 255) if lit_alike else 1)
    Image.fromarray(noisy(rgb, 3).clip(0, 255).astype(np.uint8)).save(tmp_path / "a.png")
    tissue = find_tissue(open_slide(tmp_path / "a.png", 0.5))
    assert tissue.glass.colour == pytest.approx(glass, abs=1)
    assert view(tissue.mask, Box(*(length // 16 for length in piece))).mean() > 0.99
    assert tissue.mask.mean() == pytest.approx((piece.width / 800) ** 2, abs=0.06)


@pytest.mark.parametrize("glass", GLASSES)
@pytest.mark.parametrize("counterstain", [(243, 245, 253), (222, 222, 224), (245, 235, 222)])
def test_pale_immunohistochemistry_stays(tmp_path, glass, counterstain):
    rgb = canvas((255, 255, 255)).astype(float)
    cells = np.random.default_rng(0).uniform(0.3, 1.7, (200, 300, 1))
    rgb[100:300, 100:400] -= cells * np.subtract(255, counterstain)
    mask = mask_of(tmp_path, rgb * np.divide(glass, 255))
    assert mask[100:300, 100:400].mean() > 0.95 and not mask[:, 420:].any()


def test_even_beige_tissue_is_not_the_glass_when_brighter_glass_is_in_view(tmp_path):
    rgb = canvas()
    rgb[30:370, 30:570] = 236, 228, 222
    mask = mask_of(tmp_path, rgb)
    assert mask[32:368, 32:568].all() and not mask[:20].any()


@pytest.mark.parametrize("glass", GLASSES)
@pytest.mark.parametrize("flaw", ["noise", "vignette", "pen", "debris", "white", "black"])
def test_a_blank_slide_has_no_tissue(tmp_path, glass, flaw):
    rgb = canvas(glass)
    if flaw == "vignette":
        y, x = np.ogrid[-1:1:400j, -1:1:600j]
        rgb = rgb * (1 - 0.1 * (x**2 + y**2))[..., None]
    elif flaw == "pen":
        cv2.circle(rgb, (300, 200), 120, PENS[1], 40)
    elif flaw == "debris":
        grey = np.multiply(glass, 0.6).tolist()
        cv2.line(rgb, (550, 0), (560, 400), grey, 1)
        cv2.circle(rgb, (200, 200), 40, grey, 1)
        cv2.circle(rgb, (400, 100), 1, grey, -1)
    rgb = noisy(rgb, 3 if flaw == "noise" else 1)
    if flaw in ("white", "black"):
        rgb[:, 300:] = 255 if flaw == "white" else 0
    assert not mask_of(tmp_path, rgb).any()


@pytest.mark.parametrize("order", [[1, 0, 2], [1, 2, 0], [1, 0, 0]])
def test_real_tissue_recoloured_to_blue_or_green_stays_as_a_needle_core(tmp_path, public_data, order):
    core = open_slide(public_data / "formats" / "wsi" / "tcga-cr-7395-01a-01-ts1.svs", 0.5)
    strip = core.read(800, 1400, 190, 40, mpp=8)[..., order]
    rgb = canvas((241, 238, 239), (200, 300))
    rgb[80:120, 50:240] = strip
    assert mask_of(tmp_path, rgb)[80:120, 50:240].mean() > 0.98


@pytest.mark.parametrize("passes", [(0.33, 0.23, 0.29), (0.15, 0.35, 0.8), (0.15, 0.6, 0.35)])
def test_synthetic_ink_over_real_tissue_goes(tmp_path, public_data, passes):
    rgb = open_slide(public_data / "breast_section" / "her2st_B4.tif").read(0, 0, 800, 850, mpp=8)
    drawn = cv2.circle(np.zeros(rgb.shape[:2], np.uint8), (300, 560), 100, 1, 36) > 0
    mask = mask_of(tmp_path, np.where(drawn[..., None], rgb * np.array(passes), rgb))
    assert mask[drawn].mean() < 0.05 and mask[520:600, 260:340].all()


def test_the_pink_glass_of_a_real_frozen_section(public_data):
    mask = find_tissue(open_slide(public_data / "breast_section" / "her2st_B4.tif")).mask
    assert mask[450:700, 130:450].all()
    assert 0.22 < mask.mean() < 0.33
