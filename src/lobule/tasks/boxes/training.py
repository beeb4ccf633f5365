"""A detector's loss, and its F1 on the validation patients."""

import numpy as np
import torch
from torch import Tensor, nn

from lobule.tasks.base import Thresholds
from lobule.tasks.boxes.decoding import CANDIDATES, detections
from lobule.tasks.boxes.labels import boxes_in
from lobule.tasks.boxes.scoring import Comparison


class DetectorLoss(nn.Module):
    """Adds up the losses that a detector works out itself, since they depend on its anchors and proposals."""

    def given_to_network(self, targets: Tensor) -> tuple[list[dict[str, Tensor]]]:
        """The detector's further argument in training: each patch's boxes, labels and unreviewed pixels."""
        records = [
            {
                "boxes": torch.as_tensor(boxes.corners, dtype=torch.float32, device=targets.device),
                "labels": torch.as_tensor(boxes.classes, device=targets.device),
                "unreviewed": torch.as_tensor(unreviewed, device=targets.device),
            }
            for boxes, unreviewed in map(boxes_in, targets.cpu().numpy())
        ]
        return (records,)

    def forward(self, outputs: list[Tensor], targets: Tensor, epoch: Tensor) -> Tensor:
        return torch.stack(outputs).sum()


class BoxMonitor:
    """F1 of the validation patches' boxes, at a range of thresholds."""

    metric = "f1"

    def __init__(self, fixed: Thresholds | None) -> None:
        self.candidates = np.array((fixed["score"],) if fixed else CANDIDATES)
        self.right, self.false = np.zeros((2, len(self.candidates)))
        self.true = 0

    def update(self, scores: Tensor, targets: Tensor) -> None:
        for patch, labels in zip(
            scores.permute(0, 2, 3, 1).cpu().numpy(), targets.cpu().numpy(), strict=True
        ):
            (true, unreviewed), found = boxes_in(labels), detections(patch)
            reviewed = [
                2 * (part := unreviewed[top:bottom, left:right]).sum() <= part.size
                for left, top, right, bottom in found.corners.round().astype(int).clip(0)
            ]
            every_true, every_found = np.ones(len(true), bool), np.ones(len(found), bool)
            comparison = Comparison(
                true, every_true, every_true, found, np.array(reviewed, bool), every_found
            )
            verdicts, passed = comparison.verdicts(), found.scores >= self.candidates[:, None]
            self.right += (passed & verdicts.right).sum(axis=1)
            self.false += (passed & verdicts.false).sum(axis=1)
            self.true += len(true)

    def best(self) -> tuple[float, Thresholds]:
        if not self.true:
            return np.nan, {"score": float(self.candidates[0])}
        f1 = 2 * self.right / (self.right + self.false + self.true)
        return float(f1.max()), {"score": float(self.candidates[f1.argmax()])}
