"""The loss of a segmentation network, and its Dice on the validation patients."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics.functional.classification import multiclass_confusion_matrix

from lobule.annotations import IGNORE
from lobule.evaluation.metrics import confusion_metrics
from lobule.settings import Boundary, LossSettings
from lobule.tasks.base import Thresholds
from lobule.tasks.plan import Plan
from lobule.tasks.segmentation.labels import BORDER, CLASS, EDGE, GAP, REACH
from lobule.tasks.training import NamedLoss

GAP_SIGMA, EDGE_SIGMA = 5.0, 2.0
# An object's core is what remains after peeling off this share of its class's typical diameter.
RIM_SHARE, WIDEST_RIM = 0.1, 6

# Nearest to one half first, so that it wins ties.
CANDIDATES = (0.5, 0.4, 0.6, 0.3, 0.7)


class SegmentationLoss(nn.Module):
    """Boundary-weighted cross-entropy on every output and Dice on the main one, plus a term for objects' cores.

    `loss.function` replaces the first two.
    """

    weight_at: Tensor
    rims: Tensor

    def __init__(self, plan: Plan, settings: LossSettings) -> None:
        super().__init__()
        self.channel, sigma = (GAP, GAP_SIGMA) if settings.boundary == Boundary.gaps else (EDGE, EDGE_SIGMA)
        distance = torch.arange(256.0)
        bump = torch.exp(-(distance**2) / (2 * sigma**2)) * (distance < REACH)
        self.register_buffer("weight_at", 1 + settings.boundary_weight * bump, persistent=False)
        rims = [round(RIM_SHARE * plan.diameters.get(name, 0)) for name in plan.class_map.names]
        self.border = len(rims) + 1 if "border_class" in plan.options else None
        rims += [WIDEST_RIM] if self.border else []
        self.register_buffer("rims", torch.tensor([0, *rims]).clamp(1, WIDEST_RIM), persistent=False)
        self.named = NamedLoss(settings.function, len(self.rims)) if settings.function else None
        self.dice_weight = 0 if self.named else settings.dice

    def forward(self, outputs: list[Tensor], targets: Tensor, epoch: Tensor) -> Tensor:
        reviewed = targets[..., CLASS] != IGNORE
        classes = targets[..., CLASS].long() * reviewed
        if self.border:
            classes = classes.masked_fill((targets[..., BORDER] > 0) & reviewed, self.border)
        weights = self.weight_at[targets[..., self.channel].long()] * reviewed
        weights = weights / weights.sum().clamp(min=1)
        # Reductions over a few channels are far faster when each channel is contiguous.
        main, *auxiliary = (logits.float().contiguous() for logits in outputs)

        def class_loss(logits: Tensor) -> Tensor:
            if self.named:
                return self.named(logits[:, :-1], classes, reviewed)
            chosen = logits[:, :-1].log_softmax(1).gather(1, classes[:, None])[:, 0]
            return -(chosen * weights).sum()

        core = (classes > 0) & (targets[..., EDGE] > self.rims[classes])
        total = class_loss(main) + sum(map(class_loss, auxiliary)) / epoch
        total += functional.binary_cross_entropy_with_logits(
            main[:, -1], core.float(), weights, reduction="sum"
        )
        if self.dice_weight:
            foreground = torch.arange(1, len(self.rims), device=main.device).view(1, -1, 1, 1)
            predicted = main[:, :-1].softmax(1)[:, 1:] * reviewed[:, None]
            total += self.dice_weight * dice_loss(predicted, (classes[:, None] == foreground).float())
        return total


def dice_loss(predicted: Tensor, true: Tensor) -> Tensor:
    """One minus the mean soft Dice of the classes, over the whole batch: Dice per patch rewards empty patches.

    It equals MONAI's `DiceLoss(batch=True, smooth_nr=1, smooth_dr=1)`, whose import takes longer than a GPU's fold.
    """
    shared, both = (predicted * true).sum((0, 2, 3)), (predicted + true).sum((0, 2, 3))
    return 1 - ((2 * shared + 1) / (both + 1)).mean()


class DiceMonitor:
    """Dice of the validation patches, at a range of thresholds."""

    metric = "dice"

    def __init__(self, classes: int, fixed: Thresholds | None) -> None:
        self.classes = classes
        self.candidates = (fixed["foreground"],) if fixed else CANDIDATES
        self.confusion = np.zeros((len(self.candidates), classes + 1, classes + 1))

    def update(self, scores: Tensor, targets: Tensor) -> None:
        foreground, likeliest = scores[:, :-1].sum(1), scores[:, :-1].max(1).indices + 1
        truth = targets[..., CLASS].long()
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
