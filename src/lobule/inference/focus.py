"""Which parts of a slide are predicted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lobule.annotations.geometry import polygon_parts
from lobule.annotations.scanline import PolygonPainter
from lobule.cohort.cases import Case
from lobule.errors import UserError
from lobule.frame import Window


@dataclass(frozen=True)
class Focus:
    """Inside `regions` if there are any; else on the tissue of a whole slide, and all over a plain image.

    `wanted` narrows that to save time, as cross-validation does to what was reviewed.
    """

    case: Case
    regions: np.ndarray | None = None
    skips_glass: bool = True
    wanted: Callable[[Window], bool] | None = None

    @cached_property
    def _painter(self) -> PolygonPainter:
        return PolygonPainter(polygon_parts(self.regions)[0])

    def mask(self, window: Window, step: int, reach: int) -> np.ndarray:
        """For each of the window's pixels, whether it is predicted.

        The tissue finder is rough, so squares of `step` pixels are kept if it finds tissue within `reach`.
        """
        if self.regions is not None:
            return self._painter.paint(window) > 0
        if not (self.skips_glass and self.case.slide.whole_slide):
            return np.ones((window.height, window.width), bool)
        y, x = np.mgrid[: window.height : step, : window.width : step]
        corners = np.stack([x - reach, y - reach, x + step + reach, y + step + reach], axis=-1)
        found = self.case.tissue_within(corners.reshape(-1, 4) * window.downsample + [window.x, window.y] * 2)
        return found.reshape(x.shape).repeat(step, 0).repeat(step, 1)[: window.height, : window.width]

    @cached_property
    def _is_blank(self) -> bool:
        return self.case.slide.whole_slide and not self.case.tissue.mask.any()

    def touches(self, window: Window) -> bool:
        """Whether any of a window is predicted. A blank slide is refused, or its counts of 0 would pass for results."""
        if self.wanted and not self.wanted(window):
            return False
        if self.regions is not None:
            return self._painter.touches(window)
        # When scoring, a slide with nothing found just misses whatever was drawn on it.
        if self.skips_glass and not self.wanted and self._is_blank:
            raise UserError(
                f"No tissue was found on {self.case.entry.image}. If it is blank, leave it out. If its tissue is "
                "too faint to be found, outline that and name the outline's label with within=."
            )
        return not self.skips_glass or self.case.has_tissue(window)
