"""Augmented 512 px training patches per CPU second: Lobule beside MONAI's usual chain on cached images.

python benchmarks/patches.py
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from itertools import count
from pathlib import Path

import cv2
import numpy as np
import torch
from monai import transforms
from monai.data import CacheDataset

from lobule import api
from lobule.cli.compose import compose_settings
from lobule.data.sampling import PatchSampler, crop
from lobule.data.store import PatientTiles
from lobule.demo import generate_cohort
from lobule.settings import Settings

KEYS = ("image", "label")


def monai_patches(patients: list[PatientTiles], side: int) -> Callable[[], object]:
    """As Lobule does, it warps and recolours every patch and blurs one in four."""
    cached = []
    for tiles in patients:
        pixels, planes = crop(tiles, 0, 0, 0, tiles.slides[0]["width"], tiles.slides[0]["height"])
        image, label = pixels[..., :3].transpose(2, 0, 1) / np.float32(255), planes[None, ..., 0]
        cached.append({"image": np.ascontiguousarray(image), "label": np.ascontiguousarray(label)})
    chain = transforms.Compose(
        [
            transforms.EnsureTyped(KEYS),
            transforms.RandSpatialCropd(KEYS, side),
            transforms.RandFlipd(KEYS, 0.5, 0),
            transforms.RandFlipd(KEYS, 0.5, 1),
            transforms.RandAffined(
                KEYS, (side, side), 1.0, np.pi, scale_range=0.2, mode=("bilinear", "nearest"), cache_grid=True
            ),
            transforms.RandScaleIntensityd("image", 0.2, 1.0),
            transforms.RandShiftIntensityd("image", 0.1, prob=1.0),
            transforms.RandGaussianSmoothd("image", (0.3, 1.0), (0.3, 1.0), prob=0.25),
        ]
    )
    dataset, numbers = CacheDataset(cached, chain, progress=False, copy_cache=False), count()
    return lambda: dataset[next(numbers) % len(cached)]


def per_cpu_second(make: Callable[[], object], patches: int) -> float:
    start = time.process_time()
    for _ in range(patches):
        make()
    return patches / (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=512)
    side = parser.parse_args().side
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        manifest = generate_cohort(Path("demo"), patients=4)
        patients = [PatientTiles(path) for path in api.tiles(cohort=manifest, scale=0.5).values()]
        sampler = PatchSampler(patients, side, compose_settings(Settings, []).augment, balanced=True)
        random = np.random.default_rng(0)
        makers = {"Lobule": lambda: sampler.patch(random), "MONAI": monai_patches(patients, side)}
        print(
            f"Lobule, decoding chunks as it goes: {per_cpu_second(makers['Lobule'], 30):.0f} per CPU second"
        )
        rounds = [{name: per_cpu_second(make, 40) for name, make in makers.items()} for _ in range(7)]
    ours, theirs = (statistics.median(each[name] for each in rounds) for name in makers)
    print(
        f"{side} px patches per CPU second: Lobule {ours:.0f}, MONAI {theirs:.1f}, ratio {ours / theirs:.1f}"
    )


if __name__ == "__main__":
    main()
