"""The loss of a cell detector, and its F1 on the validation patients."""

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lobule.annotations import IGNORE
from lobule.tasks.base import Thresholds
from lobule.tasks.plan import Plan
from lobule.tasks.points.decoding import CANDIDATES, SMOOTHING, SMOOTHING_UM, find_peaks
from lobule.tasks.points.labels import AT_POINT, CLASS, CLASS_RADIUS_UM, DISTANCE, STEPS_PER_PIXEL, Marks
from lobule.tasks.points.scoring import point_counts, points_scorer

SIGMA_UM = 1.5
# Most pixels are easy background, which makes the mean of the peak loss small beside that of the class loss.
PEAK_WEIGHT = 5.0
FARTHEST = 8
# Nuclei don't lie so close that more than one pixel in this many is at a point.
PIXELS_PER_POINT = 32


class PeakLoss(nn.Module):
    """Cross-entropy against a Gaussian peak at every cell and its class, plus a weighted `hausdorff` term."""

    def __init__(self, plan: Plan, hausdorff: float) -> None:
        super().__init__()
        self.hausdorff = hausdorff
        self.sigma = max(1.0, plan.scale.pixels_in(SIGMA_UM)) * STEPS_PER_PIXEL

    def forward(self, outputs: list[Tensor], targets: Tensor, epoch: Tensor) -> Tensor:
        reviewed = targets[..., CLASS] != IGNORE
        classes = targets[..., CLASS].long() * reviewed
        peaks = torch.exp(-((targets[..., DISTANCE] / self.sigma) ** 2) / 2) * (targets[..., DISTANCE] < 255)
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
        if self.hausdorff:
            distance = targets[..., DISTANCE] / STEPS_PER_PIXEL
            at_points = (targets[..., DISTANCE] <= AT_POINT) & (classes > 0)
            presence = outputs[0][:, -1].float().sigmoid() * reviewed
            main = main + self.hausdorff * weighted_hausdorff(presence, distance, at_points) / FARTHEST
        return main + sum(auxiliary) / epoch


def weighted_hausdorff(presence: Tensor, distance: Tensor, at_points: Tensor) -> Tensor:
    """The averaged Hausdorff distance of Ribera et al. 2019, in pixels, between a map and the true points.

    For a map of 0 and 1 it is the mean distance from a predicted pixel to the nearest point, plus the mean
    distance from a point to the nearest predicted pixel. Distances stop at `FARTHEST`.
    """
    distance = distance.clamp(max=FARTHEST)
    to_points = (presence * distance).sum() / presence.sum().clamp(min=1)
    # A fixed number of pixels, those at points first, since a CUDA graph can't wait to hear how many there are.
    is_point, places = at_points.flatten().float().topk(max(1, at_points.numel() // PIXELS_PER_POINT))
    height, width = presence.shape[1:]
    image, row, column = places // (height * width), places // width % height, places % width
    offsets = torch.arange(2 * FARTHEST + 1, device=presence.device)
    down, across = offsets[:, None], offsets[None, :]
    padded = functional.pad(presence, [FARTHEST] * 4)
    corners = (image * padded.shape[1] + row) * padded.shape[2] + column
    squares = corners[:, None] + (down * padded.shape[2] + across).flatten()
    around = padded.flatten().gather(0, squares.flatten()).view(squares.shape)
    closeness = FARTHEST - torch.hypot((down - FARTHEST).float(), (across - FARTHEST).float()).flatten()
    nearest = (FARTHEST - around * closeness.clamp(min=0)).amin(1)
    return to_points + (nearest * is_point).sum() / is_point.sum().clamp(min=1)


class PeakMonitor:
    """F1 of the validation patches' cells, at a range of thresholds.

    The threshold is chosen for finding cells, and the checkpoint by that threshold's mean F1 over classes.
    """

    metric = "f1_macro"

    def __init__(self, plan: Plan, fixed: Thresholds | None) -> None:
        self.plan, self.classes = plan, plan.class_map.names
        self.candidates = (fixed["peak"],) if fixed else CANDIDATES
        self.counts = np.zeros((len(self.candidates), len(self.classes) + 1, 6))

    def update(self, scores: Tensor, targets: Tensor) -> None:
        radius = self.plan.scale.pixels_in(CLASS_RADIUS_UM)
        for patch, labels in zip(
            scores.permute(0, 2, 3, 1).cpu().numpy(), targets.cpu().numpy(), strict=True
        ):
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


def _marked(targets: np.ndarray) -> Marks:
    """The true cells, from the pixels nearest to them."""
    classes = targets[..., CLASS]
    centres = (targets[..., DISTANCE] <= AT_POINT) & (classes > 0) & (classes != IGNORE)
    xy = cv2.connectedComponentsWithStats(centres.view(np.uint8))[3][1:]
    return Marks(xy + 0.5, classes[tuple(xy.astype(int).T[::-1])])
