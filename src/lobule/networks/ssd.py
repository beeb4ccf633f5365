"""The single-shot detector (Liu et al. 2016), from torchvision, over a timm encoder."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import ssd
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_iou

from lobule.networks.detector import LOWEST_SCORE, Detector, Record, in_doubt

ANCHORS_PER_OBJECT = 4


class SSD(Detector):
    """A one-stage detector. Its anchors have sizes in pixels; the original's are shares of an image of fixed size."""

    def __init__(
        self,
        outputs: int,
        encoder: str,
        anchors: Sequence[Sequence[float]],
        weights: str = "hub",
        overlap: float = 0.3,
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(outputs, encoder, weights, anchors, overlap, options)
        head = ssd.SSDHead(
            self.encoder.feature_info.channels(), self.anchors.num_anchors_per_location(), self.classes + 1
        )
        # Only its parts are called, because its `forward` resizes every image.
        self.parts = ssd.SSD(
            nn.Identity(),
            self.anchors,
            size=(1, 1),
            num_classes=self.classes + 1,
            head=head,
            score_thresh=LOWEST_SCORE,
            nms_thresh=overlap,
        )

    def losses(self, images: ImageList, levels: list[Tensor], targets: list[Record]) -> list[Tensor]:
        anchors, matches, before = self.anchors(images, levels), [], 0
        for own, target in zip(anchors, targets, strict=True):
            matched = torch.full_like(own[:, 0], -1, dtype=torch.long)
            if len(target["boxes"]):
                matched = self.parts.proposal_matcher(box_iou(target["boxes"], own))
            matches.append(torch.where(matched < 0, matched, matched + before))
            before += len(target["boxes"])
        # As one image: negatives are mined in proportion to positives, so an empty patch would give none.
        matched, doubtful = torch.cat(matches), torch.cat(list(map(in_doubt, anchors, targets)))
        used = (matched >= 0) | ~doubtful
        outputs = {name: value.flatten(0, 1)[used][None] for name, value in self.parts.head(levels).items()}
        joined = {name: torch.cat([target[name] for target in targets]) for name in ("boxes", "labels")}
        return list(
            self.parts.compute_loss([joined], outputs, [torch.cat(anchors)[used]], [matched[used]]).values()
        )

    def detect(self, images: ImageList, levels: list[Tensor], most: int) -> list[Record]:
        # A copy shares the weights, and lets threads predict windows of different sizes at once.
        parts = copy(self.parts)
        parts.topk_candidates, parts.detections_per_img = ANCHORS_PER_OBJECT * most, most
        return parts.postprocess_detections(
            parts.head(levels), self.anchors(images, levels), images.image_sizes
        )
