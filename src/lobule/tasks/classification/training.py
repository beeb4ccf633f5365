"""The loss, and AUC on the patients set aside within a training fold."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from lobule.annotations import IGNORE
from lobule.evaluation.ranking import auc
from lobule.evaluation.ratios import mean_of_defined
from lobule.tasks.base import Thresholds
from lobule.tasks.classification.scoring import class_counts


def _classes(planes: Tensor) -> Tensor:
    """From 0. All of a patch has the image's class, except where glass was not stored and it is `IGNORE`."""
    return planes[..., 0].flatten(1).amin(1).long() - 1


class ClassLoss(nn.Module):
    def forward(self, outputs: list[Tensor], planes: Tensor, epoch: int) -> Tensor:
        main, *auxiliary = (
            functional.cross_entropy(logits.float(), _classes(planes), ignore_index=IGNORE - 1)
            for logits in outputs
        )
        return main + sum(auxiliary) / epoch


class AucMonitor:
    def __init__(self, classes: Sequence[str]) -> None:
        self.size = len(classes)
        self.histograms: list[np.ndarray] = []

    def update(self, scores: Tensor, planes: Tensor) -> None:
        true = _classes(planes).cpu().numpy()
        self.histograms.append(class_counts(true, true, self.size, scores.cpu().numpy())["scores"])

    def best(self) -> tuple[float, Thresholds]:
        return float(mean_of_defined(auc(np.sum(self.histograms, axis=0)))), {}
