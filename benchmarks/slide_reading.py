"""512 px patches per CPU second from a JPEG slide: Lobule, openslide-python, tiatoolbox and fastslide.

    python benchmarks/slide_reading.py [--slide FILE.svs] [--peer-python OTHER_VENV/bin/python]

Every reader gets the same patches in a process of its own. No patch is read twice: each pass opens a
newly named link to the slide. Patches lie side by side, as in tiling and prediction, so unaligned
neighbours share the tiles on their borders. Scattered patches share none, so no cache helps anyone.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE

import cv2
import numpy as np

PATCH, GRID_SIDE, SCATTERED_SIDE, PASSES = 512, 8, 5, 5
CASES = {
    f"{scale}, {placement}": (downsample, placement)
    for scale, downsample in (("native", 1), ("half", 2))
    for placement in ("aligned", "unaligned", "scattered")
}
Read = Callable[[int, int, int], np.ndarray]  # (x, y, downsample) to RGB


def shrunk(rgb: np.ndarray) -> np.ndarray:
    return rgb if len(rgb) == PATCH else cv2.resize(rgb, (PATCH, PATCH), interpolation=cv2.INTER_AREA)


def with_lobule(path: Path) -> Read:
    from lobule.slides import open_slide

    slide = open_slide(path, mpp=1)
    return lambda x, y, downsample: slide.read(x, y, PATCH, PATCH, mpp=downsample)


def with_openslide(path: Path) -> Read:
    from openslide import OpenSlide

    slide = OpenSlide(path)

    def read(x: int, y: int, downsample: int) -> np.ndarray:
        level = slide.get_best_level_for_downsample(downsample * 1.01)
        side = round(PATCH * downsample / slide.level_downsamples[level])
        return shrunk(np.asarray(slide.read_region((x, y), level, (side, side)).convert("RGB")))

    return read


def with_tiatoolbox(path: Path) -> Read:
    from tiatoolbox.wsicore.wsireader import WSIReader

    slide = WSIReader.open(path)
    return lambda x, y, downsample: slide.read_rect((x, y), (PATCH, PATCH), 1 / downsample, "baseline")


def with_fastslide(path: Path) -> Read:
    from fastslide import FastSlide

    slide = FastSlide.from_file_path(str(path))

    def read(x: int, y: int, downsample: int) -> np.ndarray:
        level = slide.get_best_level_for_downsample(downsample * 1.01)
        scale = round(slide.level_downsamples[level])
        side = PATCH * downsample // scale
        return shrunk(slide.read_region((x // scale, y // scale), level, (side, side)).numpy())

    return read


READERS = {
    "lobule": with_lobule,
    "openslide-python": with_openslide,
    "tiatoolbox": with_tiatoolbox,
    "fastslide": with_fastslide,
}


def write_synthetic(path: Path, side: int = 10_240) -> None:
    """Stained blotches and grain, stored as an Aperio scanner does: RGB JPEG tiles, and a level at 4x."""
    import imagecodecs
    import tifffile

    random = np.random.default_rng(0)
    density = sum(
        weight * cv2.resize(random.random((2048 // size,) * 2), (2048, 2048), interpolation=cv2.INTER_CUBIC)
        for size, weight in ((64, 0.5), (8, 0.4), (2, 0.12))
    )
    block = np.clip(255 - density[..., None] * (120, 220, 130), 0, 255).astype(np.uint8)
    rgb = np.tile(block, (side // 2048, side // 2048, 1))
    with tifffile.TiffWriter(path) as writer:
        for level in (rgb, cv2.resize(rgb, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)):
            tiles = (
                imagecodecs.jpeg8_encode(level[y : y + 256, x : x + 256].copy(), 70, outcolorspace="RGB")
                for y, x in itertools.product(range(0, len(level), 256), repeat=2)
            )
            writer.write(
                tiles,
                shape=level.shape,
                dtype=np.uint8,
                tile=(256, 256),
                photometric="rgb",
                compression="jpeg",
                compressionargs={"outcolorspace": "RGB"},
                description="Aperio Image Library\r\nsynthetic JPEG/RGB Q=70|AppMag = 40|MPP = 0.25",
                metadata=None,
            )


def corners(path: Path, downsample: int, placement: str) -> list[list[int]]:
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
    tile, random = page.tilewidth, np.random.default_rng(0)
    pitch, count, inset = PATCH * downsample, GRID_SIDE, 101
    if placement != "unaligned":
        pitch, inset = -(-pitch // tile) * tile, 0
    if placement == "scattered":
        pitch, count = pitch + tile, SCATTERED_SIDE
    ranges = (range(inset, side - pitch + 1, pitch)[:count] for side in (page.imagelength, page.imagewidth))
    grid = np.array([(x, y) for y, x in itertools.product(*ranges)])
    return (grid + random.integers(1, tile, grid.shape) if placement == "scattered" else grid).tolist()


def serve(reader: str) -> None:
    """Time one pass for each line of standard input."""
    cv2.setNumThreads(1)
    for line in sys.stdin:
        path, downsample, (first, *rest) = json.loads(line)
        read = READERS[reader](Path(path))
        sketch = cv2.resize(read(*first, downsample), (16, 16), interpolation=cv2.INTER_AREA)
        start = time.process_time()
        for x, y in rest:
            read(x, y, downsample)
        print(json.dumps([len(rest) / (time.process_time() - start), sketch.tolist()]), flush=True)


def compare(slide: Path, peer_python: str, folder: Path) -> None:
    with ExitStack() as stack:
        workers = {}
        for reader in READERS:
            python = sys.executable if reader in ("lobule", "openslide-python") else peer_python
            probe = f"import importlib.util as u, sys; sys.exit(not u.find_spec('{reader.split('-')[0]}'))"
            if subprocess.run([python, "-c", probe], check=False).returncode:
                print(f"{reader} is not installed for {python}; see --peer-python")
                continue
            command = [python, __file__, "--serve", reader]
            workers[reader] = stack.enter_context(
                subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True)
            )
        print("Median patches per CPU second (and Lobule's multiple of that)")
        print(" " * 18 + "".join(f"{reader:>20}" for reader in workers))
        for number, (case, (downsample, placement)) in enumerate(CASES.items()):
            patches, rates, sketches = corners(slide, downsample, placement), defaultdict(list), {}
            for repeat in range(PASSES):  # Readers take turns, so that a busy machine slows them alike.
                link = folder / f"{number}-{repeat}{slide.suffix}"
                link.symlink_to(slide.resolve())
                for reader, worker in workers.items():
                    print(json.dumps([str(link), downsample, patches]), file=worker.stdin, flush=True)
                    rate, sketches[reader] = json.loads(worker.stdout.readline())
                    rates[reader].append(rate)
            medians = [statistics.median(found) for found in rates.values()]
            print(f"{case:18}" + "".join(f"{rate:12.0f} ({medians[0] / rate:.2f}x)" for rate in medians))
            for reader, sketch in sketches.items():
                if not np.allclose(sketch, sketches["lobule"], atol=4):
                    print(f"  {reader} gave other pixels than Lobule")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slide", type=Path, help="a tiled JPEG slide; by default a synthetic one")
    parser.add_argument(
        "--peer-python", default=sys.executable, help="a Python with tiatoolbox and fastslide"
    )
    parser.add_argument("--serve", choices=READERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.serve)
        return
    with tempfile.TemporaryDirectory() as folder:
        slide = options.slide or Path(folder, "synthetic.svs")
        if not options.slide:
            write_synthetic(slide)
        compare(slide, options.peer_python, Path(folder))


if __name__ == "__main__":
    main()
