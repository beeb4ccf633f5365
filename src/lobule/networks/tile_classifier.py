"""A pretrained encoder with its early layers frozen, under the head of Mittal et al. 2019."""

from itertools import takewhile
from typing import Any, Self

from torch import Tensor, nn
from torch.nn import functional

from lobule.networks.timm_encoder import WithEncoder

HIDDEN = 1024


class TileClassifier(WithEncoder):
    """Classifies a tile by two dense layers on a pretrained encoder's pooled features.

    Args:
        frozen: How many of the first convolutions, with their batch norms, stay as pretrained.
        smallest: The least side that the encoder takes. Smaller patches are enlarged.
    """

    def __init__(
        self,
        outputs: int,
        encoder: str,
        weights: str = "hub",
        frozen: int = 0,
        smallest: int = 32,
        dropout: float = 0.2,
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(encoder, weights, {"features_only": True, "out_indices": [-1], **(options or {})})
        self.smallest = smallest
        self.head = nn.Sequential(
            nn.Linear(self.encoder.feature_info.channels()[-1], HIDDEN),
            nn.ReLU(inplace=True),
            nn.Dropout(dropout),
            nn.Linear(HIDDEN, outputs),
        )
        if weights == "random" and not any(
            isinstance(part, nn.BatchNorm2d) for part in self.encoder.modules()
        ):
            # From timm's start, which keeps the gradients' size, the signal fades on its way through VGG.
            for layer in self.encoder.modules():
                if isinstance(layer, nn.Conv2d):
                    nn.init.kaiming_normal_(layer.weight, mode="fan_in")
        # Frozen at random, layers would never learn.
        self.fixed = [] if weights == "random" else _first_layers(self.encoder, frozen)
        for layer in self.fixed:
            layer.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.fixed:
            layer.eval()
        return self

    def forward(self, image: Tensor) -> Tensor:
        # An exported graph can follow this arithmetic, where `max` would fix the size that it was traced at.
        size = [side + (side < self.smallest) * (self.smallest - side) for side in image.shape[2:]]
        features = self.encoder(self.fitted(functional.interpolate(image, size, mode="bilinear")))[-1]
        channels_last = getattr(self.encoder, "output_fmt", "NCHW") == "NHWC"
        return self.head(features.mean((1, 2) if channels_last else (2, 3)))


def _first_layers(encoder: nn.Module, count: int) -> list[nn.Module]:
    """The layers with weights that come before convolution number `count` + 1."""
    layers = [layer for layer in encoder.modules() if list(layer.parameters(recurse=False))]
    convolutions = [layer for layer in layers if isinstance(layer, nn.Conv2d)]
    if not 0 <= count <= len(convolutions):
        raise ValueError(f"frozen is {count}, and must be from 0 to the encoder's {len(convolutions)}.")
    return list(takewhile(lambda layer: layer not in convolutions[count:], layers))
