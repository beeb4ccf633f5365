"""A classifier's loss, and its AUC on the validation patients."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from lobule.evaluation.metrics import auc, mean_of_defined
from lobule.tasks.base import Thresholds
from lobule.tasks.classification.scoring import class_counts, operating_points
from lobule.tasks.training import NamedLoss


def patch_values(targets: Tensor, channel: int = 0) -> Tensor:
    """Each patch's class, or its value in another channel, counted from 0."""
    return targets[:, 0, 0, channel].long() - 1


class ClassLoss(nn.Module):
    """Cross-entropy, or the loss that `function` describes, with auxiliary outputs that fade over the epochs."""

    def __init__(self, classes: int, function: dict[str, Any]) -> None:
        super().__init__()
        self.named = NamedLoss(function, classes) if function else None

    def forward(self, outputs: list[Tensor], targets: Tensor, epoch: Tensor) -> Tensor:
        main, *auxiliary = (self._class_loss(logits.float(), patch_values(targets)) for logits in outputs)
        return main + sum(auxiliary) / epoch

    def _class_loss(self, logits: Tensor, true: Tensor) -> Tensor:
        if not self.named:
            return functional.cross_entropy(logits, true)
        # The batch as one image with a pixel for each patch, since Dice over a single pixel says nothing.
        true = true[None, None]
        return self.named(logits.T[None, :, None], true, true >= 0)


class AucMonitor:
    """Mean AUC of the validation patches, from the histograms that the reported AUC uses, and operating points.

    torchmetrics sums AUROC in float32, whose rounding would decide between rounds that tie.
    """

    metric = "auc"

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes, self.size = classes, len(classes)
        self.histograms: list[np.ndarray] = []

    def update(self, scores: Tensor, targets: Tensor) -> None:
        true = patch_values(targets).cpu().numpy()
        self.histograms.append(class_counts(true, true, self.size, scores.cpu().numpy())["scores"])

    def best(self) -> tuple[float, Thresholds]:
        histograms = np.sum(self.histograms, axis=0)
        return float(mean_of_defined(auc(histograms))), operating_points(histograms, self.classes)
