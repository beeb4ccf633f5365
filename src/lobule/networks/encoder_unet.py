"""A timm encoder under a light decoder."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from lobule.networks.timm_encoder import WithEncoder


def _refine(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
    )


def _resized(features: Tensor, like: Tensor) -> Tensor:
    return functional.interpolate(features, like.shape[-2:], mode="bilinear")


class EncoderUNet(WithEncoder):
    """Sums the encoder's levels from the coarsest to the finest, at `width` channels."""

    def __init__(
        self,
        outputs: int,
        encoder: str,
        weights: str = "hub",
        width: int = 32,
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(encoder, weights, {"features_only": True, **(options or {})})
        channels = self.encoder.feature_info.channels()
        self.channels_last = getattr(self.encoder, "output_fmt", "NCHW") == "NHWC"
        self.lateral = nn.ModuleList(
            nn.Sequential(nn.Conv2d(count, width, 1, bias=False), nn.BatchNorm2d(width)) for count in channels
        )
        self.refine = nn.ModuleList(_refine(width) for _ in channels)
        self.output = nn.Conv2d(width, outputs, 1)

    def forward(self, image: Tensor) -> Tensor:
        merged = None
        for level, lateral, refine in reversed(
            list(zip(self.encoder(image), self.lateral, self.refine, strict=True))
        ):
            features = lateral(level.permute(0, 3, 1, 2) if self.channels_last else level)
            merged = refine(features if merged is None else features + _resized(merged, features))
        return _resized(self.output(merged), image)
