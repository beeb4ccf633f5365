"""A timm encoder under a linear head."""

from typing import Any

from torch import Tensor, nn

from lobule.networks.timm_encoder import WithEncoder


class Classifier(WithEncoder):
    def __init__(
        self, outputs: int, encoder: str, weights: str = "hub", options: dict[str, Any] | None = None
    ) -> None:
        super().__init__(encoder, weights, {"num_classes": 0, **(options or {})})
        self.head = nn.Linear(getattr(self.encoder, "head_hidden_size", self.encoder.num_features), outputs)

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.encoder(image))
