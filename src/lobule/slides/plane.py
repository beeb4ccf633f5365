"""Stored samples in tiles, and their conversion to 8-bit sRGB on white."""

import io
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageCms

from lobule.errors import UserError

Place = tuple[slice, slice]

SAMPLED_TILES = 64


class Plane(ABC):
    """One level of an image as its file stores it, cut into tiles. Strips are wide tiles, and a PNG is one tile."""

    width: int
    height: int
    tile_width: int
    tile_height: int
    channels: int
    dtype: np.dtype
    bits: int
    lossy: bool
    model: str  # "rgb", "grey", "inverted", "palette", or the name of one that isn't shown as colour
    alpha: str | None  # "straight" or "premultiplied", in the channel after the colours
    palette: np.ndarray | None  # uint8 RGBA, a row per index
    profile: bytes | None

    @abstractmethod
    def tile(self, column: int, row: int, shared: bool) -> np.ndarray | None:
        """Samples as (height, width, channels), not to be modified; None if the tile is missing.

        `shared` says that this read uses only part of the tile, so a neighbour may want the rest.
        """

    def pieces(self, x: int, y: int, width: int, height: int) -> Iterator[tuple[Place, np.ndarray | None]]:
        """Yield each tile's share of a rectangle, and its place there. Nothing outside the plane."""
        columns = list(spans(x, width, self.tile_width, self.width))
        for row, down, tile_rows in spans(y, height, self.tile_height, self.height):
            for column, across, tile_columns in columns:
                used = (down.stop - down.start) * (across.stop - across.start)
                tile = self.tile(column, row, shared=used < self.tile_width * self.tile_height)
                yield (down, across), None if tile is None else tile[tile_rows, tile_columns]


class ChannelStack(Plane):
    """Planes of one channel each, read as one. `model` says what they make together."""

    def __init__(self, planes: Sequence[Plane], model: str) -> None:
        self._planes, first = planes, planes[0]
        self.width, self.height, self.channels = first.width, first.height, len(planes)
        self.tile_width, self.tile_height = first.tile_width, first.tile_height
        self.dtype, self.bits, self.lossy, self.profile = first.dtype, first.bits, first.lossy, first.profile
        self.model, self.alpha, self.palette = model, None, None

    def tile(self, column: int, row: int, shared: bool) -> np.ndarray | None:
        tiles = [plane.tile(column, row, shared) for plane in self._planes]
        present = next((tile for tile in tiles if tile is not None), None)
        if present is None:
            return None
        return np.dstack([np.zeros_like(present) if tile is None else tile for tile in tiles])


def spans(start: int, length: int, tile: int, limit: int) -> Iterator[tuple[int, slice, slice]]:
    """Along one axis: each tile's number, its overlap within the request, and within the tile."""
    position, end = max(start, 0), min(start + length, limit)
    while position < end:
        number, inset = divmod(position, tile)
        count = min(tile - inset, end - position)
        yield number, slice(position - start, position - start + count), slice(inset, inset + count)
        position += count


# From stored samples to 8-bit RGB on white, and from a scanner's colours to sRGB.


def check_showable(plane: Plane, path: Path) -> None:
    """Refuse a plane that has no plain reading as RGB, such as one of floats or of many channels."""
    if plane.dtype.kind != "u" or plane.bits > 16:
        problem = f"holds {plane.dtype} samples, which have no fixed white"
    elif plane.model not in ("rgb", "grey", "inverted", "palette"):
        problem = f"is stored as {plane.model}"
    elif plane.model != "rgb" and plane.channels > 1 + bool(plane.alpha):
        problem = f"has {plane.channels} channels that are not marked as RGB"
    else:
        return
    raise UserError(f"{path} {problem}. Export it as 8-bit or 16-bit RGB.")


def white_level(plane: Plane, path: Path, stated_bits: int | None = None) -> int:
    """The stored value of pure white. Many cameras save 12 bits in 16, and few files say so.

    A brightfield image always has samples near white, so the highest one tells 12 bits from 16. Other depths
    are refused, since a dark 12-bit image would pass for one and be scaled unlike the rest of its cohort.
    """
    if plane.bits != 16 or plane.palette is not None:
        return 2**plane.bits - 1
    peak = _highest_sample(plane)
    if stated_bits and peak.bit_length() <= stated_bits < 16:
        return 2**stated_bits - 1
    if peak == 0 or peak.bit_length() > 14:
        return 2**16 - 1
    if peak.bit_length() == 12:
        return 2**12 - 1
    raise UserError(
        f"{path} stores 16 bits per sample, but its highest value is {peak:,} of 65,535. It may hold 8 to 14 bits "
        "of data or be underexposed, so its white is unknown. Export it as 8-bit RGB."
    )


def _highest_sample(plane: Plane) -> int:
    """The highest colour value in a sample of tiles from across the plane."""
    across, down = math.ceil(plane.width / plane.tile_width), math.ceil(plane.height / plane.tile_height)
    chosen = np.random.default_rng(0).choice(across * down, min(across * down, SAMPLED_TILES), replace=False)
    tiles = (plane.tile(index % across, index // across, shared=True) for index in chosen.tolist())
    colours = 3 if plane.model == "rgb" else 1
    return max((int(tile[..., :colours].max()) for tile in tiles if tile is not None), default=0)


def to_rgb(samples: np.ndarray, plane: Plane, white: int) -> np.ndarray:
    """Stored samples as 8-bit RGB, with `white` as 255."""
    if plane.palette is not None:
        return on_white(plane.palette.take(samples[..., 0], axis=0, mode="clip"))
    if samples.dtype != np.uint8 or white != 255:
        samples = np.rint(samples * np.float32(255 / white)).clip(max=255).astype(np.uint8)
    if plane.model != "rgb":
        grey = 255 - samples[..., 0] if plane.model == "inverted" else samples[..., 0]
        samples = np.dstack([grey, grey, grey, samples[..., 1:]])
    if plane.alpha:
        return on_white(samples[..., :4], premultiplied=plane.alpha == "premultiplied")
    return samples[..., :3]


def on_white(rgba: np.ndarray, *, premultiplied: bool = False) -> np.ndarray:
    """Lay RGBA over a white background, giving RGB."""
    rgb, opacity = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), rgba[..., 3]
    if opacity.min() == 255:
        return rgb
    opacity = cv2.cvtColor(opacity, cv2.COLOR_GRAY2RGB)
    return cv2.add(
        rgb if premultiplied else cv2.multiply(rgb, opacity, scale=1 / 255), cv2.bitwise_not(opacity)
    )


def srgb_transform(profile: bytes | None, path: Path) -> ImageCms.ImageCmsTransform | None:
    """The conversion from an ICC profile's colours to sRGB, or None if there is no RGB profile."""
    if not profile:
        return None
    try:
        scanner = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if scanner.profile.xcolor_space.strip() != "RGB":
            return None
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(scanner))
        return ImageCms.buildTransform(scanner, ImageCms.createProfile("sRGB"), "RGB", "RGB", intent)
    except (OSError, ValueError, ImageCms.PyCMSError) as error:
        raise UserError(f"{path} has an unreadable ICC profile: {error}. Read it with icc=false.") from error


def to_srgb(rgb: np.ndarray, transform: ImageCms.ImageCmsTransform) -> np.ndarray:
    """Apply an `srgb_transform`. Pure white, which is what unscanned areas are, stays white."""
    converted = np.array(transform.apply(Image.fromarray(rgb)))
    converted[cv2.inRange(rgb, (255, 255, 255), (255, 255, 255)) > 0] = 255  # Unscanned stays white.
    return converted
