"""CPU seconds of the morphometry study, on synthetic nuclei.

python benchmarks/morphometry.py peer [--histomicstk PYTHON]   shape and texture, against a peer
python benchmarks/morphometry.py features [--nuclei 10000 100000]
python benchmarks/morphometry.py fits [--patients 62 620]
python benchmarks/morphometry.py null                          AUC and its interval where nothing is planted

PYTHON is an interpreter that has HistomicsTK. Without it, the peer is a scikit-image loop.
"""

import argparse
import math
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
import tifffile
from skimage.feature import graycomatrix, graycoprops
from skimage.measure import regionprops

from lobule import open_slide
from lobule.analyses.morphometry import MorphometrySettings
from lobule.analyses.morphometry.appearance import GREY_LEVELS, measure_shapes, measure_texture
from lobule.analyses.morphometry.contrasts import CONTRASTS, PAIRS, RISKS, higher_risk, run_contrast
from lobule.analyses.morphometry.features import FEATURES, measure_nuclei, pooled_features
from lobule.analyses.morphometry.nuclei import Nuclei
from lobule.annotations.stitching import outline_pixels
from lobule.frame import Window

MPP, PITCH, TILE = 0.5, 22, 32
SIDE = PITCH * TILE
SETTINGS = MorphometrySettings(analysis="morphometry")
HISTOMICSTK = """
import sys, time, numpy
from histomicstk.features import compute_nuclei_features
labels, grey = numpy.load(sys.argv[1]).values()
for rows in (slice(0, 44), slice(None)):  # the first pass pays for lazy imports
    start = time.process_time()
    compute_nuclei_features(labels[rows], grey[rows], intensity_features_flag=False, gradient_features_flag=False)
print(time.process_time() - start)
"""


def tile() -> tuple[np.ndarray, np.ndarray]:
    """Labels and grey levels of 1,024 ellipses 11 µm apart, so that they form one cluster."""
    random = np.random.default_rng(0)
    y, x = np.indices((SIDE, SIDE)) + 0.5
    cell = (y // PITCH * TILE + x // PITCH).astype(int)
    across, down, long, short, angle = random.uniform(
        [-1, -1, 7, 5, 0], [1, 1, 9.5, 7, np.pi], (TILE**2, 5)
    ).T
    offset = x % PITCH - PITCH / 2 - across[cell] + 1j * (y % PITCH - PITCH / 2 - down[cell])
    turned = offset * np.exp(-1j * angle[cell])
    labels = (cell + 1) * (np.hypot(turned.real / long[cell], turned.imag / short[cell]) < 1)
    grey = np.where(labels, 90, 200) + random.normal(0, 15, labels.shape)
    return labels.astype(np.int32), grey.clip(0, 255).astype(np.uint8)


def sheet(count: int, folder: Path) -> tuple[np.ndarray, shapely.Geometry, Path]:
    """At least `count` pixel-staircase outlines in one giant cluster, which is the worst case, and their image."""
    labels, grey = tile()
    outlines = outline_pixels(labels, Window(0, 0, SIDE, SIDE))[0]
    across = math.ceil(math.sqrt(count / len(outlines)))
    corners = SIDE * np.array(list(np.ndindex(across, across)))[: math.ceil(count / len(outlines))]
    tiles = (np.dstack([grey] * 3) for _ in range(across**2))
    path = folder / f"{count}.tif"
    shape = (across * SIDE, across * SIDE, 3)
    tifffile.imwrite(path, tiles, shape=shape, dtype=np.uint8, tile=(SIDE, SIDE), photometric="rgb")
    moved = [
        shapely.transform(outlines, lambda vertices, corner=corner: vertices + corner) for corner in corners
    ]
    return np.concatenate(moved), shapely.box(0, 0, *shape[:2]), path


def scikit_image_loop(labels: np.ndarray, grey: np.ndarray) -> float:
    start = time.process_time()
    for nucleus in regionprops(labels, grey):
        for name in ("area", "perimeter", "eccentricity", "orientation", "solidity", "moments_hu"):
            getattr(nucleus, name)
        levels = np.where(nucleus.image, nucleus.image_intensity // (256 // GREY_LEVELS) + 1, 0).astype(
            np.uint8
        )
        matrix = graycomatrix(levels, [1], np.arange(4) * np.pi / 4, GREY_LEVELS + 1, symmetric=True)[1:, 1:]
        for name in ("contrast", "dissimilarity", "homogeneity", "ASM", "correlation", "mean", "entropy"):
            graycoprops(matrix.sum(axis=3, keepdims=True), name)
    return time.process_time() - start


def peer(python: str | None, folder: Path) -> None:
    labels, grey = tile()
    peers = {"scikit-image loop": scikit_image_loop(labels, grey)}
    if python:
        np.savez(folder / "tile.npz", labels, grey)
        printed = subprocess.check_output(
            [python, "-Wignore", "-c", HISTOMICSTK, folder / "tile.npz"], text=True
        )
        peers["HistomicsTK"] = float(printed.split()[-1])
    outlines, image, path = sheet(TILE**2, folder)
    for _ in range(2):  # the first pass pays for lazy imports
        start = time.process_time()
        nuclei = Nuclei.within(outlines, image, image, MPP)
        measure_shapes(nuclei, SETTINGS.smoothing_um)
        measure_texture(nuclei, open_slide(path, MPP), SETTINGS.texture_mpp)
        ours = time.process_time() - start
    print(f"Lobule: {1e6 * ours / len(nuclei):.0f} µs a nucleus")
    for name, seconds in peers.items():
        print(f"{name}: {1e6 * seconds / len(nuclei):.0f} µs a nucleus, {seconds / ours:.1f} times as long")


def features(count: int, folder: Path) -> None:
    outlines, image, path = sheet(count, folder)
    start = time.process_time()
    nuclei = Nuclei.within(outlines, image, image, MPP)
    found = pooled_features([measure_nuclei(nuclei, open_slide(path, MPP), SETTINGS)])
    print(
        f"{len(found)} features of {len(nuclei):,} nuclei, "
        f"{found['cluster_giant_ratio']:.0%} in one cluster: {time.process_time() - start:.1f} s"
    )


def fits(patients: int) -> None:
    """The groups are in Li's proportions. Features of noise make the rankers disagree, so few fits are shared."""
    risks = pd.Series(np.repeat(RISKS, np.rint(np.array([43, 7, 12]) * patients / 62).astype(int)))
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(len(risks), len(FEATURES))))
    for nested in (False, True)[: 1 + (patients <= 62)]:
        start = time.process_time()
        for contrast in CONTRASTS:
            labels = higher_risk(risks, contrast)
            run_contrast(table.loc[labels.index], labels.to_numpy(), 100, 3, 0, nested)
        what = f"{100 * len(CONTRASTS) * len(PAIRS):,} fits{' and the nested estimate' * nested}"
        print(f"{what}, {len(risks)} patients: {time.process_time() - start:.1f} s")


def null(cohorts: int = 40, rounds: int = 15) -> None:
    labels, rows = np.repeat([0, 1], [43, 12]), []
    for seed in range(cohorts):
        table = pd.DataFrame(np.random.default_rng(seed).normal(size=(len(labels), len(FEATURES))))
        contrast = run_contrast(table, labels, rounds, 3, seed)
        rows.append((contrast.pairs["auc"].max(), *contrast.nested))
    best, nested, low, high = np.array(rows, float).T
    print(
        f"{cohorts} cohorts of noise: best of twelve {best.mean():.3f}, nested {nested.mean():.3f}, "
        f"whose interval held 0.5 in {np.mean((low <= 0.5) & (high >= 0.5)):.0%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["peer", "features", "fits", "null"])
    parser.add_argument("--histomicstk", metavar="PYTHON")
    parser.add_argument("--nuclei", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--patients", type=int, nargs="+", default=[62, 620])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        match arguments.what:
            case "peer":
                peer(arguments.histomicstk, Path(folder))
            case "features":
                for count in arguments.nuclei:
                    features(count, Path(folder))
            case "fits":
                for patients in arguments.patients:
                    fits(patients)
            case "null":
                null()


if __name__ == "__main__":
    main()
