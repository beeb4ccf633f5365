"""One patient's tiles: an Arrow file with a row per square chunk, each compressed alone.

A chunk has RGB pixels and targets, of which the first is the class. The file is memory-mapped, so a
crop decodes only the chunks under it.
"""

import json
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import pyarrow as pa

from lobule.annotations import IGNORE
from lobule.errors import UserError, refuse_newer
from lobule.files import atomic_write

FORMAT_VERSION = 1
CHUNK = 256
CHUNKS_PER_BATCH = 64
SCHEMA = pa.schema(
    [
        *((name, pa.int32()) for name in ("slide", "column", "row", "width", "height")),
        ("class_pixels", pa.list_(pa.int32())),
        ("pixels", pa.binary()),
        # The targets.
        ("planes", pa.binary()),
    ]
)


class Chunk(NamedTuple):
    """A square of a slide at the model's scale. `column` and `row` are its corner's pixel on the slide's grid."""

    slide: int
    column: int
    row: int
    pixels: np.ndarray
    targets: np.ndarray


def write_tiles(path: Path, header: dict[str, Any], chunks: Iterable[Chunk]) -> None:
    """Write one patient's file. `header` holds the `fingerprint`, the number of `classes` and the `slides`' grids."""
    schema = SCHEMA.with_metadata({"lobule": json.dumps({"version": FORMAT_VERSION, **header})})
    rows = (_row(chunk, header["classes"]) for chunk in chunks)
    with atomic_write(path) as aside, pa.ipc.new_file(str(aside), schema) as writer:
        while batch := list(islice(rows, CHUNKS_PER_BATCH)):
            writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))


def stored_fingerprint(path: Path) -> str | None:
    """The fingerprint of a tile file's inputs; None if it is missing or damaged, and so has to be built."""
    try:
        return _header(pa.ipc.open_file(pa.memory_map(str(path))).schema)["fingerprint"]
    except (OSError, pa.ArrowInvalid):
        return None


class PatientTiles:
    """One patient's tile file, opened. It goes on reading that file even if another run replaces it.

    Attributes:
        places: Each chunk's slide number, column and row.
        class_pixels: (chunk, class): the number of reviewed pixels, with background first.
    """

    def __init__(self, path: Path, fingerprint: str | None = None) -> None:
        self.path = path
        with pa.memory_map(str(path)) as mapped:
            self._table = pa.ipc.open_file(mapped).read_all()
        header = _header(self._table.schema)
        refuse_newer(path, header["version"], FORMAT_VERSION)
        self.fingerprint: str = header["fingerprint"]
        if fingerprint not in (None, self.fingerprint):
            raise UserError(f"Another run rebuilt {path} from changed files. Start this one again.")
        self.slides: list[dict[str, Any]] = header["slides"]
        self.places = list(
            zip(*(self._table[name].to_pylist() for name in ("slide", "column", "row")), strict=True)
        )
        self.index_at = {place: index for index, place in enumerate(self.places)}
        self.class_pixels = np.array(self._table["class_pixels"].to_pylist(), int).reshape(
            -1, header["classes"]
        )

    def __reduce__(self) -> tuple:
        return PatientTiles, (self.path, self.fingerprint)

    def empty_slides(self) -> list[str]:
        """The ids of the slides of which no pixel counts as reviewed."""
        used = {
            place[0] for place, pixels in zip(self.places, self.class_pixels, strict=True) if pixels.any()
        }
        return [slide["slide_id"] for number, slide in enumerate(self.slides) if number not in used]

    def decode(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """A chunk's pixels and targets."""
        shape = self._table["height"][index].as_py(), self._table["width"][index].as_py(), -1
        try:
            pixels, targets = (
                _unpack(self._table[name][index].as_py(), shape) for name in ("pixels", "planes")
            )
        except imagecodecs.ZstdError as error:
            raise UserError(
                f"{self.path} is damaged ({error}). Delete it and it will be built again."
            ) from error
        return pixels, targets


def foreground_pixels(patients: Iterable[PatientTiles]) -> np.ndarray:
    """How many stored pixels each foreground class has in these patients' tiles."""
    return np.sum([tiles.class_pixels.sum(axis=0) for tiles in patients], 0)[1:]


def stored_bytes(chunk: Chunk) -> int:
    """The disk space that a chunk takes once compressed."""
    return len(_pack(chunk.pixels)) + len(_pack(chunk.targets))


def _header(schema: pa.Schema) -> dict[str, Any]:
    return json.loads(schema.metadata[b"lobule"])


def _row(chunk: Chunk, classes: int) -> dict[str, Any]:
    height, width = chunk.pixels.shape[:2]
    counts = np.bincount(chunk.targets[..., 0].ravel(), minlength=IGNORE + 1)[:classes]
    place = {"slide": chunk.slide, "column": chunk.column, "row": chunk.row, "width": width, "height": height}
    return place | {"class_pixels": counts, "pixels": _pack(chunk.pixels), "planes": _pack(chunk.targets)}


def _pack(image: np.ndarray) -> bytes:
    # Neighbouring pixels are alike, so their differences compress better than they do.
    differences = imagecodecs.delta_encode(np.ascontiguousarray(image), axis=1)
    return bytes(imagecodecs.zstd_encode(differences.tobytes(), level=1))


def _unpack(packed: bytes, shape: tuple[int, int, int]) -> np.ndarray:
    return imagecodecs.delta_decode(
        np.frombuffer(imagecodecs.zstd_decode(packed), np.uint8).reshape(shape), axis=1
    )
