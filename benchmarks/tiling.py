"""Time, peak memory and disk of `lobule tiles` and `lobule check` on large synthetic slides.

python benchmarks/tiling.py --sides 30000 100000
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import shapely
import tifffile

from lobule import open_slide
from lobule.annotations import shape_table, write_geojson
from lobule.demo import generate_cohort

TILE, DUCTS = 512, 3000


def write_slide(path: Path, side: int, tissue: np.ndarray, share: float = 0.5) -> None:
    """A disc of tissue on glass. One tile of each is repeated, so writing is quick and reading is not."""
    centres = (np.arange(0, side, TILE) + TILE / 2) / side - 0.5
    disc = np.pad(centres**2 + centres[:, None] ** 2 < share / np.pi, (0, 64))

    @cache
    def encoded(downsample: int, stained: bytes) -> bytes:
        small = cv2.resize(tissue, (TILE // downsample,) * 2, interpolation=cv2.INTER_AREA)
        where = np.frombuffer(stained, bool).reshape(downsample, 1, downsample, 1, 1)
        mosaic = np.where(where, small[None, :, None], np.uint8(243))
        return imagecodecs.jpeg8_encode(mosaic.reshape(TILE, TILE, 3), 75)

    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for downsample in (1, 4, 16, 64):
            size = side // downsample
            starts = range(0, math.ceil(size / TILE) * downsample, downsample)
            parts = (disc[y : y + downsample, x : x + downsample] for y in starts for x in starts)
            tiles = (encoded(downsample, part.tobytes()) for part in parts)
            writer.write(
                tiles,
                shape=(size, size, 3),
                dtype="uint8",
                tile=(TILE, TILE),
                compression="jpeg",
                subfiletype=int(downsample > 1),
                resolution=(2e4 / downsample,) * 2,
                resolutionunit="centimeter",
            )


def measure(folder: Path, *arguments: str) -> str:
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "lobule", *arguments], cwd=folder, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"lobule {' '.join(arguments)} failed")
    return f"{time.perf_counter() - start:.1f} s, peak {usage.ru_maxrss / 1e6:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", type=int, nargs="+", default=[30_000, 100_000])
    for side in parser.parse_args().sides:
        with tempfile.TemporaryDirectory() as name:
            folder, random = Path(name), np.random.default_rng(0)
            generate_cohort(folder / "demo", patients=2, side_um=512)
            first, *_, last = sorted(folder.glob("demo/slides/*.tif"))
            write_slide(folder / "large.tif", side, open_slide(first).read(256, 256, TILE, TILE))
            centres = shapely.points(
                random.uniform(0.25 * side, 0.75 * side, (round(DUCTS * side**2 / 1e10), 2))
            )
            write_geojson(
                folder / "large.geojson", shape_table(shapely.buffer(centres, 200), "duct", origin="drawn")
            )
            (folder / "cohort.csv").write_text(
                f"patient_id,image,annotations\n1,large.tif,large.geojson\n2,{last},demo/annotations/{last.stem}.geojson\n"
            )
            common = "cohort=cohort.csv", "folds=2", "unmarked=background"
            for scale in (0.5, 4):
                cost = measure(folder, "tiles", *common, f"scale={scale}", f"out=tiles-{scale}")
                stored = next(folder.glob(f"tiles-{scale}/**/1.arrow")).stat().st_size
                print(f"{side} px, tiles at {scale} um/px: {cost}, {stored / 1e6:.0f} MB stored")
            print(f"{side} px, tiles again: {measure(folder, 'tiles', *common, 'scale=4', 'out=tiles-4')}")
            print(f"{side} px, check: {measure(folder, 'check', *common)}")


if __name__ == "__main__":
    main()
