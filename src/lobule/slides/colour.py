"""Stored samples to 8-bit RGB on white, and scanner colours to sRGB."""

import io
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageCms

from lobule.errors import UserError
from lobule.slides.plane import Plane


def check_showable(plane: Plane, path: Path) -> None:
    if plane.dtype.kind != "u" or plane.bits > 16:
        problem = f"holds {plane.dtype} samples, which have no fixed white"
    elif plane.model not in ("rgb", "grey", "inverted", "palette"):
        problem = f"is stored as {plane.model}"
    elif plane.model != "rgb" and plane.channels > 1 + bool(plane.alpha):
        problem = f"has {plane.channels} channels that are not marked as RGB"
    else:
        return
    raise UserError(f"{path} {problem}. Export it as 8-bit or 16-bit RGB.")


def to_rgb(samples: np.ndarray, plane: Plane) -> np.ndarray:
    if plane.palette is not None:
        return on_white(plane.palette.take(samples[..., 0], axis=0, mode="clip"))
    if plane.bits != 8:  # By the type's range, not the content's, so that all tiles agree.
        samples = np.rint(samples * np.float32(255 / (2**plane.bits - 1))).astype(np.uint8)
    if plane.model != "rgb":
        grey = 255 - samples[..., 0] if plane.model == "inverted" else samples[..., 0]
        samples = np.dstack([grey, grey, grey, samples[..., 1:]])
    if plane.alpha:
        return on_white(samples[..., :4], premultiplied=plane.alpha == "premultiplied")
    return samples[..., :3]


def on_white(rgba: np.ndarray, *, premultiplied: bool = False) -> np.ndarray:
    rgb, opacity = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), rgba[..., 3]
    if opacity.min() == 255:
        return rgb
    opacity = cv2.cvtColor(opacity, cv2.COLOR_GRAY2RGB)
    return cv2.add(
        rgb if premultiplied else cv2.multiply(rgb, opacity, scale=1 / 255), cv2.bitwise_not(opacity)
    )


def srgb_transform(profile: bytes | None, path: Path) -> ImageCms.ImageCmsTransform | None:
    """None when there is no RGB profile to convert from."""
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
    converted = np.array(transform.apply(Image.fromarray(rgb)))
    converted[cv2.inRange(rgb, (255, 255, 255), (255, 255, 255)) > 0] = 255  # Unscanned stays white.
    return converted
