"""Dice on the patients set aside within a training fold, at a range of thresholds."""

import numpy as np
from torch import Tensor
from torchmetrics.functional.classification import multiclass_confusion_matrix

from lobule.annotations import IGNORE
from lobule.evaluation.confusion import confusion_metrics
from lobule.tasks.base import Thresholds
from lobule.tasks.segmentation.targets import CLASS

# Nearest to one half first, so that it wins ties.
CANDIDATES = (0.5, 0.4, 0.6, 0.3, 0.7)


class DiceMonitor:
    def __init__(self, classes: int, fixed: Thresholds | None) -> None:
        self.classes = classes
        self.candidates = (fixed["foreground"],) if fixed else CANDIDATES
        self.confusion = np.zeros((len(self.candidates), classes + 1, classes + 1))

    def update(self, scores: Tensor, planes: Tensor) -> None:
        foreground, likeliest = scores[:, :-1].sum(1), scores[:, :-1].max(1).indices + 1
        truth = planes[..., CLASS].long()
        for confusion, threshold in zip(self.confusion, self.candidates, strict=True):
            predicted = likeliest * (foreground > threshold)
            counts = multiclass_confusion_matrix(
                predicted, truth, self.classes + 1, None, IGNORE, validate_args=False
            )
            confusion += counts.cpu().numpy()

    def best(self) -> tuple[float, Thresholds]:
        names = [str(index) for index in range(self.classes)]
        dice = confusion_metrics(self.confusion, np.zeros_like(self.confusion), names)["dice"]
        # Patients with none of the classes can't choose anything.
        if not self.confusion[0, 1:].any() or np.isnan(dice).all():
            return np.nan, {"foreground": self.candidates[0]}
        best = int(np.nanargmax(dice))
        return float(dice[best]), {"foreground": self.candidates[best]}
