"""What a reader is given: one file, its slide, and a place to say what it left out."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal
from xml.etree.ElementTree import Element, ParseError

import numpy as np
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from lobule.annotations.geometry import vertex_array
from lobule.annotations.table import MaskCover
from lobule.errors import UserError, listed
from lobule.slides import Slide

MOST_SHAPES = 5_000_000
MOST_NESTING = 64
MOST_XML_BYTES = 256 * 2**20


@dataclass
class Source:
    """One annotation file while it is read. Its reader fills in the fields after `masks` where it knows them."""

    path: Path
    slide: Slide | None = None
    masks: str = "auto"
    cover: MaskCover | None = None
    """The area that the format marks as reviewed."""
    black_and_white: bool = False
    """Whether it is a mask that viewers show in black and white."""
    corrected: bool = False
    """Whether a person has edited the file's predictions."""
    canvas: tuple[int, int] | None = None
    """The width and height of the picture that the shapes were drawn on, which is stretched over the image."""
    orientation: int = 1
    """A mask's own EXIF orientation."""
    frame: Literal["stored", "shown"] | None = None
    """Whether the tool drew on the image's stored pixels, or on the image as its EXIF orientation shows it."""
    _notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.path}: {problem}")

    def note(self, what: str, *ids: object) -> None:
        """Notes with the same words are merged into one that counts and lists their shapes."""
        self._notes[what].extend(map(str, ids))

    @property
    def notes(self) -> list[str]:
        return [
            f"{self.path.name}: {what}" + (f" ({len(ids)}): {listed(ids, 5)}" if ids else "")
            for what, ids in self._notes.items()
        ]

    def limit_shapes(self, count: int) -> None:
        if count > MOST_SHAPES:
            raise self.error(f"more than {MOST_SHAPES:,} shapes, which is the limit. Export fewer.")

    def limit_nesting(self, depth: int) -> None:
        if depth > MOST_NESTING:
            raise self.error(f"nested more than {MOST_NESTING} deep, which no annotation tool writes.")

    @cached_property
    def xml(self) -> Element:
        """The root element, parsed once for all the readers that share a suffix."""
        if self.path.stat().st_size > MOST_XML_BYTES:
            raise self.error(
                f"over the limit of {MOST_XML_BYTES >> 20} MB for XML. Split it, or use GeoJSON."
            )
        depth = 0
        try:
            with self.path.open("rb") as stream:
                for event, element in iterparse(stream, events=("start", "end")):
                    depth += 1 if event == "start" else -1
                    self.limit_nesting(depth)
                    root = element
        except DefusedXmlException:
            raise self.error(
                "it declares XML entities, which are refused as unsafe. Export it again."
            ) from None
        except (ParseError, LookupError, ValueError) as problem:
            raise self.error(f"broken XML ({problem}). Copy or export it again.") from None
        return root

    def vertices(self, pairs: Iterable[tuple[str | None, str | None]], where: str) -> np.ndarray:
        """Coordinates from XML text, in which some locales write decimal commas."""
        try:
            return vertex_array([[float((text or "").replace(",", ".")) for text in pair] for pair in pairs])
        except ValueError as problem:
            raise self.error(f"{where} has a bad coordinate ({problem}). Correct or redraw it.") from None
