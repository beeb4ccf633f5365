"""What the box detectors share: an encoder's three coarsest levels, and detections written as a map."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import nms

from lobule.networks.timm_encoder import WithEncoder

LEVELS, SIDES = 3, 4
SHAPES = (0.5, 1.0, 2.0)
LOWEST_SCORE = 0.05
# A box with more unreviewed pixels than this may be on an object that nobody outlined.
MOST_UNREVIEWED = 0.2

Record = dict[str, Tensor]


class Detector(WithEncoder):
    """The base of the box detectors.

    Training passes `targets`, each image's `boxes`, `labels` and `unreviewed` mask, and gets the losses.
    Prediction gives a map that is zero except at each detection's centre pixel. There it has the score, in its
    class's channel, and then the box's left, top, right and bottom, measured from that pixel's corner.

    Args:
        anchors: For each of the three levels, finest first, the anchors' sides in pixels.
        overlap: Of two boxes with a higher IoU, the weaker is dropped.
    """

    exportable = False

    def __init__(
        self,
        outputs: int,
        encoder: str,
        weights: str,
        anchors: Sequence[Sequence[float]],
        overlap: float,
        options: dict[str, Any] | None,
    ) -> None:
        levels = {"features_only": True, "out_indices": list(range(-LEVELS, 0))}
        any_size = {"dynamic_img_size": True, "dynamic_img_pad": True}
        super().__init__(encoder, weights, levels | (options or {}), transformer_options=any_size)
        if len(anchors) != LEVELS or len(set(map(len, anchors))) != 1 or min(map(min, anchors)) <= 0:
            raise ValueError(f"anchors must be {LEVELS} equally long lists of sizes in pixels, finest first.")
        if not 0 < overlap <= 0.5:
            raise ValueError(f"overlap is {overlap}, and must be above 0 and at most 0.5.")
        self.classes, self.overlap = outputs - SIDES, overlap
        self.anchors = AnchorGenerator(tuple(map(tuple, anchors)), (SHAPES,) * LEVELS)

    def losses(self, images: ImageList, levels: list[Tensor], targets: list[Record]) -> list[Tensor]:
        """The terms of the training loss, from the encoder's `levels`."""
        raise NotImplementedError

    def detect(self, images: ImageList, levels: list[Tensor], most: int) -> list[Record]:
        """Each image's `boxes`, `scores` and `labels`, from `most` candidates."""
        raise NotImplementedError

    def forward(self, image: Tensor, targets: list[Record] | None = None) -> Tensor | list[Tensor]:
        count, _, height, width = image.shape
        images, levels = ImageList(image, [(height, width)] * count), self.encoder(image)
        # Half precision would round coordinates to whole pixels or worse.
        with torch.autocast(image.device.type, enabled=False):
            levels = [level.float() for level in levels]
            if targets is not None:
                return self.losses(images, levels, targets)
            # torchvision's fixed limits would drop objects from large windows and keep them in small ones.
            found = self.detect(images, levels, most=max(100, height * width // 128))
            maps = torch.stack([self._as_map(one, height, width) for one in found])
            # A score of NaN passes no threshold, and would look like an image with no objects.
            is_sound = (
                torch.stack([values.sum() for values in (*levels, *self.parameters())]).isfinite().all()
            )
            return torch.where(is_sound, maps, torch.nan)

    def _as_map(self, found: Record, height: int, width: int) -> Tensor:
        boxes, scores = found["boxes"], found["scores"]
        solid = (boxes[:, 2:] - boxes[:, :2] >= 1).all(1).nonzero()[:, 0]
        # Whatever their classes, since one object has only one.
        kept = solid[nms(boxes[solid], scores[solid], self.overlap)]
        centres = ((boxes[kept, :2] + boxes[kept, 2:]) / 2).long()
        classes = functional.one_hot(found["labels"][kept] - 1, self.classes)
        values = torch.cat([classes * scores[kept, None], boxes[kept] - centres.repeat(1, 2)], 1)
        places, place_of_box = (centres[:, 1] * width + centres[:, 0]).unique(return_inverse=True)
        # Of two boxes with one centre, the first has the higher score.
        ranks = torch.arange(len(kept), device=kept.device)
        first = places.scatter_reduce(0, place_of_box, ranks, "amin", include_self=False)
        dense = values.new_zeros(self.classes + SIDES, height * width)
        dense[:, places] = values[first].T
        return dense.view(-1, height, width)


def in_doubt(boxes: Tensor, target: Record) -> Tensor:
    """Which boxes lie too far on unreviewed pixels to serve as negatives."""
    unreviewed = target["unreviewed"]
    sums = functional.pad(unreviewed.cumsum(0).cumsum(1), (1, 0, 1, 0))
    limits = boxes.new_tensor(unreviewed.shape[::-1] * 2)
    left, top, right, bottom = boxes.clamp(min=0).minimum(limits).round().long().unbind(1)
    inside = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    return inside >= MOST_UNREVIEWED * (right - left) * (bottom - top)
