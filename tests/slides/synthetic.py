"""Synthetic slides in scanners' formats, for any test that needs real geometry."""

import struct

import cv2
import numpy as np
import tifffile

from lobule.frame import Box, Window

LEICA = """<?xml version="1.0"?>
<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection sizeX="{slide_width}" sizeY="{slide_height}"><image>
<pixels>{dimensions}</pixels>
<view sizeX="{width}" sizeY="{height}" offsetX="{x}" offsetY="{y}"/>
<device model="Synthetic"/>
<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
<illuminationSettings><illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings>
</image></collection></scn>"""

MIRAX = """[GENERAL]
SLIDE_ID=synthetic
SLIDE_VERSION=1.9
IMAGENUMBER_X={across}
IMAGENUMBER_Y={down}
OBJECTIVE_MAGNIFICATION=20
[HIERARCHICAL]
INDEXFILE=Index.dat
HIER_COUNT=1
HIER_0_NAME=Slide zoom level
HIER_0_COUNT=1
HIER_0_VAL_0_SECTION=LEVEL
NONHIER_COUNT=1
NONHIER_0_NAME=Unused
NONHIER_0_COUNT=1
[DATAFILE]
FILE_COUNT=1
FILE_0=Data0000.dat
[LEVEL]
IMAGE_CONCAT_FACTOR=0
IMAGE_FORMAT=PNG
IMAGE_FILL_COLOR_BGR=0
OVERLAP_X=0
OVERLAP_Y=0
DIGITIZER_WIDTH={tile}
DIGITIZER_HEIGHT={tile}
MICROMETER_PER_PIXEL_X={mpp}
MICROMETER_PER_PIXEL_Y={mpp}
"""


def texture(width, height, seed=0, grain=8):
    """Smooth random colour, never white."""
    coarse = np.random.default_rng(seed).integers(
        20, 220, (height // grain + 2, width // grain + 2, 3), np.uint8
    )
    return cv2.resize(coarse, None, fx=grain, fy=grain)[:height, :width].copy()


def shrunk(rgb, downsample):
    size = (round(rgb.shape[1] / downsample), round(rgb.shape[0] / downsample))
    return cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)


def write_bounded_slide(path, rgb, *, origin=(300, 200), mpp=0.5, downsamples=(1, 2.5), margin=100):
    """A lossless Leica SCN whose scanned area is `rgb`, with its corner at `origin`. Returns the bounds.

    OpenSlide places the area on whole pixels of each level, so the origin, the margin and the sides of
    `rgb` must be multiples of every downsample: of 5, by default.
    """
    bounds = Box(*origin, rgb.shape[1], rgb.shape[0])
    assert all((length / step).is_integer() for length in (*bounds, margin) for step in downsamples)
    levels = [shrunk(rgb, step) for step in downsamples]
    lengths = bounds._asdict() | {
        "slide_width": bounds.corners[2] + margin,
        "slide_height": bounds.corners[3] + margin,
    }
    description = LEICA.format(
        dimensions="".join(
            f'<dimension sizeX="{level.shape[1]}" sizeY="{level.shape[0]}" r="{number}" ifd="{number}"/>'
            for number, level in enumerate(levels)
        ),
        **{name: length * round(mpp * 1000) for name, length in lengths.items()},  # nanometres
    )
    _write_levels(path, levels, description, resolution=(1e4 / mpp,) * 2, resolutionunit="centimeter")
    return bounds


def write_svs(path, rgb, *, mpp=0.5, downsamples=(1, 4), **options):
    """An Aperio slide, with a pure green label and macro photograph of the slide's own shape."""
    description = "Aperio Image Library\r\nsynthetic|AppMag = 20|ScanScope ID = SS1" + (
        f"|MPP = {mpp}" if mpp else ""
    )
    _write_levels(path, [shrunk(rgb, step) for step in downsamples], description, **options)
    photograph = np.full_like(shrunk(rgb, 8), (0, 255, 0))
    for name, kind in (("label", 1), ("macro", 9)):
        description = f"Aperio Image Library\r\n{name} 1x1"
        tifffile.imwrite(
            path, photograph, append="force", description=description, subfiletype=kind, metadata=None
        )


def write_ome(path, rgb, *, size=(500, 500), unit="nm"):
    sizes = {
        "PhysicalSizeX": size[0],
        "PhysicalSizeY": size[1],
        "PhysicalSizeXUnit": unit,
        "PhysicalSizeYUnit": unit,
    }
    with tifffile.TiffWriter(path, ome=True) as writer:
        writer.write(np.full((40, 40, 3), (0, 255, 0), np.uint8), metadata={"Name": "label"})
        writer.write(rgb, tile=(64, 64), subifds=1, metadata=sizes)
        writer.write(shrunk(rgb, 4), tile=(64, 64), subfiletype=1)


def write_dicom(path, rgb, *, series="1.2.3", mpp=0.5, original=True, tile=100):
    """One level of a DICOM slide, whose sides are multiples of `tile`."""
    from pydicom import Dataset, uid

    height, width = rgb.shape[:2]
    frames = (
        rgb.reshape(height // tile, tile, width // tile, tile, 3).swapaxes(1, 2).reshape(-1, tile, tile, 3)
    )
    level, measures, shared = Dataset(), Dataset(), Dataset()
    level.set_pixel_data(frames, "RGB", 8)
    measures.PixelSpacing = [mpp / 1000] * 2
    shared.PixelMeasuresSequence = [measures]
    level.SharedFunctionalGroupsSequence = [shared]
    level.SOPClassUID, level.SeriesInstanceUID = uid.VLWholeSlideMicroscopyImageStorage, series
    level.ImageType = (
        ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]
        if original
        else ["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED"]
    )
    level.DimensionOrganizationType = "TILED_FULL"
    level.TotalPixelMatrixColumns, level.TotalPixelMatrixRows = width, height
    level.save_as(path, enforce_file_format=True)


def write_mirax(path, rgb, *, mpp=0.5, tile=100):
    """One level: an unscanned row and column of tiles, then `rgb`, whose sides are multiples of `tile`."""
    across, down = rgb.shape[1] // tile + 1, rgb.shape[0] // tile + 1
    data, entries = b"", []
    for x, y, _ in Window(0, 0, rgb.shape[1], rgb.shape[0]).blocks(tile):
        png = cv2.imencode(".png", rgb[y : y + tile, x : x + tile, ::-1])[1].tobytes()
        entries += [(y // tile + 1) * across + x // tile + 1, len(data), len(png), 0]
        data += png
    header = b"01.02synthetic"
    # Two roots, the table of levels, the level's empty first page, and its page of tiles.
    start = len(header)
    index = [start + 8, 0, start + 12, 0, start + 20, len(entries) // 4, 0, *entries]
    folder = path.with_suffix("")
    folder.mkdir()
    (folder / "Slidedat.ini").write_text(MIRAX.format(across=across, down=down, tile=tile, mpp=mpp))
    (folder / "Index.dat").write_bytes(header + struct.pack(f"<{len(index)}i", *index))
    (folder / "Data0000.dat").write_bytes(data)
    path.write_bytes(cv2.imencode(".jpg", shrunk(rgb, 10))[1].tobytes())


def _write_levels(path, levels, description, **options):
    options = {"compression": "lzw", "tile": (64, 64), **options}
    with tifffile.TiffWriter(path) as writer:
        for level in levels:
            writer.write(level, description=description, metadata=None, **options)
