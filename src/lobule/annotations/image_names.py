"""Finding an image among the names in a file that annotates many images."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path, PurePosixPath

from lobule.annotations.labels import label_key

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
