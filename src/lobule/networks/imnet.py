"""IM-Net, the Inception Micro-Net of Narayanan et al. 2021.

The authors' unpadded convolutions fix the input at 508 px. Padding them keeps every weight and makes the
network fully convolutional.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

STAGES = 4


@dataclass(frozen=True)
class Layers:
    """Makes convolutions in the published style (tanh, few batch norms) or one that trains much sooner."""

    published: bool

    def activation(self) -> nn.Module:
        """The nonlinearity after each convolution."""
        return nn.Tanh() if self.published else nn.ReLU(inplace=True)

    def conv(self, inputs: int, outputs: int, kernel: int = 3, norm: bool = False) -> nn.Module:
        """A padded convolution and its activation. The published style has batch norm only with `norm`."""
        norm = norm or not self.published
        conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=not norm)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs) if norm else nn.Identity(), self.activation())

    def pair(self, inputs: int, outputs: int, norm: bool = False) -> nn.Module:
        """Two such convolutions in a row."""
        return nn.Sequential(self.conv(inputs, outputs, norm=norm), self.conv(outputs, outputs))

    def regain(self, channels: int) -> nn.Module:
        """The 5 x 5 layer that wins back an unpadded border: most of the arithmetic, and idle once padded."""
        return nn.ConvTranspose2d(channels, channels, 5, padding=2) if self.published else nn.Identity()


class Inception(nn.Module):
    """Four parallel views of the input, concatenated, then two convolutions back down to `width`."""

    def __init__(self, layers: Layers, inputs: int, width: int, norm: bool, norm_after: bool) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            [
                layers.pair(inputs, width, norm),
                nn.Sequential(layers.conv(inputs, width, 1, norm), layers.conv(width, width)),
                nn.Sequential(nn.AvgPool2d(3, 1, 1, count_include_pad=False), layers.conv(inputs, width)),
                layers.conv(inputs, width),
            ]
        )
        self.reduce = layers.pair(4 * width, width, norm_after)

    def forward(self, features: Tensor) -> Tensor:
        return self.reduce(torch.cat([branch(features) for branch in self.branches], 1))


class EncoderStage(nn.Module):
    """Halves the features, and sets beside them new ones from the image resized to match."""

    main: nn.Module
    side: nn.Module

    def __init__(self, layers: Layers, inputs: int, width: int, first: bool, inception: bool) -> None:
        super().__init__()
        if inception:
            self.main = Inception(layers, inputs, width, norm=first, norm_after=False)
            self.side = Inception(layers, 3, width, norm=True, norm_after=True)
        else:
            self.main, self.side = (layers.pair(channels, width, norm=True) for channels in (inputs, 3))

    def forward(self, features: Tensor, image: Tensor) -> Tensor:
        pooled = functional.max_pool2d(self.main(features), 2)
        resized = functional.interpolate(image, pooled.shape[-2:], mode="bicubic")
        return torch.cat([pooled, self.side(resized)], 1)


class DecoderStage(nn.Module):
    """Doubles the features' size, and merges them with the encoder's at that size."""

    def __init__(self, layers: Layers, width: int) -> None:
        super().__init__()
        doubling = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.up = nn.Sequential(doubling, layers.pair(width, width), layers.regain(width))
        self.skip = layers.regain(width)
        self.merge = layers.conv(2 * width, width, 1)

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        return self.merge(torch.cat([self.up(features), self.skip(skip)], 1))


class IMNet(nn.Module):
    """A segmentation network that takes in the image again at every level. Training adds three auxiliary outputs.

    `width=64, published=True` has the authors' layers. Without `inception` it is Micro-Net (Raza et al. 2019), the
    paper's baseline.
    """

    def __init__(self, outputs: int, width: int = 8, published: bool = False, inception: bool = True) -> None:
        super().__init__()
        layers = Layers(published)
        widths = [width * 2**stage for stage in range(STAGES)]
        self.encoder = nn.ModuleList(
            EncoderStage(layers, size if stage else 3, size, first=not stage, inception=inception)
            for stage, size in enumerate(widths)
        )
        deepest = 4 * widths[-1]
        self.bridge = nn.Sequential(
            layers.pair(deepest // 2, deepest),
            nn.MaxPool2d(2),
            layers.pair(deepest, deepest),
            # The authors double the size here, to make up for what their unpadded layers trimmed.
            nn.ZeroPad2d((0, 1, 0, 1)),
            nn.Conv2d(deepest, deepest, 2),
            layers.pair(deepest, deepest),
            layers.regain(deepest),
        )
        self.decoder = nn.ModuleList(DecoderStage(layers, 2 * size) for size in reversed(widths))
        self.heads = nn.ModuleList(
            nn.Sequential(
                nn.ConvTranspose2d(2 * size, size, 2 << stage, stride=2 << stage),
                nn.Conv2d(size, outputs, 3, padding=1),
                nn.Tanh(),
            )
            for stage, size in enumerate(widths[:3])
        )
        self.dropout = nn.Dropout(0.5) if published else nn.Identity()
        self.auxiliary = nn.ModuleList(nn.Conv2d(outputs, outputs, 3, padding=1) for _ in self.heads)
        self.output = nn.Conv2d(len(self.heads) * outputs, outputs, 3, padding=1)

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        features, skips = image, []
        for stage in self.encoder:
            features = stage(features, image)
            skips.append(features)
        features, decoded = self.bridge(features), []
        for stage in self.decoder:
            features = stage(features, skips.pop())
            decoded.append(features)
        maps = [head(decoded.pop()) for head in self.heads]
        main = self.output(self.dropout(torch.cat(maps, 1)))
        if not self.training:
            return main
        return [main, *(last(self.dropout(one)) for last, one in zip(self.auxiliary, maps, strict=True))]
