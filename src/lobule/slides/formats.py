"""Which file is meant, what kind it is, and what to say when it can't be read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple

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


class ImageFile(NamedTuple):
    """One version of a file. It keys the caches, so a rewritten file is never served stale."""

    path: Path
    kind: str | None
    version: tuple[int, int, int]


def identify(path: str | Path) -> ImageFile:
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
    return UserError(f"{path} is truncated or corrupt: {reason}. Copy or export it again.")


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Blame the file for what a parser or codec raises. On bad bytes they raise nearly every type."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise UserError(f"Can't open {path}: {error.strerror}. Check the path.") from error
    except Exception as error:
        raise damaged(path, error) from error


def check_piece_size(path: Path, width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise UserError(
            f"{path} stores {width:,} x {height:,} pixels in one piece, and the limit is {MOST_PIXELS:,}. "
            "Convert it to a tiled TIFF, for example with `vips tiffsave IN OUT.tif --tile --pyramid`."
        )


def check_read_size(path: Path, width: int, height: int) -> None:
    if min(width, height) < 0 or int(width) * int(height) > MOST_PIXELS:
        raise UserError(
            f"Can't read {width:,} x {height:,} pixels of {path} at once. "
            f"Ask for 0 to {MOST_PIXELS:,} pixels: read in blocks, or at a coarser scale."
        )
