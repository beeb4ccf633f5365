"""The cell classifier of SC-CNN (Sirinukunwattana et al. 2016), as Narayanan et al. 2021 built it."""

import math

from torch import Tensor, nn
from torch.nn import functional

SIDE = 51


class SCCNN(nn.Module):
    """Classifies the cell at a patch's centre. `width=32, norm=False` has the authors' layers.

    In prediction it averages the probabilities of every crop shifted by up to `neighbourhood` pixels each way.
    """

    def __init__(
        self, outputs: int, width: int = 16, norm: bool = True, dropout: float = 0.2, neighbourhood: int = 1
    ) -> None:
        super().__init__()
        if neighbourhood < 0:
            raise ValueError(f"neighbourhood is {neighbourhood}, and must be 0 or more pixels.")
        self.neighbourhood = neighbourhood
        stages = (3, width, 2), (width, 2 * width, 2), (2 * width, 4 * width, 3)
        self.convolutions = nn.ModuleList(nn.Conv2d(*stage, bias=not norm) for stage in stages)
        self.norms = nn.ModuleList(nn.BatchNorm2d(size) if norm else nn.Identity() for _, size, _ in stages)
        self.dense = nn.Conv2d(4 * width, 32 * width, 5)
        self.head = nn.Sequential(
            nn.ReLU(inplace=True),
            nn.Dropout(dropout),
            nn.Conv2d(32 * width, 16 * width, 1),
            nn.ReLU(inplace=True),
            nn.Dropout(dropout),
            nn.Conv2d(16 * width, outputs, 1),
        )

    def forward(self, image: Tensor) -> Tensor:
        shift = 0 if self.training else self.neighbourhood
        logits = self._every_crop(_centre(image, SIDE // 2 + shift), dilated=shift > 0).flatten(2)
        if self.training:
            return logits[..., 0]
        return logits.log_softmax(1).logsumexp(2) - 2 * math.log(2 * shift + 1)

    def _every_crop(self, features: Tensor, dilated: bool) -> Tensor:
        """Dilating instead of striding gives an output for each crop, and computes what they share once."""
        step, dilation = 1 if dilated else 2, 1
        for conv, norm in zip(self.convolutions, self.norms, strict=True):
            features = norm(_dilated(conv, features, dilation))
            features = functional.max_pool2d(features, 2, step, dilation=dilation).relu()
            dilation *= 2 // step
        return self.head(_dilated(self.dense, features, dilation))


def _dilated(conv: nn.Module, features: Tensor, dilation: int) -> Tensor:
    assert isinstance(conv, nn.Conv2d)
    return functional.conv2d(features, conv.weight, conv.bias, dilation=dilation)


def _centre(image: Tensor, reach: int) -> Tensor:
    """The pixels within `reach` of the middle one, with zeros where a small patch has none."""
    row, column, side = image.shape[2] // 2, image.shape[3] // 2, 2 * reach + 1
    return functional.pad(image, [reach] * 4)[..., row : row + side, column : column + side]
