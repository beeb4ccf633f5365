"""Synthetic photographs with EXIF tags and stray bytes. Pillow is the oracle for how viewers show them."""

import numpy as np
import pytest
import shapely
from PIL import ExifTags, Image, ImageOps
from scipy import ndimage

from lobule.annotations import read_annotations, shape_table, write_geojson
from lobule.errors import UserError
from lobule.frame import Window
from lobule.slides import open_slide
from tests.annotations.samples import centres_inside, labelme_json, saved


def nuclei(width=120, height=90):
    mask = np.zeros((height, width), np.uint8)
    for x, y in (8, 6), (30, 14), (70, 3), (2, 33), (44, 52):
        mask[y : y + 8, x : x + 11] = 255
    return mask


def tagged(path, pixels, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(path, exif=exif)
    return path


def photograph(path, mask, orientation):
    colours = np.where(mask[..., None], (70, 40, 120), (225, 190, 215))
    noise = np.random.default_rng(0).normal(0, 8, colours.shape)
    return open_slide(tagged(path, (colours + noise).clip(0, 255).astype(np.uint8), orientation))


def shown(folder, mask, orientation):
    with Image.open(tagged(folder / "shown.png", mask, orientation)) as image:
        return np.asarray(ImageOps.exif_transpose(image))


def covered(path, slide):
    union = shapely.union_all(read_annotations(path, slide).shapes["geometry"].to_numpy())
    return centres_inside(union, Window(0, 0, slide.width, slide.height))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("width", [90, 120])
def test_masks_land_on_their_nuclei_either_way_round(tmp_path, orientation, width):
    mask = nuclei(width)
    slide = photograph(tmp_path / "a.jpg", mask, orientation)
    as_shown = shown(tmp_path, mask, orientation)
    for path in (
        saved(tmp_path / "1.png", as_shown),
        saved(tmp_path / "2.png", as_shown.repeat(2, 0).repeat(2, 1)),
        saved(tmp_path / "3.png", mask),
        tagged(tmp_path / "4.png", mask, orientation),
    ):
        assert np.array_equal(covered(path, slide), mask > 0)


@pytest.mark.parametrize(("name", "orientation"), [("a.jpg", 3), ("a.jpg", 6), ("a.png", 8), ("a.tif", 2)])
def test_shapes_land_on_their_nuclei(tmp_path, name, orientation):
    mask = nuclei()
    slide = photograph(tmp_path / name, mask, orientation)
    as_shown = shown(tmp_path, mask, orientation)
    boxes = [(x.start, y.start, x.stop, y.stop) for y, x in ndimage.find_objects(ndimage.label(as_shown)[0])]
    table = saved(
        tmp_path / "a.csv", "xmin,ymin,xmax,ymax\n" + "".join(f"{str(box)[1:-1]}\n" for box in boxes)
    )
    rectangles = [("rectangle", [box[:2], box[2:]], {}) for box in boxes]
    for path in table, saved(tmp_path / "a.json", labelme_json(*rectangles, size=as_shown.shape[::-1])):
        assert np.array_equal(covered(path, slide), mask > 0)
    points = saved(tmp_path / "b.csv", "x,y\n" + "".join(f"{x + 4},{y + 4}\n" for x, y, _, _ in boxes))
    assert all(
        mask[int(point.y), int(point.x)] for point in read_annotations(points, slide).shapes["geometry"]
    )


def test_what_the_image_does_not_settle_is_refused(tmp_path):
    slide = photograph(tmp_path / "a.jpg", 0 * nuclei(), 3)
    for path in saved(tmp_path / "mask.png", nuclei()), saved(tmp_path / "a.csv", "x,y\n10,10\n"):
        with pytest.raises(UserError, match=r"a\.jpg has an EXIF orientation"):
            read_annotations(path, slide)
    # Lobule's own files are always in the stored frame.
    write_geojson(tmp_path / "a.geojson", shape_table([shapely.Point(10, 10)], "cell", origin="predicted"))
    assert read_annotations(tmp_path / "a.geojson", slide).shapes["geometry"][0] == shapely.Point(10, 10)


@pytest.mark.parametrize("spare", [b"\0\0\0", b"\xff\xff", b"pad\xff\0"])
def test_spare_bytes_between_a_jpegs_segments(tmp_path, spare):
    slide = photograph(tmp_path / "a.jpg", nuclei(), 1)
    jpeg = slide.path.read_bytes()
    for marker in b"\xff\xdb", b"\xff\xda":
        jpeg = jpeg.replace(marker, spare + marker, 1)
    (tmp_path / "b.jpg").write_bytes(jpeg)
    assert np.array_equal(open_slide(tmp_path / "b.jpg").read(0, 0, 120, 90), slide.read(0, 0, 120, 90))
    (tmp_path / "c.jpg").write_bytes(jpeg[:-400] + jpeg[-2:])
    with pytest.raises(UserError, match="truncated or corrupt"):
        open_slide(tmp_path / "c.jpg").read(0, 0, 120, 90)
