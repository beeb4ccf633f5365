"""Synthetic slides and small trained models for the benchmarks of `lobule predict`."""

from pathlib import Path

from torch import Tensor, nn
from torch.nn import functional

from benchmarks.tiling import TILE, write_slide
from lobule import api, open_slide
from lobule.demo import ensure_manifest, generate_cohort


class Pointwise(nn.Conv2d):
    """Costs next to nothing, so it shows what an engine adds."""

    def __init__(self, outputs: int) -> None:
        super().__init__(3, outputs, 1)


class Shallow(nn.Sequential):
    """About the least that finds nuclei."""

    def __init__(self, outputs: int) -> None:
        super().__init__(nn.Conv2d(3, 8, 8, 2, 3), nn.ReLU(), nn.Conv2d(8, outputs, 1))

    def forward(self, image: Tensor) -> Tensor:
        return functional.interpolate(super().forward(image), scale_factor=2, mode="bilinear")


def _own(network: str) -> list[str]:
    return [
        "model=unet",
        "~model.network.width",
        f"model.network._target_=benchmarks.prediction_inputs.{network}",
    ]


RECIPES = {
    "unet": (
        "cohort",
        ["model=unet", "model.network.width=8", "scale=0.5", "patch=128", "batch_size=4", "steps=200"],
    ),
    "pointwise": ("nuclei", [*_own("Pointwise"), "scale=0.5", "lr=0.1", "steps=150"]),
    "cells": (
        "cells",
        [*_own("Shallow"), "model.task=points", "scale=1", "patch=64", "lr=0.02", "steps=400"],
    ),
}


def demo(name: str = "cohort") -> Path:
    if not Path("demo").exists():
        generate_cohort(Path("demo"), patients=4, side_um=512)
    return ensure_manifest(Path("demo"), name)


def trained(name: str) -> Path:
    model = Path(name, "models", "fold_0")
    if not model.exists():
        manifest, recipe = RECIPES[name]
        api.train(*recipe, cohort=demo(manifest), folds=2, only_fold="0", out=name)
    return model


def slide(side: int, share: float) -> Path:
    path = Path(f"slide-{side}-{share}.tif")
    if not path.exists():
        first = min(demo().parent.glob("slides/P001-?.tif"))
        write_slide(path, side, open_slide(first).read(256, 256, TILE, TILE), share)
    return path
