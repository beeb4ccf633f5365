import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from lobule.errors import UserError
from lobule.slides import open_slide
from tests.slides.synthetic import texture, write_svs

RGB = texture(40, 30)
GREY = RGB[..., 0].copy()
AS_RGB = np.dstack([GREY] * 3)
OPACITY = np.tile(np.uint8([0, 100, 255, 255]), (30, 10))
COLOURS = np.random.default_rng(0).integers(0, 256, (256, 3), np.uint8)


def blended(rgb):
    share = OPACITY[..., None] / 255
    return rgb * share + 255 * (1 - share)


def png(samples):
    return lambda path: path.write_bytes(imagecodecs.png_encode(samples))


def tiff(samples, **options):
    return lambda path: tifffile.imwrite(path, samples, **options)


def palette_png(path):
    image = Image.fromarray(GREY)
    image.putpalette(COLOURS.tobytes())
    image.save(path, transparency=int(GREY[0, 0]))


PREMULTIPLIED = np.dstack([np.rint(RGB * (OPACITY[..., None] / 255)).astype(np.uint8), OPACITY])
CASES = {
    "grey.png": (png(GREY), AS_RGB),
    "grey16.png": (png(GREY * np.uint16(257)), AS_RGB),
    "rgb16.png": (png(RGB * np.uint16(257)), RGB),
    "rgba.png": (png(np.dstack([RGB, OPACITY])), blended(RGB)),
    "grey-alpha.png": (png(np.dstack([GREY, OPACITY])), blended(AS_RGB)),
    "grey-alpha16.png": (png(np.dstack([GREY, OPACITY]) * np.uint16(257)), blended(AS_RGB)),
    "palette.png": (palette_png, np.where(AS_RGB[0, 0] == AS_RGB, 255, COLOURS[GREY])),
    "bits.png": (lambda path: Image.fromarray(GREY > 99).save(path), (AS_RGB > 99) * 255),
    "rgb.bmp": (lambda path: Image.fromarray(RGB).save(path), RGB),
    "grey.bmp": (lambda path: Image.fromarray(GREY).save(path), AS_RGB),
    "palette.bmp": (palette_png, COLOURS[GREY]),
    "rgb16.tif": (tiff(RGB * np.uint16(257), byteorder=">", tile=(16, 16)), RGB),
    "inverted.tif": (tiff(255 - GREY, photometric="miniswhite"), AS_RGB),
    "palette.tif": (tiff(GREY, colormap=COLOURS.T * np.uint16(257)), COLOURS[GREY]),
    "rgba.tif": (tiff(np.dstack([RGB, OPACITY]), extrasamples=["unassalpha"]), blended(RGB)),
    "premultiplied.tif": (tiff(PREMULTIPLIED, extrasamples=["assocalpha"]), blended(RGB)),
}


@pytest.mark.parametrize("name", CASES)
def test_stored_colours_become_rgb_on_white(tmp_path, name):
    write, expected = CASES[name]
    write(tmp_path / name)
    assert np.abs(open_slide(tmp_path / name).read(0, 0, 40, 30) - expected.astype(float)).max() < 1


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_jpeg(tmp_path, mode, progressive):
    Image.fromarray(RGB).convert(mode).save(tmp_path / "a.jpg", progressive=progressive)
    with Image.open(tmp_path / "a.jpg") as image:
        expected = np.asarray(image.convert("RGB"), int)
    assert np.abs(open_slide(tmp_path / "a.jpg").read(0, 0, 40, 30) - expected).max() <= 1


@pytest.mark.parametrize("description", ["", "Aperio Image Library\r\n|MPP = 0.5"])
def test_missing_tiles_are_white(tmp_path, description):
    tiles = iter([np.zeros((16, 16, 3), np.uint8), None])
    layout = {
        "shape": (16, 32, 3),
        "dtype": np.uint8,
        "tile": (16, 16),
        "compression": "lzw",
        "metadata": None,
    }
    tifffile.imwrite(tmp_path / "a.tif", tiles, description=description, **layout)
    read = open_slide(tmp_path / "a.tif").read(0, 0, 32, 16)
    assert (read[:, :16] == 0).all()
    assert (read[:, 16:] == 255).all()


@pytest.mark.parametrize("name", ["a.png", "lzw.svs", "zlib.svs"])
def test_icc_is_applied_only_on_request(tmp_path, name):
    linear, path = (
        imagecodecs.cms_profile(
            "rgb",
            gamma=1.0,
            whitepoint=(0.3127, 0.329, 1),
            primaries=(0.64, 0.33, 1, 0.3, 0.6, 1, 0.15, 0.06, 1),
        ),
        tmp_path / name,
    )
    grey = np.full((64, 64, 3), 128, np.uint8)
    if name == "a.png":
        Image.fromarray(grey).save(path, icc_profile=linear)
    else:
        write_svs(path, grey, iccprofile=linear, compression=path.stem)
    assert (open_slide(path).read(0, 0, 8, 8) == 128).all()
    converted = open_slide(path, icc=True).read(-1, 0, 8, 8)
    assert (converted[:, 0] == 255).all()
    assert np.abs(converted[:, 1:] - 255 * (1.055 * (128 / 255) ** (1 / 2.4) - 0.055)).max() < 1.5


def test_icc_without_a_usable_profile(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "none.png")
    assert np.array_equal(open_slide(tmp_path / "none.png", icc=True).read(0, 0, 40, 30), RGB)
    Image.fromarray(RGB).save(tmp_path / "bad.png", icc_profile=b"not a profile")
    with pytest.raises(UserError, match="ICC profile"):
        open_slide(tmp_path / "bad.png", icc=True).read(0, 0, 4, 4)
