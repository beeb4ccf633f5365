"""Synthetic readers, who err independently and by known amounts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lobule.demo.stored import StoredSlide

COLUMNS = ["slide_id", "object_id", "reader", "label"]
MISSING_SHARE = 0.03
UNGRADABLE_IF_UNCLEAR = 0.6


class Reader(NamedTuple):
    """Reports the true level plus normal noise of this mean and deviation, rounded to the scale."""

    bias: float
    noise: float


class Panel(NamedTuple):
    structure: str
    column: str
    scale: tuple[int, int]
    readers: tuple[Reader, ...]
    unclear_share: float = 0.0

    def reads(self, slide: StoredSlide) -> Iterator[dict[str, str]]:
        rng, found = slide.rng(f"{self.column} reads"), slide.find(self.structure)
        for object_id, level in zip(found["id"], found[self.column], strict=True):
            unclear = rng.random() < self.unclear_share
            for number, reader in enumerate(self.readers, 1):
                seen = np.clip(round(level + rng.normal(reader.bias, reader.noise)), *self.scale)
                label = "ungradable" if unclear and rng.random() < UNGRADABLE_IF_UNCLEAR else str(seen)
                if rng.random() >= MISSING_SHARE:
                    yield dict(zip(COLUMNS, (slide.id, object_id, f"R{number}", label), strict=True))


GRADE_PANEL = Panel("duct", "grade", (1, 3), (Reader(0, 0.3), Reader(0.2, 0.4), Reader(-0.2, 0.5)))
INVOLUTION_PANEL = Panel(
    "lobule",
    "involution",
    (0, 5),
    (Reader(0, 0.35), Reader(0.2, 0.45), Reader(-0.2, 0.55), Reader(0, 0.7)),
    unclear_share=0.05,
)
