import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lobule.errors import UserError
from lobule.slides import open_raster, open_slide
from tests.slides.synthetic import texture, write_ome, write_svs

RGB = texture(128, 128)


@pytest.mark.parametrize(
    ("name", "write", "reason"),
    [
        ("a.svs", lambda path: write_svs(path, RGB, mpp=None), "does not record"),
        ("a.png", lambda path: Image.fromarray(RGB).save(path, dpi=(50_800, 50_800)), "does not record"),
        ("a.tif", lambda path: tifffile.imwrite(path, RGB, resolution=(72, 72)), "absurd.*352.8"),
        ("a.ome.tif", lambda path: write_ome(path, RGB, size=(250, 500)), "non-square.*0.25 x 0.5"),
    ],
)
def test_an_unusable_pixel_size_asks_for_mpp(tmp_path, name, write, reason):
    write(tmp_path / name)
    slide = open_slide(tmp_path / name)
    assert slide.mpp is None
    assert np.array_equal(slide.read(0, 0, 128, 128), RGB)
    with pytest.raises(UserError, match=f"{name}.*{reason}.*`mpp`"):
        slide.read(0, 0, 8, 8, mpp=1)
    assert open_slide(tmp_path / name, mpp=0.25).require_mpp() == 0.25


def test_imagej_pixel_size(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB, imagej=True, resolution=(4, 4), metadata={"unit": "um"})
    assert open_slide(tmp_path / "a.tif").mpp == 0.25


def test_impossible_requests(tmp_path):
    write_svs(tmp_path / "a.svs", RGB)
    for mpp in (0, -1, float("nan"), float("inf")):
        with pytest.raises(UserError, match="not a pixel size"):
            open_slide(tmp_path / "a.svs", mpp)
    for request in ((0, 0, -1, 5), (0, 0, 100_000, 100_000), (float("nan"), 0, 5, 5)):
        with pytest.raises(UserError, match="Can't read"):
            open_slide(tmp_path / "a.svs").read(*request)


@pytest.mark.parametrize("opener", [open_slide, open_raster])
def test_what_is_not_an_image(tmp_path, opener):
    (tmp_path / "text.svs").write_text("<html>Please log in</html>")
    for name, reason in (("absent.svs", "No such file"), ("text.svs", "is not a"), ("", "not a file")):
        with pytest.raises(UserError, match=reason):
            opener(tmp_path / name)


@pytest.mark.parametrize(
    ("samples", "options", "reason"),
    [
        (np.zeros((9, 9), np.float32), {}, "float32"),
        (np.zeros((9, 9, 4), np.uint8), {"photometric": "separated"}, "SEPARATED"),
        (
            np.zeros((9, 9, 5), np.uint8),
            {"photometric": "minisblack", "planarconfig": "contig"},
            "5 channels",
        ),
        (np.zeros((5, 9, 9), np.uint8), {}, "stack of 5"),
        (np.zeros((5, 9, 9), np.uint8), {"ome": True}, "stack of 5"),
        (np.zeros((1001, 9, 9), np.uint8), {}, "over 1,000 pages"),
    ],
)
def test_tiffs_that_are_not_one_colour_image(tmp_path, samples, options, reason):
    tifffile.imwrite(tmp_path / "a.tif", samples, **options)
    with pytest.raises(UserError, match=reason):
        open_slide(tmp_path / "a.tif")


def test_a_huge_untiled_image(tmp_path):
    Image.new("1", (16_385, 16_384)).save(tmp_path / "a.png", compress_level=1)
    with pytest.raises(UserError, match="Convert it to a tiled TIFF"):
        open_raster(tmp_path / "a.png")


@pytest.mark.parametrize("compression", ["jpeg", "zlib"])
def test_a_damaged_tile_is_an_error_and_its_neighbours_still_read(tmp_path, compression):
    write_svs(tmp_path / "a.svs", RGB, compression=compression)
    with tifffile.TiffFile(tmp_path / "a.svs") as tiff:
        start, length = tiff.pages.first.dataoffsets[3], tiff.pages.first.databytecounts[3]
    content = bytearray((tmp_path / "a.svs").read_bytes())
    intact = length * 3 // 4 if compression == "jpeg" else 0
    content[start + intact : start + length] = bytes(length - intact)
    (tmp_path / "a.svs").write_bytes(content)
    slide = open_slide(tmp_path / "a.svs")
    with pytest.raises(UserError, match=r"a\.svs is truncated or corrupt"):
        slide.read(70, 70, 9, 9)
    assert np.abs(slide.read(0, 0, 60, 60) - RGB[:60, :60].astype(int)).mean() < 5


@pytest.mark.parametrize("name", ["a.svs", "a.ome.tif", "a.tif", "a.png", "a.jpg"])
@given(place=st.integers(4, 400), value=st.integers(0, 255))
def test_a_damaged_header_reads_or_is_a_user_error(tmp_path_factory, name, place, value):
    path = tmp_path_factory.mktemp("damaged") / name
    write = {"a.svs": write_svs, "a.ome.tif": write_ome}.get(
        name, lambda path, rgb: Image.fromarray(rgb).save(path)
    )
    write(path, RGB[:64, :64])
    content = bytearray(path.read_bytes())
    content[place] = value
    path.write_bytes(content)
    try:
        assert open_slide(path).read(0, 0, 64, 64).shape == (64, 64, 3)
    except UserError as error:
        assert name in str(error)


def test_metadata_cut_from_the_end(tmp_path):
    write_ome(tmp_path / "a.ome.tif", RGB)
    (tmp_path / "a.ome.tif").write_bytes((tmp_path / "a.ome.tif").read_bytes()[:-50])
    with pytest.raises(UserError, match="metadata run past the end"):
        open_slide(tmp_path / "a.ome.tif")
