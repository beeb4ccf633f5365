"""Finding an image among the names in a file that annotates many images."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from lobule.annotations.labels import label_key

_SERIES = re.compile(r"(\.[a-z][a-z0-9]{1,7}) - .*", re.IGNORECASE)  # QuPath's "x.ome.tif - Image0"


def named_image(names: Sequence[str], image: Path) -> int | None:
    """The position of the one name that means this image, or None if none or several do.

    Names were written on another computer, so the one that shares the longest end with the image's path wins. If none
    has the image's file name, the ending may differ, as after a conversion from JPEG to PNG.
    """
    wanted = [label_key(part) for part in reversed(image.parts)]
    stem = PurePosixPath(wanted[0]).stem
    shared = {}
    for position, name in enumerate(names):
        parts = label_key(_SERIES.sub(r"\1", name)).replace("\\", "/").split("/")[::-1]
        if stem in (parts[0], parts[0].rpartition(".")[0]):
            folders = [ours == theirs for ours, theirs in zip(wanted[1:], parts[1:], strict=False)]
            shared[position] = (parts[0] == wanted[0], [*folders, False].index(False))
    best = [position for position, score in shared.items() if score == max(shared.values())]
    return best[0] if len(best) == 1 else None
