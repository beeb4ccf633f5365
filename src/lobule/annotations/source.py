"""What a reader is given: one file, its slide, and ways to go through JSON and to find an image by name."""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, Literal
from xml.etree.ElementTree import Element, ParseError

import numpy as np
import orjson
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from lobule.annotations.classes import label_key
from lobule.annotations.geometry import vertex_array
from lobule.annotations.table import MaskCover
from lobule.errors import UserError, listed
from lobule.slides import Slide

# What a reader is given: one file, its slide, and a place to say what it left out.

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


# JSON files: the features of a GeoJSON file of any size, a batch at a time, and other formats whole.
#
# Streaming parsers are several times slower than orjson, and refuse the bare NaN that QuPath writes for a
# missing measurement. So the file is cut between features, and orjson parses each cut.

CHUNK_BYTES = 2**20
MOST_FEATURE_BYTES = 128 * 2**20
MOST_OBJECT_BYTES = 512 * 2**20
_GEOJSON_KEY = re.compile(rb'"(?:features|geometry|geometries|coordinates)"\s*:')
_LIST_START = re.compile(rb'\A\s*\[|"features"\s*:\s*\[')
_NOT_FINITE = re.compile(rb'":\s*(?:NaN|-?Infinity)')
_IS_MARK = bytes(byte in b'"[]{}' for byte in range(256))


def feature_batches(source: Source) -> Iterator[list[Any]]:
    """The top level may be a FeatureCollection, an array, a Feature or a bare geometry."""
    count = 0
    with source.path.open("rb") as stream:
        text = stream.read(CHUNK_BYTES).removeprefix(codecs.BOM_UTF8)
        while True:
            places, depths = _brackets(text)
            source.limit_nesting(depths.max(initial=0))
            if not (more := stream.read(max(CHUNK_BYTES, len(text) // 2))):
                break
            if cut := _whole_features(text, places, depths):
                batch = _parse(b"[" + text[cut] + b"]", source, count)
                yield [feature for feature in batch if feature is not None]
                count += len(batch) - bool(count)
                text = text[: cut.start] + b"null" + text[cut.stop :]  # still the start of a valid file
            if len(text) > MOST_FEATURE_BYTES:
                raise source.error(
                    f"one object is over the limit of {MOST_FEATURE_BYTES >> 20} MB. Split it."
                )
            text += more
    rest = _parse(text, source, count)
    rest = rest.get("features", rest) if isinstance(rest, dict) else rest
    yield [feature for feature in rest if feature is not None] if isinstance(rest, list) else [rest]


def json_object(source: Source) -> dict[str, Any]:
    """The whole of a file that is one JSON object and isn't GeoJSON, or else nothing. Don't modify it."""
    status = source.path.stat()
    return _json_object(source.path, status.st_size, status.st_mtime_ns)


@lru_cache(2)
def _json_object(path: Path, size: int, _modified: int) -> dict[str, Any]:
    """Cached, since several readers look at a file, and one COCO file serves a whole cohort."""
    source = Source(path)
    with path.open("rb") as stream:
        text = stream.read(CHUNK_BYTES).removeprefix(codecs.BOM_UTF8)
        if not text.lstrip().startswith(b"{"):
            return {}
        places, depths = _brackets(text)
        keys = [key.start() for key in _GEOJSON_KEY.finditer(text)]
        if (depths[np.searchsorted(places, keys) - 1] == 1).any():
            return {}
        if size > MOST_OBJECT_BYTES:
            raise source.error(
                f"over the limit of {MOST_OBJECT_BYTES >> 20} MB for COCO and LabelMe. Split it."
            )
        text += stream.read()
    source.limit_nesting(_brackets(text)[1].max(initial=0))
    return _parse(text, source, 0)


def _parse(text: bytes, source: Source, count: int) -> Any:
    if b"NaN" in text or b"Infinity" in text:
        text = _NOT_FINITE.sub(b'":null', text)
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as problem:
        where = f"after object {count:,}" if count else f"at line {problem.lineno}"
        raise source.error(f"broken JSON {where} ({problem.msg}). Copy or export it again.") from None


def _brackets(text: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Where the brackets outside strings are, and the depth after each."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    places = np.flatnonzero(np.frombuffer(text.translate(_IS_MARK), bool))
    marks = np.frombuffer(text, np.uint8)[places]
    quotes = marks == ord('"')
    outside = ~(quotes | np.logical_xor.accumulate(quotes))
    marks = marks[outside]
    return places[outside], np.cumsum(np.where((marks == ord("[")) | (marks == ord("{")), 1, -1))


def _whole_features(text: bytes, places: np.ndarray, depths: np.ndarray) -> slice | None:
    """The part of the feature list that has been read in full."""
    if not (opening := _LIST_START.search(text)):
        return None
    first = np.searchsorted(places, opening.end() - 1)
    if first == len(places):
        return None
    inside = np.minimum.accumulate(depths[first:]) >= depths[first]
    ends = places[first:][inside & (depths[first:] == depths[first])]
    return slice(opening.end(), ends[-1] + 1) if len(ends) > 1 else None


# Finding an image among the names in a file that annotates many images.

_SERIES = re.compile(r"(\.[a-z][a-z0-9]{1,7}) - .*", re.IGNORECASE)  # QuPath's "x.ome.tif - Image0"


def named_image(names: Sequence[str], image: Path) -> int | None:
    """The position of the one name that means this image, or None if none or several do.

    Names were written on another computer, so the one that shares the longest end with the image's path wins. If none
    has the image's file name, the ending may differ, as after a conversion from JPEG to PNG.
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
    """P1/he.png doesn't mean P2/he.png while there is a P1/he.png, though a folder may have been renamed."""
    if len(parts) < 2 or parts[-2] in ("", ".", ".."):
        return False
    other = image.parent.parent / parts[-2] / parts[-1]
    return other.is_file() and not other.samefile(image)
