"""One picture, stored for every back end, must give the same answers."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lobule.errors import UserError
from lobule.frame import Box, Window
from lobule.slides import open_slide
from tests.slides.synthetic import shrunk, texture, write_bounded_slide, write_dicom, write_ome, write_svs

WIDTH, HEIGHT = 600, 400
PICTURE = texture(WIDTH, HEIGHT, grain=20)
PLAIN = {
    "a.png": lambda path: Image.fromarray(PICTURE).save(path),
    "strips.tif": lambda path: tifffile.imwrite(path, PICTURE, rowsperstrip=48, compression="zlib"),
}
WHOLE = {
    "a.svs": lambda path: write_svs(path, PICTURE),
    "fractional.svs": lambda path: write_svs(path, PICTURE, downsamples=(1, 2.7)),
    "openslide.svs": lambda path: write_svs(path, PICTURE, downsamples=(1, 2.7), compression="zlib"),
    "planar.tif": lambda path: tifffile.imwrite(
        path, np.moveaxis(PICTURE, 2, 0), photometric="rgb", planarconfig="separate", tile=(64, 128)
    ),
    "a.ome.tif": lambda path: write_ome(path, PICTURE),
    "a.scn": lambda path: write_bounded_slide(path, PICTURE),
    "a.dcm": lambda path: write_dicom(path, PICTURE),
}
WRITERS = PLAIN | WHOLE
corner = st.floats(-30, 300) | st.integers(-30, 300) | st.integers(0, 600).map(lambda n: n / 2)
scale = st.floats(0.3, 14) | st.sampled_from([0.5, 1, 1.5, 2, 2.5, 3, 4, 8])


@pytest.fixture(scope="module", params=WRITERS)
def slide(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("Müller") / request.param
    WRITERS[request.param](path)
    return open_slide(path, mpp=0.5)


def test_facts(slide):
    origin = (300, 200) if slide.path.suffix == ".scn" else (0, 0)
    assert slide.bounds == Box(*origin, WIDTH, HEIGHT)
    assert slide.whole_slide == (slide.path.name in WHOLE)
    assert slide.files == (slide.path,)
    stated = slide.path.name not in (*PLAIN, "planar.tif")
    assert open_slide(slide.path).mpp == (pytest.approx(0.5) if stated else None)


def test_native_pixels_are_exact_and_white_past_the_edge(slide):
    read = slide.read(slide.bounds.x - 7, slide.bounds.y - 5, WIDTH + 14, HEIGHT + 10)
    assert np.array_equal(read, np.pad(PICTURE, ((5, 5), (7, 7), (0, 0)), constant_values=255))
    assert (slide.read(-5000, 10**9, 8, 8, mpp=0.7) == 255).all()


def test_the_caller_owns_what_it_reads(slide):
    box = (slide.bounds.x + 3, slide.bounds.y + 3, 9, 9)
    read = slide.read(*box)
    assert read.dtype == np.uint8
    assert read.flags.c_contiguous
    read[:] = 0
    assert np.array_equal(slide.read(*box), PICTURE[3:12, 3:12])


@pytest.mark.parametrize("downsample", [0.4, 1, 1.3, 2, 2.5, 3.3, 4, 7.1])
def test_scaled_reads_lie_where_pillow_puts_them(slide, downsample):
    x, y, side = 210.3, 50.8, 40

    def error(dx, dy):
        box = (x + dx, y + dy, x + dx + side * downsample, y + dy + side * downsample)
        expected = Image.fromarray(PICTURE).resize((side, side), Image.Resampling.BILINEAR, box)
        return np.abs(read - np.asarray(expected, float)).mean()

    read = slide.read(slide.bounds.x + x, slide.bounds.y + y, side, side, mpp=0.5 * downsample)
    step = max(0.5, downsample / 3)
    assert error(0, 0) < 3
    assert error(0, 0) < min(error(step, 0), error(-step, 0), error(0, step), error(0, -step))


@given(corner, corner, scale, st.integers(17, 50))
def test_parts_of_a_grid_have_no_seams(slide, x, y, downsample, side):
    window = Window(slide.bounds.x + x, slide.bounds.y + y, 70, 53, downsample)
    whole = slide.read_window(window)
    for column, row, block in window.blocks(side):
        assert np.array_equal(slide.read_window(block), whole[row : row + side, column : column + side])


def test_thumbnail_shows_the_scanned_area(slide):
    thumbnail, window = slide.thumbnail(75)
    assert window == slide.bounds.window(8)
    assert np.abs(thumbnail - shrunk(PICTURE, 8).astype(int)).mean() < 5
    assert slide.thumbnail(1000, Box(10, 20, 30, 40))[1] == Window(10, 20, 30, 40, 1)


def test_threads_and_pickles_agree(slide):
    windows = [block for _, _, block in slide.bounds.window(1.7).blocks(64)]
    with ThreadPoolExecutor(4) as pool:
        reads = list(pool.map(pickle.loads(pickle.dumps(slide)).read_window, windows))
    assert all(np.array_equal(read, slide.read_window(one)) for read, one in zip(reads, windows, strict=True))


def test_truncation_is_refused_at_open(slide, tmp_path):
    content = slide.path.read_bytes()
    for share in (0, 0.0001, 0.01, 0.3, 0.6, 0.9, 0.99):
        cut = tmp_path / f"{share}-{slide.path.name}"
        cut.write_bytes(content[: int(len(content) * share)])
        with pytest.raises(UserError, match="truncated or corrupt") as caught:
            open_slide(cut)
        assert cut.name in str(caught.value)
        cut.unlink()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_worker_processes(tmp_path, method):
    slides = []
    for name in ("a.png", "a.svs", "a.scn"):
        WRITERS[name](tmp_path / name)
        slides.append(open_slide(tmp_path / name))
    expected = [slide.read(310, 210, 90, 90) for slide in slides]
    with multiprocessing.get_context(method).Pool(1) as pool:
        for slide, pixels in zip(slides, expected, strict=True):
            assert np.array_equal(pool.apply_async(slide.read, (310, 210, 90, 90)).get(60), pixels)


@pytest.mark.parametrize("downsample", [1.9, 2, 2.3, 3, 5.5, 9])
def test_fine_stripes_turn_grey(tmp_path, downsample):
    cv2.imwrite(str(tmp_path / "a.png"), np.tile(np.uint8([0, 255]), (300, 150)))
    read = open_slide(tmp_path / "a.png").read_window(Window(10.2, 10, 25, 25, downsample))
    assert np.abs(read - 127.5).max() < 45


def test_no_white_bleeds_in_at_the_edge(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.full((601, 703), 40, np.uint8))
    slide = open_slide(tmp_path / "a.png")
    for downsample in (0.7, 1.3, 3, 7.7, 300, 900.5):
        window = Window(0, 0, round(703 / downsample), round(601 / downsample), downsample)
        assert (slide.read_window(window) == 40).all()
