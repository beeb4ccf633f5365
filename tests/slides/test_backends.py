import json

import numpy as np
import openslide
import psutil
import pytest
import tifffile
from PIL import Image

from lobule.errors import UserError
from lobule.frame import Window
from lobule.slides import SLIDE_SUFFIXES, find_tissue, formats, open_slide
from lobule.slides.backends import DirectSource, source_of
from lobule.slides.formats import identify
from lobule.slides.openslide_source import OpenSlideSource
from lobule.slides.picture import Picture
from lobule.slides.slide import _read_window
from tests.slides.synthetic import shrunk, texture, write_bounded_slide, write_dicom, write_mirax, write_svs


def openslide_pixels(path, x, y, side):
    with openslide.OpenSlide(path) as handle:
        region = handle.read_region((x, y), 0, (side, side))
    return np.asarray(Image.alpha_composite(Image.new("RGBA", region.size, "white"), region))[..., :3]


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "jpeg"},
        {"compression": "jpeg", "compressionargs": {"outcolorspace": "RGB"}, "photometric": "rgb"},
        {"compression": 33005},
        {"compression": None},
    ],
)
def test_direct_decoding_gives_openslides_pixels(tmp_path, options):
    write_svs(tmp_path / "a.svs", texture(300, 200), **options)
    file = identify(tmp_path / "a.svs")
    direct, reference = source_of(file), OpenSlideSource(file)
    assert isinstance(direct, DirectSource)
    assert direct.facts.scanner == "aperio SS1"
    for window in (Window(-9, 5, 320, 200), Window(3.3, 7.7, 90, 60, 2.2), Window(8, 4, 70, 50, 4)):
        assert np.array_equal(_read_window(direct, window), _read_window(reference, window))


def test_real_files(public_data):
    folder = public_data / "formats" / "wsi"
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        slide = open_slide(folder / name)
        assert slide.path.suffix in SLIDE_SUFFIXES
        assert slide.properties.get("openslide.vendor") == expected.get("vendor")
        stated = float(expected.get("mpp_x") or expected.get("ome_physical_size_x", [0])[0])
        assert slide.mpp == (pytest.approx(stated) if 0 < stated < 1 else None)
        x, y = slide.width // 2, slide.height // 2
        if "vendor" in expected:
            assert [slide.width, slide.height] == expected["levels"][0]
            assert np.array_equal(slide.read(x, y, 300, 300), openslide_pixels(slide.path, x, y, 300))
        else:
            assert np.array_equal(slide.read(*slide.bounds), tifffile.imread(slide.path))


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [
        ("cmu-1-small-region.svs", 0.3, 0.5),
        ("HE_example.tif", 0.7, 0.85),
        ("tcga-cr-7395-01a-01-ts1.svs", 0.6, 0.7),
    ],
)
def test_tissue_share_of_real_slides(public_data, name, least, most):
    assert least < find_tissue(open_slide(public_data / "formats" / "wsi" / name)).mask.mean() < most


def test_the_best_level_is_read(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for value, side in ((10, 403), (20, 100), (30, 25)):
            writer.write(
                np.full((side, side, 3), value, np.uint8), tile=(64, 64), subfiletype=int(value > 10)
            )
        writer.write(np.zeros((12, 12, 3), np.uint8), tile=(64, 64), description="label")
    slide = open_slide(tmp_path / "a.tif")
    reads = [slide.read_window(Window(0, 0, 1, 1, step))[0, 0, 0] for step in (0.5, 3.8, 3.99, 4, 15, 16, 99)]
    assert reads == [10, 10, 20, 20, 20, 30, 30]
    assert [level.downsample_x for level in source_of(identify(slide.path)).facts.levels] == [1, 4, 16]


def test_the_bounded_slide_has_a_fractional_level(tmp_path):
    bounds = write_bounded_slide(tmp_path / "a.scn", texture(200, 100))
    with openslide.OpenSlide(tmp_path / "a.scn") as handle:
        assert handle.level_downsamples == (1, 2.5)
        assert handle.properties["openslide.bounds-x"] == "300"
    read = open_slide(tmp_path / "a.scn").read_window(bounds.window(2.5))
    assert np.abs(read - shrunk(texture(200, 100), 2.5).astype(int)).mean() < 4


def test_a_dicom_slide_lists_its_own_series(tmp_path):
    rgb = texture(200, 200)
    write_dicom(tmp_path / "large.dcm", rgb)
    write_dicom(tmp_path / "small.dcm", shrunk(rgb, 2), mpp=1, original=False)
    write_dicom(tmp_path / "other.dcm", rgb, series="1.2.4")
    (tmp_path / "notes.txt").write_text("scanned twice")
    slide = open_slide(tmp_path / "small.dcm")
    assert [path.name for path in slide.files] == ["large.dcm", "small.dcm"]
    assert (slide.width, slide.mpp) == (200, 0.5)


def test_mirax(tmp_path):
    rgb = texture(300, 200)
    write_mirax(tmp_path / "a.mrxs", rgb)
    slide = open_slide(tmp_path / "a.mrxs")
    assert (slide.bounds, slide.mpp) == ((100, 100, 300, 200), 0.5)
    assert {path.name for path in slide.files} == {"a.mrxs", "Slidedat.ini", "Index.dat", "Data0000.dat"}
    assert np.array_equal(
        slide.read(0, 0, 400, 300), np.pad(rgb, ((100, 0), (100, 0), (0, 0)), constant_values=255)
    )


def test_truncated_mirax_data(tmp_path):
    write_mirax(tmp_path / "a.mrxs", texture(300, 200))
    data = tmp_path / "a" / "Data0000.dat"
    data.write_bytes(data.read_bytes()[:-5000])
    with pytest.raises(UserError, match="truncated or corrupt"):
        open_slide(tmp_path / "a.mrxs").thumbnail(50)


def test_a_mirax_preview_is_not_the_slide(tmp_path):
    Image.fromarray(texture(50, 50)).save(tmp_path / "a.mrxs", "JPEG")
    with pytest.raises(UserError, match=r"Slidedat\.ini"):
        open_slide(tmp_path / "a.mrxs")


def test_open_files_are_bounded(tmp_path):
    write_bounded_slide(tmp_path / "a.scn", texture(50, 50))
    slides = []
    for number in range(3 * formats.MOST_OPEN):
        (tmp_path / f"{number}.scn").write_bytes((tmp_path / "a.scn").read_bytes())
        slides.append(open_slide(tmp_path / f"{number}.scn"))
    assert all(np.array_equal(slide.read(*slide.bounds), texture(50, 50)) for slide in slides)
    assert sum(str(tmp_path) in one.path for one in psutil.Process().open_files()) <= formats.MOST_OPEN


def test_a_plain_image_is_decoded_once_and_never_served_stale(tmp_path, monkeypatch):
    decoded, decode = [], Picture._decode
    monkeypatch.setattr(Picture, "_decode", lambda picture: decoded.append(1) or decode(picture))
    Image.fromarray(texture(50, 50)).save(tmp_path / "a.png")
    slide = open_slide(tmp_path / "a.png")
    assert not decoded
    slide.read(0, 0, 9, 9)
    slide.read(9, 9, 9, 9)
    assert len(decoded) == 1
    Image.new("RGB", (50, 50), "red").save(tmp_path / "a.png")
    assert open_slide(tmp_path / "a.png").read(0, 0, 1, 1).tolist() == [[[255, 0, 0]]]


def test_the_cache_drops_the_least_recently_used():
    made, kept = [], formats.Cache(3, lambda _: 1)
    for key in "abcadab":
        kept.get(key, lambda key=key: made.append(key))
    assert "".join(made) == "abcdb"
