"""Which file is meant, what kind it is, and the bounded caches of open files and decoded tiles."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from stat import S_ISREG
from typing import Any, NamedTuple, TypeVar

from lobule.errors import UserError

SLIDE_SUFFIXES = frozenset(
    {".svs", ".ndpi", ".vms", ".vmu", ".mrxs", ".scn", ".bif", ".svslide", ".czi", ".dcm", ".avs"}
    | {".tif", ".tiff", ".btf", ".tf8", ".qptiff", ".png", ".jpg", ".jpeg", ".bmp"}
)
SIGNATURES = {
    "png": (b"\x89PNG",),
    "jpeg": (b"\xff\xd8\xff",),
    "bmp": (b"BM",),
    "tiff": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
}
MOST_PIXELS = 16_384**2

T = TypeVar("T")

MOST_OPEN = 32  # files that one process keeps open


class ImageFile(NamedTuple):
    """One version of a file. It keys the caches, so a rewritten file is never served stale."""

    path: Path
    kind: str | None
    version: tuple[int, int, int]


def identify(path: str | Path) -> ImageFile:
    """Check that a file can be opened, and tell its kind from its first bytes."""
    path = Path(path).absolute()
    try:
        status = path.stat()
        if not S_ISREG(status.st_mode):
            raise UserError(
                f"{path} is not a file. Name the image itself; for DICOM, any file of the series."
            )
        with path.open("rb") as stream:
            start = stream.read(4)
    except OSError as error:
        raise UserError(f"Can't open {path}: {error.strerror}. Check the path.") from error
    if not start:
        raise damaged(path, "it is empty")
    kind = next((kind for kind, starts in SIGNATURES.items() if start.startswith(starts)), None)
    if path.suffix.lower() == ".mrxs":
        kind = None  # This file is a JPEG, but only of the preview.
    return ImageFile(path, kind, (status.st_ino, status.st_size, status.st_mtime_ns))


def damaged(path: Path, reason: object) -> UserError:
    """The error for a file that is truncated or corrupt."""
    return UserError(f"{path} is truncated or corrupt: {reason}. Copy or export it again.")


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Turn whatever a parser or codec raises into a `UserError`. On bad bytes they raise nearly every type."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise UserError(f"Can't open {path}: {error.strerror}. Check the path.") from error
    except Exception as error:
        raise damaged(path, error) from error


def check_piece_size(path: Path, width: int, height: int) -> None:
    """Refuse an image or tile that would have to be decoded as more than `MOST_PIXELS` at once."""
    if width * height > MOST_PIXELS:
        raise UserError(
            f"{path} stores {width:,} x {height:,} pixels in one piece, and the limit is {MOST_PIXELS:,}. "
            "Convert it to a tiled TIFF, for example with `vips tiffsave IN OUT.tif --tile --pyramid`."
        )


def check_read_size(path: Path, width: int, height: int) -> None:
    """Refuse a read of a negative size, or of more than `MOST_PIXELS`."""
    if min(width, height) < 0 or int(width) * int(height) > MOST_PIXELS:
        raise UserError(
            f"Can't read {width:,} x {height:,} pixels of {path} at once. "
            f"Ask for 0 to {MOST_PIXELS:,} pixels: read in blocks, or at a coarser scale."
        )


# Bounded caches, one set per process. Slides hold only keys into them, so slides can be pickled and forked.


class Cache:
    """A thread-safe cache that drops the least recently used entries once they weigh more than `budget`.

    It always keeps two entries, whatever their weight, so that an image and its mask fit together.
    """

    def __init__(self, budget: int, weigh: Callable[[Any], int]) -> None:
        self._budget, self._weigh = budget, weigh
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()
        self._inherited: list[object] = []
        self._start_afresh()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        # A parent's handles share its file positions and may be locked: neither use nor close them.
        self._inherited.append(self._entries)
        self._entries, self._weight, self._lock = OrderedDict(), 0, threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """The cached value, or else the result of `make`, which is then cached."""
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        value = make()
        with self._lock:
            if key not in self._entries:
                self._entries[key] = value
                self._weight += self._weigh(value)
            # A dropped handle closes itself once the last thread has finished with it.
            while self._weight > self._budget and len(self._entries) > 2:
                self._weight -= self._weigh(self._entries.popitem(last=False)[1])
        return value

    def discard(self, key: Hashable) -> None:
        """Forget an entry, if it is there."""
        with self._lock:
            if key in self._entries:
                self._weight -= self._weigh(self._entries.pop(key))


OPEN_FILES = Cache(MOST_OPEN, lambda _: 1)
TILES = Cache(64 << 20, lambda pixels: pixels.nbytes)
PICTURES = Cache(128 << 20, lambda pixels: pixels.nbytes + 1024)
