"""Writing RGB images as JPEG pyramids."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile

from lobule.files import written_aside

CLASSIC_TIFF_BYTES = 2**31
SOFTWARE = "Lobule"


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
                tile=(tile, tile),
                metadata=None,
                software=SOFTWARE,
                maxworkers=1,
                **resolution_tags(mpp and mpp * downsample),
            )


def _shrunk(rgb: np.ndarray, downsample: float) -> np.ndarray:
    height, width = (int(side / downsample) for side in rgb.shape[:2])
    if downsample == int(downsample):  # As scanners do, drop the rows and columns that are left over.
        rgb = rgb[: height * int(downsample), : width * int(downsample)]
    return rgb if downsample == 1 else cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA)


def resolution_tags(mpp: float | None) -> dict[str, Any]:
    return {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "centimeter"} if mpp else {}
