"""F1 on the patients set aside within a training fold, at a range of thresholds."""

import cv2
import numpy as np
from torch import Tensor

from lobule.annotations import IGNORE
from lobule.tasks.base import Thresholds
from lobule.tasks.plan import Plan
from lobule.tasks.points.decoding import CANDIDATES, SMOOTHING, SMOOTHING_UM, find_peaks
from lobule.tasks.points.reviewed import Marks
from lobule.tasks.points.scoring import point_counts, points_scorer
from lobule.tasks.points.targets import AT_POINT, CLASS, CLASS_RADIUS_UM, DISTANCE


class PeakMonitor:
    """The threshold is chosen for finding cells; the checkpoint, by that threshold's mean F1 over classes."""

    def __init__(self, plan: Plan, fixed: Thresholds | None) -> None:
        self.plan, self.classes = plan, plan.class_map.names
        self.candidates = (fixed["peak"],) if fixed else CANDIDATES
        self.counts = np.zeros((len(self.candidates), len(self.classes) + 1, 6))

    def update(self, scores: Tensor, planes: Tensor) -> None:
        radius = self.plan.scale.pixels_in(CLASS_RADIUS_UM)
        for patch, labels in zip(scores.permute(0, 2, 3, 1).cpu().numpy(), planes.cpu().numpy(), strict=True):
            true = _marked(labels)
            found, heights = find_peaks(patch, self.plan, min(self.candidates))
            reviewed = labels[..., CLASS][tuple(found.xy.astype(int).T[::-1])] != IGNORE
            everywhere = np.ones(len(true.xy), bool)
            for counts, threshold in zip(self.counts, self.candidates, strict=True):
                kept = heights > threshold
                counts += point_counts(
                    true, found[kept], len(self.classes), radius, everywhere, reviewed[kept], true.xy[:0]
                )

    def best(self) -> tuple[float, Thresholds]:
        if not self.counts[0, 0, -1]:
            return np.nan, {"peak": self.candidates[0], SMOOTHING: SMOOTHING_UM}
        metrics = points_scorer(self.classes).pooled({"points": self.counts})
        best = int(np.argmax(metrics["f1"]))
        return float(metrics["f1_macro"][best]), {"peak": self.candidates[best], SMOOTHING: SMOOTHING_UM}


def _marked(planes: np.ndarray) -> Marks:
    """The true cells, from the pixels nearest to them."""
    classes = planes[..., CLASS]
    centres = (planes[..., DISTANCE] <= AT_POINT) & (classes > 0) & (classes != IGNORE)
    xy = cv2.connectedComponentsWithStats(centres.view(np.uint8))[3][1:]
    return Marks(xy + 0.5, classes[tuple(xy.astype(int).T[::-1])])
