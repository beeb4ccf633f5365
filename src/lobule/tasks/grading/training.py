"""The loss of Wetstein et al., and kappa on the patients set aside within a training fold."""

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from lobule.evaluation.metrics import kappa
from lobule.tasks.base import Thresholds
from lobule.tasks.classification.training import patch_values
from lobule.tasks.grading.scoring import AGREEMENT_LEVELS


def ordinal_cross_entropy(logits: Tensor, true: Tensor) -> Tensor:
    """Weighted by 1, and a half more for each step that the likeliest class is off. A `true` of -1 is unknown."""
    each = functional.cross_entropy(logits, true, ignore_index=-1, reduction="none")
    return (each * (1 + (logits.argmax(1) - true).abs() / 2)).mean()


class GradeLoss(nn.Module):
    def __init__(self, agreement: float) -> None:
        super().__init__()
        self.agreement = agreement

    def forward(self, outputs: list[Tensor], planes: Tensor, epoch: Tensor) -> Tensor:
        logits = outputs[0].float()
        grade = ordinal_cross_entropy(logits[:, :-AGREEMENT_LEVELS], patch_values(planes))
        return grade + self.agreement * ordinal_cross_entropy(
            logits[:, -AGREEMENT_LEVELS:], patch_values(planes, 1)
        )


class KappaMonitor:
    """Of single crops. The percentile is chosen after training, from whole lesions."""

    def __init__(self, grades: int, thresholds: Thresholds) -> None:
        self.confusion, self.thresholds = np.zeros((grades, grades)), thresholds

    def update(self, scores: Tensor, planes: Tensor) -> None:
        predicted = scores[:, : len(self.confusion)].argmax(1)
        np.add.at(self.confusion, (patch_values(planes).cpu().numpy(), predicted.cpu().numpy()), 1)

    def best(self) -> tuple[float, Thresholds]:
        varied = np.count_nonzero(self.confusion.any(axis=1)) > 1
        return float(kappa(self.confusion, 2)) if varied else np.nan, self.thresholds
