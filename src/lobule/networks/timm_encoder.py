"""What networks that start from a pretrained timm model have in common."""

import logging
from pathlib import Path
from typing import Any, Self

import timm
from torch import Tensor, nn
from torch.nn import functional

from lobule.errors import UserError, listed
from lobule.networks.timm_sources import (
    Normalisation,
    architecture_of,
    normalisation_beside,
    stated_normalisation,
)

LAYER_NORM_LR_SCALE = 0.1


class WithEncoder(nn.Module):
    """The base of networks that have a timm encoder.

    A network with a `frozen` encoder has `encode` and `decode`, so that training can keep what `encode` gives.

    Args:
        encoder: A timm model's name, `hf-hub:OWNER/MODEL` or `local-dir:FOLDER`.
        weights: "hub" for the encoder's own, a file, or "random".
        options: For `timm.create_model`.
        transformer_options: Further options if the encoder is a vision transformer.
    """

    # What comes before `mean` and `weights` in the names of the user's settings, for messages.
    model_prefix, network_prefix = "model.", "model.network."

    def __init__(
        self,
        encoder: str,
        weights: str,
        options: dict[str, Any],
        frozen: bool = False,
        transformer_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.name, self.weights, self.architecture = encoder, weights, architecture_of(encoder)
        if transformer_options and self.architecture.is_transformer:
            options = transformer_options | options
        self.options = options
        try:
            self.encoder: Any = timm.create_model(self.architecture.name, **self._arguments)
        except RuntimeError as error:
            raise ValueError(f"{error}. `timm.list_pretrained()` lists the encoders.") from error
        self.is_frozen = frozen
        self.encoder.requires_grad_(not frozen)
        expected: Any = self.encoder.pretrained_cfg
        self.input_side: int | None = expected["input_size"][-1] if expected.get("fixed_input_size") else None

    @property
    def _arguments(self) -> dict[str, Any]:
        return self.architecture.arguments | self.options

    def standalone(self, description: dict[str, Any]) -> dict[str, Any]:
        """This network's description, rewritten so that building it needs neither the hub nor a folder."""
        if not self.architecture.arguments:
            return description
        # What the network itself asks of timm, such as no classifier, must not be overruled by the stored options.
        stored = {key: value for key, value in self.architecture.arguments.items() if key not in self.options}
        options = stored | (description.get("options") or {})
        return description | {"encoder": self.architecture.name, "options": options}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.train(mode and not self.is_frozen)
        return self

    @property
    def encoder_lr_scale(self) -> float:
        """The share of `lr` at which Muon's AdamW trains the encoder; at 1 it is trained like the other layers.

        Pretrained transformers and ConvNeXts lose what they know at rates that suit batch-normalised layers.
        """
        has_layer_norm = any(isinstance(part, nn.LayerNorm) for part in self.encoder.modules())
        return LAYER_NORM_LR_SCALE if has_layer_norm and self.weights != "random" else 1.0

    def fitted(self, image: Tensor) -> Tensor:
        """The image, resized if the encoder takes one size only, as transformers do."""
        size = self._arguments.get("img_size", self.input_side)
        return functional.interpolate(image, size, mode="bilinear") if size else image

    def normalisation(self) -> Normalisation:
        """The mean and deviation that the weights' own configuration states. Without one, the user must say."""
        # timm would fill in ImageNet's for a config.json that states none.
        config = self._arguments.get("pretrained_cfg")
        own = stated_normalisation(config if isinstance(config, dict) else self.encoder.pretrained_cfg)
        if self.weights == "random":
            stated = stated_normalisation(self.encoder.pretrained_cfg)
        else:
            stated = (
                own if self.weights == "hub" else normalisation_beside(Path(self.weights), self.architecture)
            )
        if stated:
            return stated
        source, prefix = self.name if self.weights == "hub" else self.weights, self.model_prefix
        hint = (
            f" Only if they are the published weights of {self.name}, that is {_as_overrides(own, prefix)}."
            if own
            else ""
        )
        raise UserError(
            f"Nothing says how images were normalised for the weights in {source}. Give {prefix}mean=[R,G,B] and "
            f"{prefix}std=[R,G,B] as their authors state them, or keep their config.json beside them.{hint}"
        )

    def load_pretrained(self) -> None:
        """Fetch the encoder's weights."""
        if self.weights != "random":
            self.encoder.load_state_dict(self._fetch())

    def _fetch(self) -> dict[str, Tensor]:
        name, arguments = self.name, self.options
        if self.weights != "hub":
            # Under an `hf-hub:` or `local-dir:` name, timm would pass over the file.
            name = self.architecture.name
            arguments = self._arguments | {"pretrained_cfg_overlay": {"file": self.weights}}
        # It warns of the classifier's weights, which an encoder has no use for.
        logging.getLogger("timm").setLevel(logging.ERROR)
        try:
            weights, again = (
                timm.create_model(name, pretrained=True, **arguments).state_dict() for _ in range(2)
            )
            # For some encoders timm leaves whatever the file lacks at random, which two loads reveal.
            if missing := [name for name in weights if not weights[name].equal(again[name])]:
                raise KeyError(f"it has no {listed(missing, 3)}")
        # The hub, the file system and each weight format raise their own kinds.
        except Exception as error:
            raise UserError(
                f"Can't load weights for {self.name} from {self.weights}: {error!r:.300}\n"
                f"Download them where there is internet and give {self.network_prefix}weights=FILE, "
                f"or start without any by {self.network_prefix}weights=random."
            ) from error
        return weights


def _as_overrides(normalisation: Normalisation, prefix: str) -> str:
    mean, std = (",".join(f"{value:g}" for value in values) for values in normalisation)
    return f"{prefix}mean=[{mean}] {prefix}std=[{std}]"
