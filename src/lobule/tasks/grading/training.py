"""The loss of Wetstein et al., and kappa on the validation patients."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics.classification import MulticlassCohenKappa

from lobule.tasks.base import Thresholds
from lobule.tasks.classification.training import patch_values
from lobule.tasks.grading.scoring import AGREEMENT_LEVELS


def ordinal_cross_entropy(logits: Tensor, true: Tensor) -> Tensor:
    """Cross-entropy, weighted by 1 plus a half for each step that the likeliest class is off. -1 is unknown."""
    each = functional.cross_entropy(logits, true, ignore_index=-1, reduction="none")
    return (each * (1 + (logits.argmax(1) - true).abs() / 2)).mean()


class GradeLoss(nn.Module):
    """Ordinal cross-entropy of the grade, plus that of the readers' agreement with the weight `agreement`."""

    def __init__(self, agreement: float) -> None:
        super().__init__()
        self.agreement = agreement

    def forward(self, outputs: list[Tensor], targets: Tensor, epoch: Tensor) -> Tensor:
        logits = outputs[0].float()
        grade = ordinal_cross_entropy(logits[:, :-AGREEMENT_LEVELS], patch_values(targets))
        return grade + self.agreement * ordinal_cross_entropy(
            logits[:, -AGREEMENT_LEVELS:], patch_values(targets, 1)
        )


class KappaMonitor:
    """Quadratic kappa of single crops. The percentile is chosen after training, from whole lesions."""

    metric = "kappa_quadratic"

    def __init__(self, grades: int, thresholds: Thresholds) -> None:
        self.grades, self.thresholds = grades, thresholds
        # Every rank validates on the same patches. In float32, close rounds could tie.
        self.kappa = MulticlassCohenKappa(grades, weights="quadratic", sync_on_compute=False)
        self.kappa.set_dtype(torch.float64)

    def update(self, scores: Tensor, targets: Tensor) -> None:
        self.kappa.update(scores[:, : self.grades].argmax(1).cpu(), patch_values(targets).cpu())

    def best(self) -> tuple[float, Thresholds]:
        # Patients of one grade can't choose anything.
        varied = self.kappa.confmat.any(1).sum() > 1
        return self.kappa.compute().item() if varied else math.nan, self.thresholds
