import pickle
import tracemalloc

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

from lobule.frame import Window
from lobule.slides import open_raster, open_slide, write_pyramid, write_tiled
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


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_png_samples_are_raw(tmp_path, dtype, channels):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(noise(dtype, channels)))
    assert np.array_equal(open_raster(tmp_path / "a.png").read(0, 0, 70, 50), noise(dtype, channels))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_palettes_give_indices_and_bits_give_ones(tmp_path, name):
    indices, colours = noise(np.uint8, 1) % 3, [[0, 0, 0], [255, 0, 0], [0, 9, 200]]
    image = Image.fromarray(indices[..., 0])
    image.putpalette(np.uint8(colours).tobytes())
    image.save(tmp_path / name)
    raster = open_raster(tmp_path / name)
    assert np.array_equal(raster.read(0, 0, 70, 50), indices)
    assert raster.palette[:3].tolist() == colours
    Image.fromarray(indices[..., 0] > 0).save(tmp_path / f"bits-{name}")
    assert np.array_equal(open_raster(tmp_path / f"bits-{name}").read(0, 0, 70, 50), np.minimum(indices, 1))


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 7])
def test_tiled_maps_come_back(tmp_path, channels):
    samples = noise(np.uint8, channels)
    samples[:32, :32] = 0
    parts = (samples[y : y + 32, x : x + 32] for x, y, _ in Window(0, 0, 70, 50).blocks(32))
    write_tiled(
        tmp_path / "a.tif", (part if part.any() else None for part in parts), 70, 50, channels, 32, 2.0
    )
    assert np.array_equal(open_raster(tmp_path / "a.tif").read(0, 0, 70, 50), samples)
    with tifffile.TiffFile(tmp_path / "a.tif") as tiff:
        assert np.array_equal(np.atleast_3d(tiff.asarray()), samples)
        assert tiff.pages.first.resolution == (5000, 5000)


@pytest.mark.parametrize("tiles", [[None], [None] * 3, [None, np.zeros((16, 16), np.float32)]])
def test_a_failed_write_leaves_nothing(tmp_path, tiles):
    with pytest.raises(ValueError, match=r"zip|float32"):
        write_tiled(tmp_path / "a.tif", iter(tiles), 32, 16, 1, 16, 1.0)
    assert not list(tmp_path.iterdir())


def test_a_large_slide_without_small_levels_is_streamed(tmp_path):
    side = 12_288
    write_tiled(tmp_path / "a.tif", iter([None] * (side // 512) ** 2), side, side, 1, 512, 0.5)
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
