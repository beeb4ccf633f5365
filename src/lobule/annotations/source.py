"""What a reader is given: one annotation file, its slide, and helpers that several formats need."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from typing import Literal, TypeVar
from xml.etree.ElementTree import Element, ParseError

import numpy as np
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from lobule.annotations.classes import label_key
from lobule.annotations.geometry import vertex_array
from lobule.annotations.table import MaskCover
from lobule.errors import UserError, listed
from lobule.slides import Slide

Parsed = TypeVar("Parsed")

MOST_SHAPES = 5_000_000
MOST_NESTING = 64
MOST_XML_BYTES = 256 * 2**20

_SERIES = re.compile(r"(\.[a-z][a-z0-9]{1,7}) - .*", re.IGNORECASE)  # QuPath's "x.ome.tif - Image0"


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
        """An error that names this file, for the reader to raise."""
        return UserError(f"{self.path}: {problem}")

    def note(self, what: str, *ids: object) -> None:
        """Tell the user what was repaired or left out. Notes with the same words are merged, and list their ids."""
        self._notes[what].extend(map(str, ids))

    @property
    def notes(self) -> list[str]:
        return [
            f"{self.path.name}: {what}" + (f" ({len(ids)}): {listed(ids, 5)}" if ids else "")
            for what, ids in self._notes.items()
        ]

    def limit_shapes(self, count: int) -> None:
        """Refuse a file with more than `MOST_SHAPES` shapes."""
        if count > MOST_SHAPES:
            raise self.error(f"more than {MOST_SHAPES:,} shapes, which is the limit. Export fewer.")

    def limit_nesting(self, depth: int) -> None:
        """Refuse a file that is nested deeper than `MOST_NESTING`."""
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


def cached_until_changed(parse: Callable[[Path], Parsed]) -> Callable[[Path], Parsed]:
    """Remember what `parse` made of the last two files, since one large file may serve every image of a cohort."""

    @lru_cache(2)
    def parse_version(path: Path, _size: int, _modified: int) -> Parsed:
        return parse(path)

    def parse_if_changed(path: Path) -> Parsed:
        status = path.stat()
        return parse_version(path, status.st_size, status.st_mtime_ns)

    return parse_if_changed


def named_image(names: Sequence[str], image: Path) -> int | None:
    """Find an image among the names in a file that annotates many. Gives its position, or None.

    The names were written on another computer, so the one that shares the longest end with the image's path wins,
    and a tie gives None. If none has the image's file name, the suffix may differ, as after a conversion from JPEG
    to PNG.
    """
    wanted = [label_key(part) for part in reversed(image.parts)]
    scores = {}
    for position, parts in _by_stem(tuple(names)).get(PurePosixPath(wanted[0]).stem, ()):
        alike = [ours == label_key(theirs) for ours, theirs in zip(wanted, parts[::-1], strict=False)]
        folders = [*alike[1:], False].index(False)
        if folders or not _names_a_neighbour(parts, image):
            scores[position] = (alike[0], folders)
    top = max(scores.values(), default=None)
    best = [position for position, score in scores.items() if score == top]
    return best[0] if len(best) == 1 else None


@lru_cache(4)
def _by_stem(names: tuple[str, ...]) -> dict[str, list[tuple[int, list[str]]]]:
    """Each name's position and path, under its file name with and without the ending. Built once for a cohort."""
    found = defaultdict(list)
    for position, name in enumerate(names):
        parts = _SERIES.sub(r"\1", name).replace("\\", "/").split("/")
        file_name = label_key(parts[-1])
        for key in {file_name, file_name.rpartition(".")[0]}:
            found[key].append((position, parts))
    return found


def _names_a_neighbour(parts: list[str], image: Path) -> bool:
    """Whether the name is that of a file in a sibling folder, as P1/he.png is when the image is P2/he.png.

    If there is no such file, the image's folder may simply have been renamed.
    """
    if len(parts) < 2 or parts[-2] in ("", ".", ".."):
        return False
    other = image.parent.parent / parts[-2] / parts[-1]
    return other.is_file() and not other.samefile(image)
