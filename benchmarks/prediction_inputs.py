"""Slides and small trained models for the benchmarks of `lobule predict`."""

import os
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.tiling import TILE, write_slide
from lobule import api, open_slide
from lobule.demo import ensure_manifest, generate_cohort


class Shallow(nn.Sequential):
    """About the least that finds nuclei, so it shows what an engine adds."""

    def __init__(self, outputs: int) -> None:
        super().__init__(nn.Conv2d(3, 8, 8, 2, 3), nn.ReLU(), nn.Conv2d(8, outputs, 1))

    def forward(self, image: Tensor) -> Tensor:
        return functional.interpolate(super().forward(image), scale_factor=2, mode="bilinear")


SHALLOW = [
    *("model=unet", "~model.network.width", "model.network._target_=benchmarks.prediction_inputs.Shallow"),
    *("scale=0.5", "patch=64", "lr=0.02", "steps=400"),
]
SMALL_UNET = ["model=unet", "scale=0.5", "patch=128", "batch_size=4", "steps=200"]
# For each model, a manifest of the demo or the name of a public set, and its settings.
RECIPES = {
    "unet": ("cohort", [*SMALL_UNET, "model.network.width=8"]),
    "default_unet": ("nuclei", [*SMALL_UNET, "patch=96", "steps=120"]),
    "outlines": ("nuclei", SHALLOW),
    "points": ("cells", [*SHALLOW, "model.task=points"]),
    "real_outlines": ("tnbc", [*SHALLOW, "data=tnbc"]),
    "real_unet": ("tnbc", [*SMALL_UNET, "data=tnbc", "model.network.width=8", "patch=96", "steps=400"]),
    "real_points": ("brca_m2c", [*SHALLOW, "data=brca_m2c", "model.task=points"]),
}
SMALL_IMAGES = 5000


def demo(name: str = "cohort") -> Path:
    if not Path("demo").exists():
        generate_cohort(Path("demo"), patients=4, side_um=512)
    return ensure_manifest(Path("demo"), name)


def public(name: str) -> Path:
    return Path(os.environ["LOBULE_TEST_DATA"], name)


def trained(name: str) -> Path:
    model = Path(name, "models", "fold_0")
    if not model.exists():
        source, recipe = RECIPES[name]
        cohort = api.import_cohort(source=source, path=public(source)) if "real" in name else demo(source)
        api.train(*recipe, cohort=cohort, folds=2, only_fold="0", out=name)
    return model


def classifier() -> Path:
    """A ResNet-18 with four flips, barely trained, on the public IDC tiles."""
    if not (model := Path("classifier", "models", "fold_0")).exists():
        cohort = api.import_cohort(source="idc", path=public("idc_patches"))
        settings = "model=classifier", "data=idc", "model.network.weights=random", "steps=2"
        api.train(*settings, cohort=cohort, folds=20, only_fold="0", out="classifier")
    return model


def small_images() -> Path:
    if not (folder := Path("small")).exists():
        folder.mkdir()
        source = open_slide(min(demo().parent.glob("slides/P001-?.tif")))
        for number, corner in enumerate(np.random.default_rng(0).integers(900, size=(SMALL_IMAGES, 2))):
            Image.fromarray(source.read(*corner, 50, 50)).save(folder / f"{number}.png")
    return folder


def slide(side: int, share: float) -> Path:
    path = Path(f"slide-{side}-{share}.tif")
    if not path.exists():
        first = min(demo().parent.glob("slides/P001-?.tif"))
        write_slide(path, side, open_slide(first).read(256, 256, TILE, TILE), share)
    return path
