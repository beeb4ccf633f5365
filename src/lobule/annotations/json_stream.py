"""JSON files: the features of a GeoJSON file of any size, a batch at a time, and other formats whole.

Streaming parsers are several times slower than orjson, and refuse the bare NaN that QuPath writes for a
missing measurement. So the file is cut between features, and orjson parses each cut.
"""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from lobule.annotations.source import Source, cached_until_changed

CHUNK_BYTES = 2**20
MOST_FEATURE_BYTES = 128 * 2**20
MOST_OBJECT_BYTES = 512 * 2**20
_GEOJSON_KEY = re.compile(rb'"(?:features|geometry|geometries|coordinates)"\s*:')
_LIST_START = re.compile(rb'\A\s*\[|"features"\s*:\s*\[')
_NOT_FINITE = re.compile(rb'":\s*(?:NaN|-?Infinity)')
_IS_MARK = bytes(byte in b'"[]{}' for byte in range(256))


def feature_batches(source: Source) -> Iterator[list[Any]]:
    """Yield the features of a FeatureCollection, an array, a Feature or a bare geometry, in batches."""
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
                count += len(batch) - 1 if count else len(batch)  # later batches start with the null below
                text = text[: cut.start] + b"null" + text[cut.stop :]  # still the start of a valid file
            if len(text) > MOST_FEATURE_BYTES:
                raise source.error(
                    f"one object is over the limit of {MOST_FEATURE_BYTES >> 20} MB. Split it."
                )
            text += more
    rest = _parse(text, source, count)
    rest = rest.get("features", rest) if isinstance(rest, dict) else rest
    yield [feature for feature in rest if feature is not None] if isinstance(rest, list) else [rest]


@cached_until_changed
def json_object(path: Path) -> dict[str, Any]:
    """Parse a file that is one JSON object. The result is shared, so don't modify it. GeoJSON gives `{}`."""
    source = Source(path)
    with path.open("rb") as stream:
        text = stream.read(CHUNK_BYTES).removeprefix(codecs.BOM_UTF8)
        if not text.lstrip().startswith(b"{"):
            return {}
        places, depths = _brackets(text)
        keys = [key.start() for key in _GEOJSON_KEY.finditer(text)]
        if (depths[np.searchsorted(places, keys) - 1] == 1).any():
            return {}
        if path.stat().st_size > MOST_OBJECT_BYTES:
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
