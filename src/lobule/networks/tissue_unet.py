"""The inception U-Net that Narayanan et al. 2021 tell tissue from glass, pen and artefacts with."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from lobule.networks.drdin import SummedInception


class TissueUNet(nn.Module):
    """A U-Net of inception blocks.

    `width=16, published=True` has the authors' layers. Otherwise every convolution has batch norm.
    """

    def __init__(self, outputs: int, width: int = 8, published: bool = False) -> None:
        super().__init__()

        def block(inputs: int, size: int) -> nn.Module:
            return SummedInception(inputs, size, norm=not published, norm_between=published)

        widths = [width * 2**level for level in range(4)]
        self.encoder = nn.ModuleList(map(block, [3, *widths], widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * size, size, 2, stride=2) for size in widths[-2::-1])
        self.decoder = nn.ModuleList(block(2 * size, size) for size in widths[-2::-1])
        self.output = nn.Conv2d(width, outputs, 1)

    def forward(self, image: Tensor) -> Tensor:
        levels = [self.encoder[0](image)]
        for block in self.encoder[1:]:
            levels.append(block(functional.avg_pool2d(levels[-1], 2)))
        features = levels.pop()
        for up, block in zip(self.up, self.decoder, strict=True):
            features = block(torch.cat([up(features), levels.pop()], 1))
        return self.output(features)
