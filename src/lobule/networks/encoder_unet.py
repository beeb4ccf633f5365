"""A timm encoder under a light decoder."""

import logging
from typing import Any

import timm
from torch import Tensor, nn
from torch.nn import functional

from lobule.errors import UserError, listed


def _refine(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
    )


def _resized(features: Tensor, like: Tensor) -> Tensor:
    return functional.interpolate(features, like.shape[-2:], mode="bilinear")


class EncoderUNet(nn.Module):
    """Sums the encoder's levels from the coarsest to the finest, at `width` channels.

    `weights` is "hub", a file, or "random". `options` go to `timm.create_model`.
    """

    def __init__(
        self,
        outputs: int,
        encoder: str,
        weights: str = "hub",
        width: int = 32,
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.name, self.weights, self.options = encoder, weights, options or {}
        try:
            self.encoder = self._create(pretrained=False)
        except RuntimeError as error:
            raise ValueError(f"{error}. `timm.list_pretrained()` lists the encoders.") from error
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

    def load_pretrained(self) -> tuple[list[float], list[float]]:
        """Fetch the encoder's weights, and return the mean and deviation that they expect."""
        if self.weights != "random":
            self.encoder.load_state_dict(self._fetch())
        expected = self.encoder.pretrained_cfg
        return list(expected["mean"]), list(expected["std"])

    def _fetch(self) -> dict[str, Tensor]:
        source = {} if self.weights == "hub" else {"pretrained_cfg_overlay": {"file": self.weights}}
        # It warns of the classifier's weights, which an encoder has no use for.
        logging.getLogger("timm").setLevel(logging.ERROR)
        try:
            weights, again = (self._create(pretrained=True, **source).state_dict() for _ in range(2))
            # For some encoders timm leaves whatever the file lacks at random, which two loads reveal.
            if missing := [name for name in weights if not weights[name].equal(again[name])]:
                raise KeyError(f"it has no {listed(missing, 3)}")
        # The hub, the file system and each weight format raise their own kinds.
        except Exception as error:
            raise UserError(
                f"Can't load weights for {self.name} from {self.weights}: {error!r:.300}\n"
                "Download them where there is internet and give model.network.weights=FILE, "
                "or start without any by model.network.weights=random."
            ) from error
        return weights

    def _create(self, **arguments: Any) -> Any:
        return timm.create_model(self.name, features_only=True, **self.options, **arguments)
