"""The network of Li et al. 2019, which classifies a patch's centre pixel, applied to all pixels at once.

Where it would halve the features, a pool keeps them all and the later layers are dilated to match. So every
pixel is classified as if a patch had been cut around it, and overlapping patches share their arithmetic.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

STRIDES = (1, 2, 4)


class DilatedMean(nn.Module):
    """A 3 x 3 average pool. PyTorch's own can't be dilated."""

    kernel: Tensor

    def __init__(self, channels: int, stride: int, dilation: int) -> None:
        super().__init__()
        self.channels, self.stride, self.dilation = channels, stride, dilation
        self.register_buffer("kernel", torch.full((channels, 1, 3, 3), 1 / 9), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        return functional.conv2d(
            features, self.kernel, None, self.stride, self.dilation, self.dilation, self.channels
        )


class NucleiCNN(nn.Module):
    """Segments nuclei with three convolutions and two dense layers.

    `width=32, norm=False, stride=1` is as published. With a `stride`, the pixels between are interpolated.
    """

    def __init__(self, outputs: int, width: int = 16, norm: bool = True, stride: int = 2) -> None:
        super().__init__()
        if stride not in STRIDES:
            raise ValueError(f"stride is {stride}, and must be one of {STRIDES}.")
        self.stride = stride
        layers: list[nn.Module] = []
        dilation = 1
        for stage, (inputs, size) in enumerate([(3, width), (width, width), (width, 2 * width)]):
            step = 2 if 2**stage < stride else 1
            layers += [
                nn.Conv2d(inputs, size, 5, padding=2 * dilation, dilation=dilation, bias=not norm),
                nn.BatchNorm2d(size) if norm else nn.Identity(),
                nn.ReLU(inplace=True),
                DilatedMean(size, step, dilation) if stage else nn.MaxPool2d(3, step, 1),
            ]
            dilation *= 2 // step
        self.layers = nn.Sequential(
            *layers,
            # The two dense layers, which have no activation between them.
            nn.Conv2d(2 * width, 2 * width, 4, padding=3 * dilation // 2, dilation=dilation),
            nn.Conv2d(2 * width, outputs, 1),
        )

    def forward(self, image: Tensor) -> Tensor:
        return functional.interpolate(self.layers(image), scale_factor=self.stride, mode="bilinear")
