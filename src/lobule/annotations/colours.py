"""Names for the colours of masks. A name depends on the colour alone, so it holds across a cohort."""

import re

import numpy as np

NAMED = {
    "black": 0x000000,
    "white": 0xFFFFFF,
    "grey": 0x808080,
    "red": 0xFF0000,
    "green": 0x00FF00,
    "blue": 0x0000FF,
    "yellow": 0xFFFF00,
    "cyan": 0x00FFFF,
    "magenta": 0xFF00FF,
    "orange": 0xFFA500,
    "purple": 0x800080,
    "teal": 0x008080,
    "navy": 0x000080,
    "olive": 0x808000,
    "brown": 0x8B4513,
    "pink": 0xFFC0CB,
}
_NAME_OF = {colour: name for name, colour in NAMED.items()}


def packed(rgb: np.ndarray) -> np.ndarray:
    """(..., 3) bytes to 0xRRGGBB."""
    wide = rgb.astype(np.int32)
    return wide[..., 0] << 16 | wide[..., 1] << 8 | wide[..., 2]


def unpacked(colours: np.ndarray | int) -> np.ndarray:
    return np.asarray(colours)[..., None] >> np.array([16, 8, 0]) & 255


def exact_name(colour: int) -> str:
    return _NAME_OF.get(colour, f"#{colour:06x}")


def nearest_name(colour: int) -> str:
    """For lossy files, in which one colour's exact value differs from file to file."""
    # Dark green would otherwise be as near to black, teal and olive as to green.
    anchors = [*NAMED.items(), ("green", 0x008000)]
    return min(anchors, key=lambda anchor: np.linalg.norm(unpacked(anchor[1]) - unpacked(colour)))[0]


def is_colour_name(label: str) -> bool:
    return label in NAMED or re.fullmatch("#[0-9a-f]{6}", label) is not None
