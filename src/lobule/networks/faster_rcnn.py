"""Faster R-CNN (Ren et al. 2015), from torchvision, over a timm encoder and a feature pyramid."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from torch import Tensor
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork, RPNHead
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign

from lobule.networks.detector import LEVELS, LOWEST_SCORE, Detector, Record, in_doubt

POOLED = 7
NAMES = [str(level) for level in range(LEVELS)]


class Proposer(RegionProposalNetwork):
    """Proposes `most` boxes per image, and learns no negative from what wasn't reviewed."""

    most = 0

    def pre_nms_top_n(self) -> int:
        return 2 * self.most

    def post_nms_top_n(self) -> int:
        return self.most

    def assign_targets_to_anchors(
        self, anchors: list[Tensor], targets: list[Record]
    ) -> tuple[list[Tensor], list[Tensor]]:
        labels, boxes = super().assign_targets_to_anchors(anchors, targets)
        for own, target, label in zip(anchors, targets, labels, strict=True):
            label[(label == 0) & in_doubt(own, target)] = -1
        return labels, boxes


class FasterRCNN(Detector):
    """A two-stage detector. Its pyramid has `width` channels, and it learns from `samples` proposals in each patch."""

    def __init__(
        self,
        outputs: int,
        encoder: str,
        anchors: Sequence[Sequence[float]],
        weights: str = "hub",
        width: int = 64,
        samples: int = 32,
        overlap: float = 0.3,
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(outputs, encoder, weights, anchors, overlap, options)
        self.samples = samples
        self.pyramid = FeaturePyramidNetwork(self.encoder.feature_info.channels(), width)
        self.proposer = Proposer(
            self.anchors,
            RPNHead(width, self.anchors.num_anchors_per_location()[0]),
            fg_iou_thresh=0.7,
            bg_iou_thresh=0.3,
            batch_size_per_image=2 * samples,
            positive_fraction=0.5,
            pre_nms_top_n={},
            post_nms_top_n={},
            nms_thresh=0.7,
        )
        self.proposer.most = 4 * samples
        self.judge = RoIHeads(
            # Boxes as large as the middle level's anchors are read from that level.
            MultiScaleRoIAlign(NAMES, POOLED, 2, canonical_scale=min(anchors[1]), canonical_level=4),
            TwoMLPHead(width * POOLED**2, 4 * width),
            FastRCNNPredictor(4 * width, self.classes + 1),
            fg_iou_thresh=0.5,
            bg_iou_thresh=0.5,
            batch_size_per_image=samples,
            positive_fraction=0.25,
            bbox_reg_weights=None,
            score_thresh=LOWEST_SCORE,
            nms_thresh=overlap,
            detections_per_img=0,
        )

    def losses(self, images: ImageList, levels: list[Tensor], targets: list[Record]) -> list[Tensor]:
        features = self.pyramid(dict(zip(NAMES, levels, strict=True)))
        proposals, first = self.proposer(images, features, targets)
        proposals = [own[~in_doubt(own, target)] for own, target in zip(proposals, targets, strict=True)]
        _, second = self.judge(features, proposals, images.image_sizes, targets)
        losses = [*first.values(), *second.values()]
        if any(len(target["boxes"]) for target in targets):
            return losses
        # With no object and nothing reviewed, these are means of nothing.
        return [loss.nan_to_num() for loss in losses]

    def detect(self, images: ImageList, levels: list[Tensor], most: int) -> list[Record]:
        # Copies share the weights, and let threads predict windows of different sizes at once.
        proposer, judge = copy(self.proposer), copy(self.judge)
        proposer.most, proposer.score_thresh, judge.detections_per_img = most, LOWEST_SCORE, most
        features = self.pyramid(dict(zip(NAMES, levels, strict=True)))
        return judge(features, proposer(images, features)[0], images.image_sizes)[0]
