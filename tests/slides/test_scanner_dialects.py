"""Synthetic files in the layouts that particular scanners, cameras and converters write."""

import imagecodecs
import numpy as np
import pytest
import tifffile

from lobule.errors import UserError
from lobule.frame import Window
from lobule.slides import open_raster, open_slide
from tests.slides.synthetic import shrunk, texture, write_dicom

RGB = texture(256, 192)


def padded_levels(width, height, downsamples, tile=32):
    """A dark square centred on (240, 128), in levels that are padded with white to whole tiles."""
    rgb = np.full((height, width, 3), 255, np.uint8)
    rgb[112:144, 224:256] = 0
    levels = [shrunk(rgb, downsample) for downsample in downsamples]
    return [
        np.pad(level, [*((0, -side % tile) for side in level.shape[:2]), (0, 0)], constant_values=255)
        for level in levels
    ]


def centre_of_square(slide, downsample):
    darkness = 255.0 - slide.read_window(slide.bounds.window(downsample))[..., 0]
    y, x = (np.indices(darkness.shape) + 0.5) * downsample
    return np.average(x, weights=darkness), np.average(y, weights=darkness)


@pytest.mark.parametrize(
    ("size", "spacings"),
    [
        ((272, 160), (0.25, 0.5, 1)),
        ((272, 272), (0.252, 0.504, 1.007)),
        ((512, 256), (0.25, 0.25, 0.25)),
    ],
    ids=["padded", "rounded", "copied from level 0"],
)
def test_dicom_levels_are_placed_by_their_pixel_spacing(tmp_path, size, spacings):
    for number, (level, mpp) in enumerate(zip(padded_levels(*size, (1, 2, 4)), spacings, strict=True)):
        write_dicom(tmp_path / f"{number}.dcm", level, mpp=mpp, original=not number, tile=32)
    write_dicom(tmp_path / "other.dcm", level, series="1.2.4", mpp=0.9, tile=32)
    slide = open_slide(tmp_path / "1.dcm")
    for downsample in (1, 1.8, 2, 3, 4, 8):
        assert centre_of_square(slide, downsample) == pytest.approx((240, 128), abs=0.6)


@pytest.mark.parametrize(
    ("size", "downsamples", "tagged"),
    [
        ((272, 272), (1, 2, 4), False),
        ((272, 160), (1, 2, 4, 8), False),
        ((592, 592), (1, 4, 16), False),
        ((264, 264), (1, 3), True),
        ((304, 304), (1, 4), False),
    ],
)
def test_padded_tiff_levels_keep_their_place(tmp_path, size, downsamples, tagged):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for level, downsample in zip(padded_levels(*size, downsamples), downsamples, strict=True):
            resolution = (4e4 / downsample,) * 2 if tagged else None
            writer.write(level, tile=(32, 32), resolution=resolution, metadata=None)
    for downsample in downsamples:
        found = centre_of_square(open_slide(tmp_path / "a.tif"), downsample)
        assert found == pytest.approx((240, 128), abs=0.6)


def write_planes(path, rgb, **channels):
    metadata = {"axes": "CYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "Channel": channels}
    layout = {"photometric": "minisblack", "tile": (64, 64)}
    with tifffile.TiffWriter(path, ome=True) as writer:
        writer.write(np.moveaxis(rgb, 2, 0), subifds=1, metadata=metadata, **layout)
        writer.write(np.moveaxis(rgb[::4, ::4], 2, 0), subfiletype=1, **layout)


@pytest.mark.parametrize(
    ("names", "order"),
    [
        (None, [0, 1, 2]),
        (["Channel 0", "Channel 1", "Channel 2"], [0, 1, 2]),
        (["TL Brightfield"] * 3, [0, 1, 2]),
        (["Blue", "Red", "Green"], [2, 0, 1]),
    ],
)
def test_an_ome_tiff_with_a_plane_per_colour(tmp_path, names, order):
    write_planes(tmp_path / "a.ome.tif", RGB[..., order], **({"Name": names} if names else {}))
    slide = open_slide(tmp_path / "a.ome.tif")
    assert (slide.width, slide.height, slide.mpp) == (256, 192, 0.5)
    assert np.array_equal(slide.read(0, 0, 256, 192), RGB)
    assert np.array_equal(slide.read_window(Window(0, 0, 64, 48, 4)), RGB[::4, ::4])


@pytest.mark.parametrize(
    "channels", [{"Name": ["DAPI", "FITC", "Cy5"]}, {"EmissionWavelength": [461, 519, 670]}]
)
def test_three_channels_of_fluorescence_are_not_rgb(tmp_path, channels):
    write_planes(tmp_path / "a.ome.tif", RGB, **channels)
    with pytest.raises(UserError, match="not the red, green and blue"):
        open_slide(tmp_path / "a.ome.tif")
    with pytest.raises(UserError, match="stack of 3"):
        open_raster(tmp_path / "a.ome.tif")


@pytest.mark.parametrize("axes", ["ZYX", "TYX"])
def test_three_depths_or_times_are_not_rgb(tmp_path, axes):
    planes = np.moveaxis(RGB, 2, 0)
    tifffile.imwrite(tmp_path / "a.ome.tif", planes, photometric="minisblack", metadata={"axes": axes})
    with pytest.raises(UserError, match="stack of 3"):
        open_slide(tmp_path / "a.ome.tif")


@pytest.mark.parametrize(
    ("description", "mpp"),
    [
        ("Motic V1.0.0 256x192|AppMag = 40|MPP = 0.26", 0.26),
        (
            "Motic V1.0.0 256x192 [0,0 256x192] [64x64] JPEG/RGB Q = 75|AppMag = 40|MPP = 0,257290|Barcode=",
            0.25729,
        ),
        ("Motic V1.0.0 1024x768|AppMag = 40|MPP = 0.26", None),
        ("Motic V1.0.0 256x192|AppMag = 40", None),
    ],
)
def test_a_pixel_size_in_the_description(tmp_path, description, mpp):
    tifffile.imwrite(
        tmp_path / "a.svs", RGB, tile=(64, 64), description=description, resolution=(96, 96), metadata=None
    )
    assert open_slide(tmp_path / "a.svs").mpp == mpp


def in_16_bits(rgb, bits):
    return np.rint(rgb * ((2**bits - 1) / 255)).astype(np.uint16)


@pytest.mark.parametrize("bits", [12, 16])
def test_fewer_bits_stored_in_16_give_the_same_picture(tmp_path, bits):
    rgb = RGB.copy()
    rgb[:64, :64] //= 8  # A dark tile must be scaled like the rest.
    tifffile.imwrite(tmp_path / "a.tif", in_16_bits(rgb, bits), tile=(64, 64))
    opaque = np.full((192, 256), 65_535, np.uint16)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(np.dstack([in_16_bits(rgb, bits), opaque])))
    for name in ("a.tif", "a.png"):
        assert np.array_equal(open_slide(tmp_path / name).read(0, 0, 64, 64), rgb[:64, :64])
        assert np.array_equal(open_slide(tmp_path / name).read(0, 0, 256, 192), rgb)


@pytest.mark.parametrize(("bits", "rgb"), [(12, RGB // 2), (12, RGB // 4), (8, RGB), (14, RGB)])
def test_an_unclear_depth_is_refused_unless_the_file_states_it(tmp_path, bits, rgb):
    samples = in_16_bits(rgb, bits)
    tifffile.imwrite(tmp_path / "a.tif", samples)
    with pytest.raises(UserError, match=r"a\.tif stores 16 bits.*8 to 14 bits"):
        open_slide(tmp_path / "a.tif")
    tifffile.imwrite(tmp_path / "b.ome.tif", samples, metadata={"SignificantBits": bits})
    tifffile.imwrite(tmp_path / "c.tif", samples, extratags=[(281, "H", 3, (2**bits - 1,) * 3)])
    for name in ("b.ome.tif", "c.tif"):
        assert np.array_equal(open_slide(tmp_path / name).read(0, 0, 256, 192), rgb)
