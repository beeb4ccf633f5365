"""A timm encoder under a light decoder."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from lobule.networks.timm_encoder import WithEncoder

TOKEN_PIXELS = 16
# Of the added levels at strides 2, 4 and 8.
DETAIL_CHANNELS = (24, 48, 64)


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
    )


def _resized(features: Tensor, size: Any) -> Tensor:
    return functional.interpolate(features, size, mode="bilinear")


class EncoderUNet(WithEncoder):
    """Sums the encoder's levels from the coarsest to the finest, at `width` channels.

    With `detail`, convolutions on the image supply the fine levels that a ConvNeXt or a transformer lacks.
    """

    def __init__(
        self,
        outputs: int,
        encoder: str,
        weights: str = "hub",
        width: int = 32,
        frozen: bool = False,
        options: dict[str, Any] | None = None,
        detail: bool = False,
    ) -> None:
        options = {"features_only": True, **(options or {})}
        super().__init__(encoder, weights, options, frozen, transformer_options={"dynamic_img_size": True})
        strides = set(self.encoder.feature_info.reduction())
        self.token_side = min(strides) if len(strides) == 1 else None
        finest = TOKEN_PIXELS if self.token_side else min(strides)
        # Training on frozen features never sees the image.
        added = DETAIL_CHANNELS[: max(0, finest.bit_length() - 2)] if detail and not frozen else ()
        self.detail = nn.ModuleList(
            nn.Sequential(_block(inputs, count, 2), _block(count, count))
            for inputs, count in pairwise((3, *added))
        )
        # The added levels come last, so that the encoder's keep their names for `start_from`.
        channels = [*self.encoder.feature_info.channels(), *added]
        self.channels_last = getattr(self.encoder, "output_fmt", "NCHW") == "NHWC"
        self.lateral = nn.ModuleList(
            nn.Sequential(nn.Conv2d(count, width, 1, bias=False), nn.BatchNorm2d(width)) for count in channels
        )
        self.refine = nn.ModuleList(_block(width, width) for _ in channels)
        self.output: nn.Module = nn.Conv2d(width, outputs, 1)
        if self.token_side and not added:
            # A transformer's levels are all coarse, so each token draws a square of 8 by 8 outputs.
            self.output = nn.Sequential(nn.Conv2d(width, outputs * 64, 3, padding=1), nn.PixelShuffle(8))

    def encode(self, image: Tensor) -> list[Tensor]:
        """The encoder's levels, which training keeps if it is frozen."""
        if not self.token_side:
            return self.encoder(image)
        # One token for every 16 pixels, whatever the transformer's own patch is, so that windows share a lattice.
        size = [side // TOKEN_PIXELS * self.token_side for side in image.shape[-2:]]
        return self.encoder(functional.interpolate(image, size, mode="bilinear"))

    def decode(self, levels: list[Tensor], size: Any, fine: Iterable[Tensor] = ()) -> Tensor:
        """Logits of this `size`, from the encoder's levels and any `fine` ones that `detail` adds."""
        merged = None
        coarse = [level.permute(0, 3, 1, 2) if self.channels_last else level for level in levels]
        stages = list(zip([*coarse, *fine], self.lateral, self.refine, strict=True))
        for level, lateral, refine in reversed(stages[len(coarse) :] + stages[: len(coarse)]):
            features = lateral(level)
            merged = refine(features if merged is None else features + _resized(merged, features.shape[-2:]))
        return _resized(self.output(merged), size)

    def forward(self, image: Tensor) -> Tensor:
        fine = [image]
        for stage in self.detail:
            fine.append(stage(fine[-1]))
        return self.decode(self.encode(image), image.shape[-2:], fine[1:])
