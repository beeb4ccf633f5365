"""The loss, and AUC on the patients set aside within a training fold."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from lobule.evaluation.metrics import auc, mean_of_defined
from lobule.tasks.base import Thresholds
from lobule.tasks.classification.scoring import class_counts


def patch_values(planes: Tensor, plane: int = 0) -> Tensor:
    """Each patch's class, or its value in another plane, counted from 0."""
    return planes[:, 0, 0, plane].long() - 1


class ClassLoss(nn.Module):
    def forward(self, outputs: list[Tensor], planes: Tensor, epoch: int) -> Tensor:
        main, *auxiliary = (
            functional.cross_entropy(logits.float(), patch_values(planes)) for logits in outputs
        )
        return main + sum(auxiliary) / epoch


class AucMonitor:
    def __init__(self, classes: Sequence[str]) -> None:
        self.size = len(classes)
        self.histograms: list[np.ndarray] = []

    def update(self, scores: Tensor, planes: Tensor) -> None:
        true = patch_values(planes).cpu().numpy()
        self.histograms.append(class_counts(true, true, self.size, scores.cpu().numpy())["scores"])

    def best(self) -> tuple[float, Thresholds]:
        return float(mean_of_defined(auc(np.sum(self.histograms, axis=0)))), {}
