"""What networks that start from a pretrained timm model have in common."""

import logging
from typing import Any, Self

import timm
from torch import Tensor, nn
from torch.nn import functional

from lobule.errors import UserError, listed


class WithEncoder(nn.Module):
    """`weights` is "hub", a file, or "random". `options` go to `timm.create_model`.

    A network with a `frozen` encoder has `encode` and `decode`, so that training can keep what `encode` gives.
    """

    def __init__(self, encoder: str, weights: str, options: dict[str, Any], frozen: bool = False) -> None:
        super().__init__()
        self.name, self.weights, self.options = encoder, weights, options
        try:
            self.encoder: Any = timm.create_model(encoder, **options)
        except RuntimeError as error:
            raise ValueError(f"{error}. `timm.list_pretrained()` lists the encoders.") from error
        self.is_frozen = frozen
        self.encoder.requires_grad_(not frozen)
        expected: Any = self.encoder.pretrained_cfg
        self.input_side: int | None = expected["input_size"][-1] if expected.get("fixed_input_size") else None

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.train(mode and not self.is_frozen)
        return self

    @property
    def is_delicate(self) -> bool:
        """Pretrained transformers and ConvNeXts lose what they know at rates that suit batch-normalised layers."""
        return self.weights != "random" and any(
            isinstance(part, nn.LayerNorm) for part in self.encoder.modules()
        )

    def fitted(self, image: Tensor) -> Tensor:
        """Resized, if the encoder takes one size only, as transformers do."""
        side = self.options.get("img_size", self.input_side)
        return functional.interpolate(image, (side, side), mode="bilinear") if side else image

    def load_pretrained(self) -> tuple[list[float], list[float]]:
        """Fetch the encoder's weights, and return the mean and deviation that they expect."""
        if self.weights != "random":
            self.encoder.load_state_dict(self._fetch())
        expected = self.encoder.pretrained_cfg
        return list(expected["mean"]), list(expected["std"])

    def _fetch(self) -> dict[str, Tensor]:
        source: dict[str, Any] = (
            {} if self.weights == "hub" else {"pretrained_cfg_overlay": {"file": self.weights}}
        )
        # It warns of the classifier's weights, which an encoder has no use for.
        logging.getLogger("timm").setLevel(logging.ERROR)
        try:
            weights, again = (
                timm.create_model(self.name, pretrained=True, **self.options, **source).state_dict()
                for _ in range(2)
            )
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
