"""A detector works out its own losses, since they depend on its anchors and proposals."""

import torch
from torch import Tensor, nn

from lobule.tasks.boxes.targets import boxes_in


class DetectorLoss(nn.Module):
    def given_to_network(self, planes: Tensor) -> tuple[list[dict[str, Tensor]]]:
        targets = [
            {
                "boxes": torch.as_tensor(boxes.corners, dtype=torch.float32, device=planes.device),
                "labels": torch.as_tensor(boxes.classes, device=planes.device),
                "unreviewed": torch.as_tensor(unreviewed, device=planes.device),
            }
            for boxes, unreviewed in map(boxes_in, planes.cpu().numpy())
        ]
        return (targets,)

    def forward(self, outputs: list[Tensor], planes: Tensor, epoch: Tensor) -> Tensor:
        return torch.stack(outputs).sum()
