"""Pathology's published encoders, built as their model cards say, and the reading of their weights."""

import re
from typing import Any, NamedTuple

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import SwiGLUPacked
from torch import Tensor, nn


class EncoderPreset(NamedTuple):
    """A vision transformer on the hub, with the options that build it in timm. All take 224 px at 0.5 µm/px."""

    name: str
    repository: str
    architecture: str
    options: dict[str, Any]
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD


_LAYER_SCALE = {"init_values": 1e-5}
_SWIGLU = {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}

PRESETS = (
    EncoderPreset("dinov2", "facebook/dinov2-small", "vit_small_patch14_dinov2", {}),
    EncoderPreset("uni", "MahmoodLab/UNI", "vit_large_patch16_224", _LAYER_SCALE),
    EncoderPreset(
        "uni2",
        "MahmoodLab/UNI2-h",
        "vit_giant_patch14_224",
        {"depth": 24, "num_heads": 24, "embed_dim": 1536, "mlp_ratio": 2.66667 * 2}
        | {"reg_tokens": 8, "no_embed_class": True, **_LAYER_SCALE, **_SWIGLU},
    ),
    EncoderPreset(
        "virchow2",
        "paige-ai/Virchow2",
        "vit_huge_patch14_224",
        # Without pooling it gives every token, and `PatchEncoder` joins the class token to the patches' mean.
        {"global_pool": "", "mlp_ratio": 5.3375, "reg_tokens": 4, **_LAYER_SCALE, **_SWIGLU},
    ),
    EncoderPreset(
        "h_optimus",
        "bioptimus/H-optimus-0",
        "vit_giant_patch14_reg4_dinov2",
        {"global_pool": "token", **_LAYER_SCALE},
        mean=(0.707223, 0.578729, 0.703617),
        std=(0.211883, 0.230117, 0.177517),
    ),
    EncoderPreset(
        "gigapath",
        "prov-gigapath/prov-gigapath",
        "vit_giant_patch14_dinov2",
        {"patch_size": 16, "mlp_ratio": 5.33334},
    ),
    EncoderPreset("phikon", "owkin/phikon", "vit_base_patch16_224", {}),
)


def find_preset(encoder: str) -> EncoderPreset | None:
    """The preset with this name or repository, whatever the case and punctuation."""

    def key(name: str) -> str:
        return re.sub(r"^hf[-_]hub:|[-_ ]", "", name.lower())

    for preset in PRESETS:
        if key(encoder) in map(key, (preset.name, preset.repository, preset.repository.partition("/")[2])):
            return preset
    return None


# Phikon and DINOv2 are published for the transformers library, which names the same weights differently.
_TIMM_NAMES = {
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^encoder\.layer": "blocks",
    r"^layernorm": "norm",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention": "attn",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}


def with_timm_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A vision transformer's weights as timm names them, whether timm or transformers saved them."""
    renamed = {}
    for name, tensor in weights.items():
        if not name.startswith(("pooler.", "embeddings.mask_token")):
            for pattern, replacement in _TIMM_NAMES.items():
                name = re.sub(pattern, replacement, name)
            renamed[name] = tensor
    for name in [name for name in renamed if ".query." in name]:
        parts = [renamed.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        renamed[name.replace("query", "qkv")] = torch.cat(parts)
    return renamed
