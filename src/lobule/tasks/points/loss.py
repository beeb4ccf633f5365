"""A Gaussian peak at every cell, and the cell's class under it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from lobule.annotations import IGNORE
from lobule.tasks.plan import Plan
from lobule.tasks.points.targets import CLASS, DISTANCE, STEPS_PER_PIXEL

SIGMA_UM = 1.5
# Most pixels are easy background, which makes the mean of the peak loss small beside that of the class loss.
PEAK_WEIGHT = 5.0


class PeakLoss(nn.Module):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.sigma = max(1.0, plan.scale.pixels_in(SIGMA_UM)) * STEPS_PER_PIXEL

    def forward(self, outputs: list[Tensor], planes: Tensor, epoch: int) -> Tensor:
        reviewed = planes[..., CLASS] != IGNORE
        classes = planes[..., CLASS].long() * reviewed
        peaks = torch.exp(-((planes[..., DISTANCE] / self.sigma) ** 2) / 2) * (planes[..., DISTANCE] < 255)
        at_cells = peaks * (classes > 0)

        def loss(logits: Tensor) -> Tensor:
            finding = functional.binary_cross_entropy_with_logits(
                logits[:, -1], peaks, reviewed.float(), reduction="sum"
            )
            naming = -(
                logits[:, :-1].log_softmax(1).gather(1, (classes - 1).clamp(min=0)[:, None])[:, 0] * at_cells
            ).sum()
            return PEAK_WEIGHT * finding / reviewed.sum().clamp(min=1) + naming / at_cells.sum().clamp(min=1)

        main, *auxiliary = (loss(logits.float().contiguous()) for logits in outputs)
        return main + sum(auxiliary) / epoch
