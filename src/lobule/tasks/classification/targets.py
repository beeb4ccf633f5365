"""The label plane that tiles store: the image's class, at every pixel."""

from dataclasses import dataclass, field

import numpy as np

from lobule.annotations import IGNORE, SKIP, ClassMap
from lobule.cohort.manifest import Entry
from lobule.errors import UserError, listed
from lobule.frame import Window


def class_of(entry: Entry, class_map: ClassMap) -> int | None:
    """The index of the row's label; None if that is ignored or skipped."""
    label = entry.label or ""
    # A column of whole numbers is often saved as 0.0 and 1.0.
    index = class_map.index(label) or class_map.index(label.removesuffix(".0"))
    if not index:
        raise UserError(
            f"Slide {entry.slide_id}: the label '{entry.label}' is none of the classes "
            f"({listed(class_map.names)}). In `classes`, list it or map it to a class, ignore or skip."
        )
    return None if index in (IGNORE, SKIP) else index


@dataclass
class ImageTargets:
    index: int | None
    notes: list[str] = field(default_factory=list)

    def touches(self, window: Window) -> bool:
        return self.index is not None

    def classes_in(self, window: Window) -> set[int]:
        """No part is marked out, so glass is not stored."""
        return set()

    def planes(self, grid: Window, column: int, row: int, width: int, height: int) -> np.ndarray:
        return np.full((height, width, 1), self.index, np.uint8)
