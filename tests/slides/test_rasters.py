import pickle
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import openslide
import pytest
import tifffile

from lobule.frame import Window
from lobule.slides import open_raster, open_slide, write_pyramid
from lobule.slides.pyramids import MapWriter
from tests.slides.synthetic import shrunk, texture


def noise(dtype, channels):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (50, 70, channels), dtype)


@pytest.mark.parametrize("layout", [{"tile": (16, 32)}, {"rowsperstrip": 7, "byteorder": ">"}])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.int32])
def test_tiff_samples_are_raw_and_zero_outside(tmp_path, dtype, layout):
    samples = noise(dtype, 1)
    tifffile.imwrite(tmp_path / "a.tif", samples[..., 0], compression="lzw", predictor=True, **layout)
    raster = pickle.loads(pickle.dumps(open_raster(tmp_path / "a.tif")))
    assert (raster.width, raster.height, raster.channels, raster.dtype) == (70, 50, 1, dtype)
    assert not raster.lossy
    assert np.array_equal(raster.read(-3, -3, 76, 56), np.pad(samples, ((3, 3), (3, 3), (0, 0))))


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 7])
def test_maps_come_back(tmp_path, channels):
    samples, grid = noise(np.uint8, channels), Window(0, 0, 70, 50, 4)
    samples[:32, :32] = 0
    writer = MapWriter(tmp_path / "a.tif", grid, channels, 32, smooth=True)
    for x, y, _ in grid.blocks(32):
        writer.add(x, y, samples[y : y + 32, x : x + 32])
    assert not list(tmp_path.iterdir())
    names = [f'<Tumör & "{number}">' for number in range(channels)]
    writer.finish(0.5, names)
    assert np.array_equal(open_raster(tmp_path / "a.tif").read(0, 0, 70, 50), samples)
    with tifffile.TiffFile(tmp_path / "a.tif") as tiff:
        assert np.array_equal(np.dstack([page.asarray() for page in tiff.pages]), samples)
        # Several samples in a pixel are what Bio-Formats, and so QuPath, calls RGB.
        stated = ElementTree.fromstring(tiff.ome_metadata).findall(".//{*}Channel")
        assert [(one.get("Name"), one.get("SamplesPerPixel")) for one in stated] == [
            (name, "1") for name in names
        ]
        assert tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]["PhysicalSizeX"] == 2


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_maps_of_the_first_format_with_interleaved_channels_still_open(tmp_path, channels):
    samples = noise(np.uint8, channels)
    layout = {"photometric": "minisblack", "planarconfig": "contig", "tile": (32, 32), "compression": "zlib"}
    tifffile.imwrite(
        tmp_path / "a.tif", samples, ome=True, metadata={"axes": "YXS"}, software="Lobule", **layout
    )
    assert np.array_equal(open_raster(tmp_path / "a.tif").read(0, 0, 70, 50), samples)


def test_each_channel_of_a_map_has_its_own_levels(tmp_path):
    samples = texture(300, 20, grain=1).repeat(4, 0).repeat(4, 1)
    writer = MapWriter(tmp_path / "a.tif", Window(0, 0, 1200, 80), 3, 1280, smooth=True)
    writer.add(0, 0, samples)
    writer.finish(0.5, ["a", "b", "c"])
    assert np.array_equal(np.dstack(tifffile.imread(tmp_path / "a.tif", level=1)), samples[::4, ::4])


def test_a_label_maps_levels_hold_its_labels_in_place(tmp_path):
    labels = np.random.default_rng(0).choice(np.uint8([0, 2, 7]), (20, 300)).repeat(16, 0).repeat(16, 1)
    writer = MapWriter(tmp_path / "a.ome.tif", Window(0, 0, 4800, 320), 1, 768, smooth=False)
    for x in range(0, 4800, 768):
        writer.add(x, 0, labels[:, x : x + 768])
    writer.finish(0.5, [])
    with tifffile.TiffFile(tmp_path / "a.ome.tif") as tiff:
        levels = [level.asarray() for level in tiff.series[0].levels]
    assert [level.tolist() for level in levels] == [labels[::step, ::step].tolist() for step in (1, 4, 16)]


def test_a_large_slide_without_small_levels_is_streamed(tmp_path):
    side = 12_288
    tiles = iter([b""] * (side // 512) ** 2)
    tifffile.imwrite(
        tmp_path / "a.tif", tiles, shape=(side, side), dtype="uint8", tile=(512, 512), compression="zlib"
    )
    tracemalloc.start()
    thumbnail, _ = open_slide(tmp_path / "a.tif").thumbnail(256)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert thumbnail.shape == (256, 256, 3)
    assert peak < side * side * 3 / 10


def test_pyramids_are_repeatable_and_openslide_reads_them(tmp_path):
    rgb = texture(643, 481, grain=40)
    for name in ("a.tif", "b.tif"):
        write_pyramid(tmp_path / name, rgb, 0.46)
    assert (tmp_path / "a.tif").read_bytes() == (tmp_path / "b.tif").read_bytes()
    slide = open_slide(tmp_path / "a.tif")
    assert slide.mpp == pytest.approx(0.46)
    assert open_raster(slide.path).lossy
    with openslide.OpenSlide(slide.path) as handle:
        assert handle.level_dimensions == ((643, 481), (160, 120), (40, 30))
        assert float(handle.properties["openslide.mpp-x"]) == pytest.approx(0.46)
        expected = np.asarray(handle.read_region((0, 0), 0, (643, 481)))[..., :3]
    assert np.array_equal(slide.read(*slide.bounds), expected)
    assert (
        np.abs(slide.read_window(Window(0, 0, 160, 120, 4)) - shrunk(rgb[:480, :640], 4).astype(int)).mean()
        < 4
    )
