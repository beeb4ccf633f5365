"""A timm encoder under a linear head."""

from typing import Any

from torch import Tensor, nn

from lobule.networks.timm_encoder import WithEncoder


class Classifier(WithEncoder):
    """Classifies a patch by a linear layer on a pretrained encoder's pooled features."""

    def __init__(
        self,
        outputs: int,
        encoder: str,
        weights: str = "hub",
        frozen: bool = False,
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(encoder, weights, {"num_classes": 0, **(options or {})}, frozen)
        self.head = nn.Linear(getattr(self.encoder, "head_hidden_size", self.encoder.num_features), outputs)

    def encode(self, image: Tensor) -> list[Tensor]:
        """The encoder's features, which training keeps if it is frozen."""
        return [self.encoder(self.fitted(image))]

    def decode(self, levels: list[Tensor], size: Any) -> Tensor:
        """The logits for such features."""
        return self.head(levels[0])

    def forward(self, image: Tensor) -> Tensor:
        return self.decode(self.encode(image), image.shape[-2:])
