import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image
from scipy import ndimage

from lobule.annotations import IGNORE, ClassMap, LabelledAreas, mask_values, read_annotations
from lobule.errors import UserError
from lobule.frame import Box, Window
from lobule.slides import open_slide
from tests.annotations.samples import feature, saved, slide_like

SLIDE, WHOLE = slide_like(), Window(0, 0, 200, 160)
COLOURS = np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0), (128, 128, 128)], np.uint8)
NAMES = ["red", "green", "grey"]


@pytest.fixture
def index():
    """Three classes in several round pieces each, which touch each other."""
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(4, 160, 200)), (0, 9, 9))
    return field.argmax(axis=0).astype(np.uint8)


def rendered(path, spec=None, slide=SLIDE, **options):
    annotations = read_annotations(path, slide, **options)
    return LabelledAreas(annotations, ClassMap.build(spec, annotations.labels("areas")), slide).render(WHOLE)[
        0
    ]


def squares(count, dtype):
    mask = np.zeros((160, 200), dtype)
    for number in range(count):
        mask[10:20, 8 * number : 8 * number + 8] = number + 1
    return mask


def test_an_index_mask_is_exact_block_by_block(tmp_path, monkeypatch, index):
    monkeypatch.setattr(mask_values, "BLOCK_SIDE", 48)
    tifffile.imwrite(tmp_path / "a.tif", index, tile=(32, 32), compression="zlib")
    assert np.array_equal(rendered(tmp_path / "a.tif"), index)
    assert len(read_annotations(tmp_path / "a.tif")) == sum(ndimage.label(index == n)[1] for n in (1, 2, 3))


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "LA", "P"])
def test_binary_masks_in_every_mode(tmp_path, index, mode):
    Image.fromarray(index == 1).convert("L").convert(mode).save(tmp_path / "a.png")
    assert np.array_equal(rendered(tmp_path / "a.png", ["foreground"]), index == 1)


def test_zeros_and_ones_are_an_index_mask_unless_told(tmp_path, index):
    path = saved(tmp_path / "a.png", index == 1)
    assert np.array_equal(rendered(path, [1]), index == 1)
    assert np.array_equal(rendered(path, ["foreground"], masks="binary"), index == 1)


def test_single_pixels_of_colour_are_not_blends(tmp_path):
    dots = np.zeros((160, 200), np.uint8)
    dots[5, [10, 20, 30]] = 1, 2, 3
    assert np.array_equal(rendered(saved(tmp_path / "a.png", COLOURS[dots]), NAMES), dots)


def test_a_translucent_overlay_keeps_its_shapes(tmp_path, index):
    overlay = np.dstack([COLOURS[index], (index > 0) * np.uint8(90)])
    assert np.array_equal(rendered(saved(tmp_path / "a.png", overlay), NAMES), index)


def test_black_on_a_clear_sheet(tmp_path, index):
    sheet = np.zeros((160, 200, 4), np.uint8)
    sheet[index == 1, 3] = 255
    assert np.array_equal(rendered(saved(tmp_path / "a.png", sheet), ["foreground"]), index == 1)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_soft_edges_are_thresholded(tmp_path, index, name):
    soft = ndimage.gaussian_filter((index == 1) * 255.0, 0.6).round().astype(np.uint8)
    assert (rendered(saved(tmp_path / name, soft), ["foreground"]) != (index == 1)).mean() < 0.003


@pytest.mark.parametrize(
    ("name", "blur", "wrong"), [("a.png", 0, 0), ("a.png", 0.5, 0.003), ("a.jpg", 0, 0.01)]
)
def test_colour_masks(tmp_path, index, name, blur, wrong):
    rgb = ndimage.gaussian_filter(COLOURS[index].astype(float), (blur, blur, 0)).round().astype(np.uint8)
    assert (rendered(saved(tmp_path / name, rgb), NAMES) != index).mean() <= wrong


def test_palettes_go_by_index_unless_they_were_reordered(tmp_path, index):
    for name, order in ("kept.png", [0, 1, 2, 3]), ("reordered.png", [2, 0, 3, 1]):
        image = Image.fromarray(np.argsort(order).astype(np.uint8)[index])
        image.putpalette(COLOURS[order].tobytes())
        image.save(tmp_path / name)
    assert np.array_equal(rendered(tmp_path / "kept.png", [1, 2, 3]), index)
    assert np.array_equal(rendered(tmp_path / "kept.png", NAMES, masks="colour"), index)
    assert np.array_equal(rendered(tmp_path / "reordered.png", NAMES), index)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32, np.float32])
def test_touching_instances_stay_apart_and_keep_their_numbers(tmp_path, dtype):
    mask = squares(20, dtype)
    mask[50:52, 50:52] = 7
    tifffile.imwrite(tmp_path / "a.tif", mask)
    shapes = read_annotations(tmp_path / "a.tif").shapes
    assert shapes["id"].tolist() == [str(number) for number in range(1, 21)]
    assert set(shapes["label"]) == {"foreground"}
    assert shapely.area(shapes["geometry"].to_numpy()).tolist() == [80] * 6 + [84] + [80] * 13


@pytest.mark.parametrize("mask", [squares(8, np.uint8), squares(3, np.uint16)])
def test_classes_or_objects_is_not_guessed(tmp_path, mask):
    path = saved(tmp_path / "a.png", mask)
    with pytest.raises(UserError, match="masks=index or masks=instance"):
        read_annotations(path)
    assert len(read_annotations(path, masks="index").labels("areas")) == mask.max()
    assert len(read_annotations(path, masks="instance")) == mask.max()
    assert len(read_annotations(path, masks="binary")) == 1


def test_a_value_keeps_its_label_when_the_others_are_absent(tmp_path, index):
    for value in 1, 2:
        assert read_annotations(saved(tmp_path / "a.png", index * (index == value))).labels("areas") == [
            str(value)
        ]


def test_the_blank_can_be_ignored_or_be_a_class(tmp_path, index):
    path, spec = saved(tmp_path / "a.png", COLOURS[index]), {name: name for name in NAMES}
    assert np.array_equal(rendered(path, spec | {"black": "ignore"}), np.where(index, index, IGNORE))
    assert np.array_equal(rendered(path, spec | {0: "glass"}), np.where(index, index, 4))


def test_a_mask_reviews_a_whole_slide_for_its_own_classes_only(tmp_path, index):
    slide, mask = slide_like(whole_slide=True), saved(tmp_path / "a.png", index)
    assert np.array_equal(rendered(mask, slide=slide), index)
    with pytest.raises(UserError, match="unmarked="):
        rendered([mask, saved(tmp_path / "a.json", [feature(shapely.box(0, 0, 9, 9))])], slide=slide)


def test_a_mask_fits_the_image_or_its_bounds(tmp_path):
    path = saved(tmp_path / "a.png", np.full((10, 30), 255, np.uint8))
    assert read_annotations(path, slide_like(483, 170)).shapes["geometry"][0].bounds == pytest.approx(
        (0, 0, 483, 170)
    )
    cropped = slide_like(bounds=Box(20, 30, 120, 40))
    assert read_annotations(path, cropped).shapes["geometry"][0].bounds == (20, 30, 140, 70)
    with pytest.raises(UserError, match="30 × 10"):
        read_annotations(path, SLIDE)


def test_what_is_no_mask_is_refused(tmp_path, index):
    noise = np.random.default_rng(0).integers(0, 256, (160, 200, 3), np.uint8)
    tifffile.imwrite(tmp_path / "chances.tif", index / np.float32(3))
    for path in saved(tmp_path / "a.png", noise), saved(tmp_path / "a.jpg", noise), tmp_path / "chances.tif":
        with pytest.raises(UserError, match="not a mask"):
            read_annotations(path)
    with pytest.raises(UserError, match="small numbers"):
        read_annotations(saved(tmp_path / "index.jpg", index))


@pytest.fixture
def nuclei():
    mask = np.zeros((160, 200), np.uint8)
    for number in range(6):
        mask[20 * number + 10 : 20 * number + 20, 30 * number + 5 : 30 * number + 20] = 255
    return mask


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.bmp"])
def test_imagej_shows_masks_through_an_inverting_palette(tmp_path, nuclei, name):
    image = Image.fromarray(nuclei)
    image.putpalette(np.arange(255, -1, -1, dtype=np.uint8).repeat(3).tobytes())
    image.save(tmp_path / name)
    assert np.array_equal(rendered(tmp_path / name, ["foreground"]), nuclei > 0)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "L"), ("a.png", "RGB"), ("a.png", "1"), ("a.tif", "1"), ("a.bmp", "1"), ("a.jpg", "L")],
)
def test_black_on_white_is_not_guessed(tmp_path, nuclei, name, mode):
    Image.fromarray(255 - nuclei).convert(mode).save(path := tmp_path / name)
    with pytest.raises(UserError, match=r"6 black islands.*masks=inverted"):
        read_annotations(path, SLIDE)
    assert np.array_equal(rendered(path, ["foreground"], masks="inverted"), nuclei > 0)
    assert np.array_equal(rendered(path, ["foreground"], masks="binary"), nuclei == 0)


def test_a_class_may_fill_most_of_an_image(tmp_path):
    mask = np.full((160, 200), 255, np.uint8)
    mask[:40, :90] = mask[100:110, 100:110] = 0
    assert np.array_equal(rendered(saved(tmp_path / "a.png", mask)), mask > 0)


@pytest.mark.parametrize("mode", ["RGB", "P"])
def test_bmp_colours(tmp_path, index, mode):
    image = Image.fromarray(index)
    image.putpalette(COLOURS.tobytes())
    image.convert(mode).save(tmp_path / "a.bmp")
    assert np.array_equal(rendered(tmp_path / "a.bmp", NAMES, masks="colour"), index)


@pytest.mark.parametrize(
    "pattern", ["P1_2_{}.png", "{}_mask-p1_2.png", "masks/{}/P1_2.png", "{}/masks/P1_2_gt.png", "P1_2/{}.npy"]
)
@pytest.mark.parametrize("white", [1, 255])
def test_a_binary_mask_per_class(tmp_path, index, pattern, white):
    slide = open_slide(saved(tmp_path / "P1_2.png", COLOURS[index]))
    names = ["in_situ", "stroma", "fat", "absent"]
    paths = [tmp_path / pattern.format(name) for name in names]
    for value, path in enumerate(paths, 1):
        path.parent.mkdir(parents=True, exist_ok=True)
        saved(path, (index == value) * np.uint8(white))
    assert np.array_equal(rendered(paths, names, slide), index)
    assert read_annotations(paths[1], slide, masks="per_class").labels() == ["stroma"]


def test_masks_per_class_need_names_throughout_a_cohort(tmp_path, nuclei):
    slide = open_slide(saved(tmp_path / "P1.png", nuclei))
    with pytest.raises(UserError, match="names don't say which"):
        read_annotations([saved(tmp_path / name, nuclei) for name in ("P1_mask.png", "P1_gt.png")], slide)
    with pytest.raises(UserError, match="masks=per_class"):
        ClassMap.build(None, ["tumour", "stroma", "foreground"])


@pytest.mark.parametrize(
    "store",
    [lambda a: a.astype(">i8"), lambda a: a[None].astype(float), np.asfortranarray, lambda a: a[..., None]],
)
def test_numpy_masks(tmp_path, monkeypatch, index, store):
    monkeypatch.setattr(mask_values, "BLOCK_SIDE", 128)
    assert np.array_equal(rendered(saved(tmp_path / "a.npy", store(index))), index)
    assert np.array_equal(rendered(saved(tmp_path / "b.npy", store(index) == 2), ["foreground"]), index == 2)


def test_numpy_files_that_are_no_mask(tmp_path, index):
    for content, message in (
        (np.array({"masks": index}), "Pickled objects"),
        (np.eye(4)[index], r"\(160, 200, 4\)"),
        (np.eye(4, dtype=np.uint8)[index][..., 1:], r"\(160, 200, 3\)"),
        (np.arange(5), r"\(5,\)"),
        (index / 3, "not a mask"),
    ):
        with pytest.raises(UserError, match=message):
            read_annotations(saved(tmp_path / "a.npy", content))
