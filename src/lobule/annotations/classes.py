"""From the labels in files to the classes of a model."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lobule.annotations.colours import is_colour_name
from lobule.annotations.labels import FOREGROUND, is_region, label_key
from lobule.errors import UserError, listed

IGNORE = 255
SKIP = -1
FORMAT_VERSION = 1
_RESERVED = {"background": 0, "ignore": IGNORE, "ignore*": IGNORE, "skip": SKIP}


@dataclass(frozen=True)
class ClassMap:
    """`names[i]` has index i + 1, and background has 0. `targets` maps other labels, by their keys."""

    names: tuple[str, ...]
    targets: Mapping[str, str]

    @classmethod
    def build(cls, spec: Mapping[Any, Any] | Iterable[Any] | None, found: Iterable[str] = ()) -> "ClassMap":
        """`spec` is a list of classes, a dict from label to target, or None for a class per found label."""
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
        """What `build` makes this map from."""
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
        targets = dict(sorted(self.targets.items()))
        return {"version": FORMAT_VERSION, "names": list(self.names), "targets": targets}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "ClassMap":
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
    """Puts 2 before 10, and picks the same spelling whatever order the files came in."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), label_key(label)), label.strip()


def _mask_kind(label: str) -> str | None:
    if label == FOREGROUND:
        return "binary or instance"
    return "index" if label.isdecimal() else "colour" if is_colour_name(label) else None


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
