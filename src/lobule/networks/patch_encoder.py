"""The frozen network of `lobule embed`: from a patch's pixels to its features."""

from functools import cached_property
from typing import Any

import timm
import torch
import xxhash
from timm.models.vision_transformer import checkpoint_filter_fn
from torch import Tensor

from lobule.errors import UserError, listed
from lobule.files import digest
from lobule.networks.timm_encoder import WithEncoder
from lobule.networks.timm_presets import PRESETS, find_preset, with_timm_names

USUAL_SIDE = 224


class PatchEncoder(WithEncoder):
    """A preset or any timm encoder, with its weights and normalisation. It takes uint8 (patch, side, side, 3).

    Args:
        side: A patch's side in pixels. By default it is 224, or the only size that the encoder takes.
        mean, std: In place of the normalisation that comes with the weights.
    """

    model_prefix = network_prefix = ""
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        encoder: str,
        weights: str,
        options: dict[str, Any],
        side: int | None,
        mean: list[float],
        std: list[float],
    ) -> None:
        self.preset, self.given_options = find_preset(encoder), options
        name, built_in = (self.preset.architecture, self.preset.options) if self.preset else (encoder, {})
        sized = {"img_size": side or USUAL_SIDE}
        try:
            super().__init__(name, weights, {"num_classes": 0, **built_in, **options}, True, sized)
        except (ValueError, TypeError, AssertionError) as error:
            raise UserError(
                f"encoder={encoder} can't be built: {error} The presets: {listed(each.name for each in PRESETS)}."
            ) from error
        self.side: int = side or self.options.get("img_size") or self.input_side or USUAL_SIDE
        if self.architecture.is_transformer and self.side % (token := self.encoder.patch_embed.patch_size[0]):
            raise UserError(f"patch={self.side}: {encoder} needs a multiple of {token} pixels.")
        self.load_pretrained()
        if not mean:
            own = (self.preset.mean, self.preset.std) if self.preset else self.normalisation()
            mean, std = map(list, own)
        for key, values in (("mean", mean), ("std", std)):
            self.register_buffer(key, 255 * torch.tensor(values).view(1, 3, 1, 1))
        self.eval()

    @cached_property
    def identity(self) -> str:
        """Its name and a digest of its weights, options and normalisation, such as "uni (1a2b3c4d)"."""
        hasher = xxhash.xxh3_128()
        for tensor in self.state_dict().values():
            hasher.update(tensor.numpy(force=True).tobytes())
        name = self.preset.name if self.preset else self.architecture.name.partition(".")[0]
        return f"{name} ({digest(hasher.hexdigest(), self.given_options)[:8]})"

    def load_pretrained(self) -> None:
        if not self.preset or self.weights == "random":
            return super().load_pretrained()
        repository = self.preset.repository
        try:
            if self.weights == "hub":
                weights = timm.models.load_state_dict_from_hf(repository, weights_only=True)
            else:
                weights = timm.models.load_state_dict(self.weights, weights_only=True)
            # timm's filter fits the position embedding to the side of a patch.
            self.encoder.load_state_dict(checkpoint_filter_fn(with_timm_names(weights), self.encoder))
        # The hub, the file system and each weight format raise their own kinds.
        except Exception as error:
            raise UserError(
                f"Can't load weights for {self.preset.name} from {self.weights}: {error!r:.300}\n"
                f"If {repository} is gated, accept its terms on Hugging Face and run `hf auth login`. "
                "Without internet, download its weights elsewhere and give weights=FILE."
            ) from error

    def forward(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.encoder(self.fitted((pixels.permute(0, 3, 1, 2) - self.mean) / self.std))
        if features.ndim == 3:  # Unpooled tokens: the class token comes first, and then any registers.
            patches = features[:, self.encoder.num_prefix_tokens :]
            return torch.cat([features[:, 0], patches.mean(1)], dim=1)
        return features
