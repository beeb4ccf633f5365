"""tiatoolbox's feature extractor over one slide, in a process of its own. It leaves `features.npz`.

python -m benchmarks.embedding_peer ENCODER SLIDE MASK.png OUT
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
import zarr
from tiatoolbox.models.architecture.vanilla import TimmBackbone
from tiatoolbox.models.engine.deep_feature_extractor import DeepFeatureExtractor
from tiatoolbox.models.models_abc import ModelABC

PATCH = 224


class Backbone(ModelABC):
    """Any timm encoder with its normalisation, run as tiatoolbox runs its own."""

    infer_batch = staticmethod(TimmBackbone.infer_batch)

    def __init__(self, name: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        sized = {"img_size": PATCH} if name.startswith("vit") else {}
        self.network = timm.create_model(name, pretrained=name != "test_resnet", num_classes=0, **sized)
        self.mean, self.std = (
            255 * torch.tensor(self.network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std")
        )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.network((pixels - self.mean) / self.std)


if __name__ == "__main__":
    slide, mask, out = map(Path, sys.argv[2:])
    written = DeepFeatureExtractor(Backbone(sys.argv[1]), verbose=False).run(
        [slide],
        masks=[mask],
        input_resolutions=[{"units": "mpp", "resolution": 0.5}],
        patch_input_shape=(PATCH, PATCH),
        stride_shape=(PATCH, PATCH),
        patch_mode=False,
        save_dir=out,
        overwrite=True,
        output_type="zarr",
    )
    stored = zarr.open(next(iter(written.values())), mode="r")
    np.savez(out / "features.npz", features=stored["features"][:], corners=stored["coordinates"][:, :2])
