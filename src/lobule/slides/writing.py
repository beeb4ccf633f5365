"""Writing tiled TIFFs: lossless maps, and JPEG pyramids."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import cv2
import imagecodecs
import numpy as np
import tifffile

from lobule.files import written_aside
from lobule.frame import Window

CLASSIC_TIFF_BYTES = 2**31


def write_tiled(
    path: Path,
    tiles: Iterable[np.ndarray | None],
    width: int,
    height: int,
    channels: int,
    tile: int,
    mpp: float | None,
) -> None:
    """Stream uint8 tiles, row by row, into a lossless TIFF. None is empty; `tile` is a multiple of 16."""

    def encoded() -> Iterator[bytes]:
        for (column, row, block), samples in zip(
            Window(0, 0, width, height).blocks(tile), tiles, strict=True
        ):
            if samples is None:
                yield b""
                continue
            samples = np.atleast_3d(samples)[: block.height, : block.width]
            if samples.dtype != np.uint8 or samples.shape != (block.height, block.width, channels):
                raise ValueError(f"the tile at ({column}, {row}) is {samples.dtype} {samples.shape}")
            padded = np.pad(samples, ((0, tile - block.height), (0, tile - block.width), (0, 0)))
            yield bytes(imagecodecs.deflate_encode(padded.tobytes(), level=3))

    stream = encoded()
    with written_aside(Path(path)) as aside:
        tifffile.imwrite(
            aside,
            chain(stream),  # Given the generator itself, tifffile would close it.
            shape=(height, width, channels) if channels > 1 else (height, width),
            dtype=np.uint8,
            bigtiff=width * height * channels > CLASSIC_TIFF_BYTES,
            photometric="minisblack",
            planarconfig="contig" if channels > 1 else None,
            extrasamples=["unspecified"] * (channels - 1),
            compression="zlib",
            **_layout(tile, mpp),
        )
        next(stream, None)  # Lets the producer finish, and raises if it has tiles left over.


def write_pyramid(
    path: Path,
    rgb: np.ndarray,
    mpp: float | None,
    *,
    tile: int = 256,
    quality: int = 90,
    downsamples: Sequence[float] = (1, 4, 16),
) -> None:
    """Write uint8 RGB as a JPEG pyramid. The same input gives the same bytes."""
    with (
        written_aside(Path(path)) as aside,
        tifffile.TiffWriter(aside, bigtiff=rgb.nbytes > CLASSIC_TIFF_BYTES) as writer,
    ):
        for downsample in sorted({1, *downsamples}):
            if downsample > min(rgb.shape[:2]):
                break
            writer.write(
                _shrunk(rgb, downsample),
                photometric="rgb",
                compression="jpeg",
                compressionargs={"level": quality},
                subfiletype=int(downsample > 1),
                **_layout(tile, mpp and mpp * downsample),
            )


def _shrunk(rgb: np.ndarray, downsample: float) -> np.ndarray:
    height, width = (int(side / downsample) for side in rgb.shape[:2])
    if downsample == int(downsample):  # As scanners do, drop the rows and columns that are left over.
        rgb = rgb[: height * int(downsample), : width * int(downsample)]
    return rgb if downsample == 1 else cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA)


def _layout(tile: int, mpp: float | None) -> dict[str, Any]:
    scale = {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "centimeter"} if mpp else {}
    return {"tile": (tile, tile), "metadata": None, "software": "Lobule", "maxworkers": 1, **scale}
