"""From the labels and colours in files to a model's classes."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lobule.errors import UserError, listed

IGNORE = 255  # the class index of pixels and objects that are neither trained on nor scored
SKIP = -1  # the class index of shapes that are treated as if they had not been drawn
FORMAT_VERSION = 1
_RESERVED = {"background": 0, "ignore": IGNORE, "ignore*": IGNORE, "skip": SKIP}

UNLABELLED = "unlabelled"  # the label of a shape whose file gives none
FOREGROUND = "foreground"  # the label of the objects in a binary or instance mask

# Characters that look like a line feed, a carriage return and a colon, and that QuPath accepts in a class.
_STAND_INS = {"\n": "\u240a", "\r": "\u240d", ":": "\ua789"}
_ORIGINALS = {ord(stand_in): original for original, stand_in in _STAND_INS.items()}
_REGION = re.compile(r"(?:roi|region\*?|regionofinterest)[_#-]?\d*(?::(.*))?")

NAMED_COLOURS = {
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
_NAME_OF = {colour: name for name, colour in NAMED_COLOURS.items()}


@dataclass(frozen=True)
class ClassMap:
    """The mapping from labels in annotation files to a model's class indices.

    Background has index 0, and `names[i]` has index i + 1. `targets` maps the `label_key` of any other label to a
    class name, background, ignore or skip.
    """

    names: tuple[str, ...]
    targets: Mapping[str, str]

    @classmethod
    def build(cls, spec: Mapping[Any, Any] | Iterable[Any] | None, found: Iterable[str] = ()) -> "ClassMap":
        """Make a class map from the setting `classes`.

        Args:
            spec: A list of classes, a dict from label to target, or None for a class per label in `found`.
            found: The labels that occur in the cohort.
        """
        targets: dict[str, str] = {}
        if spec is None:
            wanted = sorted(set(found), key=reading_order)
            _require_one_kind_of_mask(wanted)
        elif isinstance(spec, Mapping):
            targets = _targets(spec)
            wanted = list(targets.values())
        else:
            wanted = [_name(name, "an entry") for name in ([spec] if isinstance(spec, str | int) else spec)]
        names: dict[str, str] = {}
        for name in wanted:
            if label_key(name) not in _RESERVED and not is_region(name):
                names.setdefault(label_key(name), " ".join(name.split()))
        for key, name in names.items():
            if label_key(targets.get(key, key)) != key:
                raise UserError(
                    f"classes: '{name}' is a class, and also a label that maps to '{targets[key]}', "
                    "so predictions would be misread. Give the class another name."
                )
        if len(names) >= IGNORE:
            raise UserError(
                f"There are {len(names)} classes ({listed(names.values())}), and the limit is {IGNORE - 1}. "
                "Merge labels with classes=, or set masks=instance if the numbers are objects."
            )
        return cls(tuple(names.values()), targets)

    @cached_property
    def _indices(self) -> dict[str, int]:
        return _RESERVED | {label_key(name): index for index, name in enumerate(self.names, 1)}

    @property
    def spec(self) -> dict[str, str]:
        """The value of `classes` from which `build` makes this map again."""
        return {name: name for name in self.names} | dict(self.targets)

    def target(self, label: str) -> str:
        """What the label is renamed to, or else itself."""
        return self.targets.get(label_key(label), label)

    def index(self, label: str) -> int | None:
        """A class index, 0, IGNORE or SKIP (as for regions of interest). None if the label is unmapped."""
        target = self.target(label)
        return SKIP if is_region(target) else self._indices.get(label_key(target))

    def could_be_a_class(self, label: str) -> bool:
        """Whether a shape is one to classify: not a region of interest, and not mapped away."""
        return self.index(label) not in (0, IGNORE, SKIP)

    def unknown(self, labels: Iterable[str]) -> list[str]:
        """The labels that this class map has no entry for, sorted."""
        return sorted(label for label in set(labels) if self.index(label) is None)

    def indices(self, labels: Iterable[str], where: str = "The annotations") -> np.ndarray:
        """`index` for each label, refusing unmapped ones."""
        codes, found = pd.factorize(labels if isinstance(labels, pd.Series) else pd.Series(list(labels)))
        if unknown := self.unknown(found):
            from_masks = any(map(_mask_kind, unknown))
            hint = " If these come from masks read as the wrong kind, set masks=." if from_masks else ""
            raise UserError(
                f"{where}: no class for {listed(map(repr, unknown))}. Labels found: {listed(sorted(found))}. "
                f"Classes: {listed(self.names) or 'none'}. "
                f"In classes=, map each label to a class, background, ignore or skip.{hint}"
            )
        return np.array([self.index(label) for label in found], np.int16)[codes]

    def to_json(self) -> dict[str, Any]:
        """The map as a saved model stores it."""
        targets = dict(sorted(self.targets.items()))
        return {"version": FORMAT_VERSION, "names": list(self.names), "targets": targets}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "ClassMap":
        """Read what `to_json` gave."""
        if content.get("version") != FORMAT_VERSION:
            raise UserError(
                f"This class map has format version {content.get('version')}, and this Lobule reads "
                f"version {FORMAT_VERSION}. Use the Lobule that wrote it."
            )
        return cls(tuple(content["names"]), dict(content["targets"]))


def _name(value: Any, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise UserError(
            f"classes: {what} is {value!r}. Give a class name in quotes, background, ignore or skip."
        )
    return str(value)


def _targets(spec: Mapping[Any, Any]) -> dict[str, str]:
    targets: dict[str, str] = {}
    for label, value in spec.items():
        target = _name(value, f"the target of '{label}'")
        earlier = targets.setdefault(label_key(label), target)
        if label_key(earlier) != label_key(target):
            raise UserError(
                f"classes: '{label}' maps to both '{earlier}' and '{target}', since case and spaces "
                "don't tell labels apart. Keep one."
            )
    return targets


def reading_order(label: str) -> tuple[str, str]:
    """A sort key for labels that puts 2 before 10, and doesn't depend on the order of the files."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), label_key(label)), label.strip()


def _mask_kind(label: str) -> str | None:
    if label == FOREGROUND:
        return "binary or instance"
    return "index" if label.isdecimal() else "colour" if _is_colour_name(label) else None


def _require_one_kind_of_mask(labels: list[str]) -> None:
    """Each mask is read alone, so a cohort's labels are the first place where a disagreement can show."""
    examples = {kind: label for label in labels if (kind := _mask_kind(label))}
    if len(examples) > 1:
        kinds = listed(f"{kind} (label '{label}')" for kind, label in examples.items())
        raise UserError(
            f"The labels look like those of different kinds of mask: {kinds}. Say which kind all masks are "
            "with masks=binary, index, colour or instance, or say what each label means with classes=."
        )
    unnamed = [label for label in labels if _mask_kind(label)]
    named = [label for label in labels if not _mask_kind(label) and label_key(label) not in _RESERVED]
    if unnamed in ([FOREGROUND], ["1"]) and len(named) > 1:
        raise UserError(
            f"Some annotations give the labels {listed(named)}, and others only '{unnamed[0]}', as a lone binary "
            "mask does. If each mask's name says its class, set masks=per_class. Otherwise say what each label means "
            "with classes=."
        )


# What a label's text means before any class map is applied.


def label_key(label: object) -> str:
    """A label without case or spaces, by which labels are compared."""
    return "".join(unicodedata.normalize("NFC", str(label)).casefold().split())


def qupath_class(label: str) -> str:
    """The label as a class that QuPath can import. `label_of_class` undoes it.

    QuPath refuses a whole file over a class with a line break, or with nothing between two colons.
    """
    # Colons between names are QuPath's own way to write a subclass, and stay.
    kept = ":" if all(part.strip() for part in label.split(":")) else ""
    return "".join(letter if letter == kept else _STAND_INS.get(letter, letter) for letter in label)


def label_of_class(name: str) -> str:
    """The label that `qupath_class` wrote as this class."""
    return name if name.isascii() else name.translate(_ORIGINALS)


def is_region(label: str) -> bool:
    """Whether a label marks a region of interest, as `ROI`, `Region*` and `ROI 2: duct` do."""
    return _REGION.fullmatch(label_key(label)) is not None


def region_scope(label: str) -> list[str]:
    """The labels that a region was searched for: duct and fat for `ROI: duct, fat`, and none for `ROI`."""
    return [name.strip() for name in re.split("[,;]", label.partition(":")[2]) if name.strip()]


# The labels of colour masks. A name depends on the colour alone, so it is the same in every file of a cohort.


def packed(rgb: np.ndarray) -> np.ndarray:
    """Turn (..., 3) RGB bytes into integers 0xRRGGBB."""
    wide = rgb.astype(np.int32)
    return wide[..., 0] << 16 | wide[..., 1] << 8 | wide[..., 2]


def unpacked(colours: np.ndarray | int) -> np.ndarray:
    """Turn integers 0xRRGGBB into (..., 3) RGB values."""
    return np.asarray(colours)[..., None] >> np.array([16, 8, 0]) & 255


def exact_name(colour: int) -> str:
    """A colour's name if it is exactly one of `NAMED_COLOURS`, and otherwise `#rrggbb`."""
    return _NAME_OF.get(colour, f"#{colour:06x}")


def nearest_name(colour: int) -> str:
    """The name of the nearest named colour, for JPEG masks, whose exact values differ from file to file."""
    # Dark green would otherwise be as near to black, teal and olive as to green.
    anchors = [*NAMED_COLOURS.items(), ("green", 0x008000)]
    return min(anchors, key=lambda anchor: np.linalg.norm(unpacked(anchor[1]) - unpacked(colour)))[0]


def _is_colour_name(label: str) -> bool:
    return label in NAMED_COLOURS or re.fullmatch("#[0-9a-f]{6}", label) is not None
