"""The presets of `lobule embed`, shrunken, against networks that are built as their authors' instructions say."""

from functools import partial

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.layers import GluMlp, SwiGLUPacked
from timm.models import VisionTransformer
from torch import nn
from torch.nn import functional
from torchvision import transforms

from lobule.errors import UserError
from lobule.networks.patch_encoder import PatchEncoder
from lobule.networks.timm_presets import find_preset

SHRUNKEN = {"embed_dim": 48, "depth": 2}
PATCH = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
H_OPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
GATED = {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}

# The transformer's arguments, the normalisation, the published number of weights and that of features.
CARDS = {
    "UNI": ({"patch_size": 16, "num_heads": 16}, IMAGENET, 303e6, 1024),
    "UNI2-h": (
        {"patch_size": 14, "num_heads": 24, "mlp_ratio": 2.66667 * 2, "no_embed_class": True, "reg_tokens": 8}
        | GATED,
        IMAGENET,
        681e6,
        1536,
    ),
    "Virchow2": (
        {"patch_size": 14, "num_heads": 16, "mlp_ratio": 5.3375, "global_pool": "", "reg_tokens": 4} | GATED,
        IMAGENET,
        632e6,
        2560,
    ),
    "H-optimus": (
        {"patch_size": 14, "num_heads": 24, "mlp_ratio": 5.33334, "no_embed_class": True, "reg_tokens": 4}
        | {"mlp_layer": partial(GluMlp, act_layer=nn.SiLU, gate_last=False), "act_layer": nn.SiLU},
        H_OPTIMUS,
        1.135e9,
        1536,
    ),
    "hf_hub:prov-gigapath/prov-gigapath": (
        {"patch_size": 16, "num_heads": 24, "mlp_ratio": 5.33334} | GATED,
        IMAGENET,
        1.135e9,
        1536,
    ),
}


def normalised(mean, std):
    return transforms.Normalize(mean, std)(transforms.ToTensor()(PATCH))[None]


def features_of(name, weights):
    return PatchEncoder(name, str(weights), SHRUNKEN, None, [], [])(torch.from_numpy(PATCH[None]))


@pytest.mark.parametrize("name", CARDS)
def test_a_preset_gives_the_features_that_its_card_describes(name, tmp_path):
    options, normalisation, parameters, width = CARDS[name]
    torch.manual_seed(0)
    published = VisionTransformer(num_classes=0, init_values=1e-5, **options, **SHRUNKEN).requires_grad_(
        False
    )
    for weight in published.parameters():
        weight.normal_(0, 0.3)
    torch.save(published.state_dict(), tmp_path / "pytorch_model.bin")
    expected = published.eval()(normalised(*normalisation))
    if name == "Virchow2":
        expected = torch.cat([expected[:, 0], expected[:, 5:].mean(1)], dim=-1)
    torch.testing.assert_close(features_of(name, tmp_path / "pytorch_model.bin"), expected, atol=1e-4, rtol=0)

    preset = find_preset(name)
    with torch.device("meta"):
        whole = timm.create_model(preset.architecture, num_classes=0, img_size=224, **preset.options)
    assert sum(weight.numel() for weight in whole.parameters()) == pytest.approx(parameters, rel=0.003)
    assert whole.num_features * expected.shape[1] // SHRUNKEN["embed_dim"] == width


def test_phikon_is_read_from_the_layout_of_transformers(tmp_path):
    torch.manual_seed(0)
    weights = {
        "embeddings.cls_token": torch.randn(1, 1, 48),
        "embeddings.position_embeddings": torch.randn(1, 197, 48),
    }

    def layer(name, *shape):
        weights[f"{name}.weight"], weights[f"{name}.bias"] = torch.randn(shape) / 8, torch.randn(shape[0])
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def norm(name, x):
        return functional.layer_norm(x, (48,), *layer(name, 48), eps=1e-6)

    def linear(name, x, outputs=48):
        return functional.linear(x, *layer(name, outputs, x.shape[-1]))

    projection = layer("embeddings.patch_embeddings.projection", 48, 3, 16, 16)
    x = functional.conv2d(normalised(*IMAGENET), *projection, stride=16).flatten(2).mT
    x = torch.cat([weights["embeddings.cls_token"], x], 1) + weights["embeddings.position_embeddings"]
    for block in ("encoder.layer.0", "encoder.layer.1"):
        before = norm(f"{block}.layernorm_before", x)
        parts = (linear(f"{block}.attention.attention.{part}", before) for part in ("query", "key", "value"))
        heads = functional.scaled_dot_product_attention(
            *(p.view(1, -1, 12, 4).transpose(1, 2) for p in parts)
        )
        x = x + linear(f"{block}.attention.output.dense", heads.transpose(1, 2).flatten(2))
        hidden = linear(f"{block}.intermediate.dense", norm(f"{block}.layernorm_after", x), 192)
        x = x + linear(f"{block}.output.dense", functional.gelu(hidden))
    expected = norm("layernorm", x)[:, 0]
    layer("pooler.dense", 48, 48)
    save_file(weights, path := tmp_path / "model.safetensors")
    torch.testing.assert_close(features_of("phikon", path), expected, atol=1e-4, rtol=0)
    with pytest.raises(UserError, match=r"Can't load weights for uni .*Missing key"):
        features_of("uni", path)
