"""DRDIN, the dense inception network that Narayanan et al. 2021 detect cells with."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class SummedInception(nn.Module):
    """Three parallel branches of convolutions, summed.

    `norm` puts batch norm after every convolution, and `norm_between` only between the paired ones.
    """

    def __init__(self, inputs: int, width: int, norm: bool, norm_between: bool = False) -> None:
        super().__init__()

        def conv(channels: int, kernel: int) -> nn.Module:
            layer = nn.Conv2d(channels, width, kernel, padding=kernel // 2, bias=not norm)
            return nn.Sequential(
                layer, nn.BatchNorm2d(width) if norm else nn.Identity(), nn.ReLU(inplace=True)
            )

        def pair(kernel: int) -> nn.Module:
            between = [nn.BatchNorm2d(width)] if norm_between else []
            return nn.Sequential(conv(inputs, kernel), *between, conv(width, 3))

        self.branches = nn.ModuleList([pair(1), pair(3), conv(inputs, 1)])

    def forward(self, features: Tensor) -> Tensor:
        first, second, third = (branch(features) for branch in self.branches)
        return first + second + third


class DRDIN(nn.Module):
    """A U-Net of inception blocks with extra links between levels.

    `width=16, norm=False` has the authors' layers. Batch norm makes it train much sooner.
    """

    def __init__(self, outputs: int, width: int = 16, norm: bool = True) -> None:
        super().__init__()
        w1, w2, w3, w4 = (width * 2**level for level in range(4))
        self.encoder = nn.ModuleList(
            SummedInception(a, b, norm) for a, b in ((3, w1), (w1, w2), (w2, w3), (w3, w4))
        )
        self.decoder = nn.ModuleList(
            SummedInception(a, b, norm) for a, b in ((2 * w3 + w1, w3), (3 * w2, w2), (2 * w1, w1))
        )
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * size, size, 2, stride=2) for size in (w3, w2, w2, w1))
        self.output = nn.Conv2d(w1, outputs, 1)

    def forward(self, image: Tensor) -> Tensor:
        levels = [self.encoder[0](image)]
        for block in self.encoder[1:]:
            levels.append(block(functional.avg_pool2d(levels[-1], 2)))
        full, half, quarter, eighth = levels
        # The last input of each of these two is a "dense" link, from another level of the encoder.
        features = self.decoder[0](
            torch.cat([self.up[0](eighth), quarter, functional.avg_pool2d(full, 4)], 1)
        )
        features = self.decoder[1](torch.cat([self.up[1](features), half, self.up[2](quarter)], 1))
        return self.output(self.decoder[2](torch.cat([self.up[3](features), full], 1)))
