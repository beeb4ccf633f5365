"""The viewer's first picture and tiles, with a million cells on a synthetic slide of 100,000 px a side.

    python benchmarks/viewer.py [--outlines]

The server is `lobule view` in a process of its own. The first picture is timed in Chromium, from opening the link to
the last tile of the whole slide. Tiles are then fetched one at a time, at every zoom and each only once. The server's
CPU time is given beside the clock's, which a busy machine inflates.
"""

import argparse
import json
import math
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.request import urlopen

import cv2
import numpy as np
import psutil
import shapely
import simplejpeg
import tifffile

from lobule.annotations import shape_table, write_shapes

SIDE, CELLS, TILE, MPP = 100_000, 1_000_000, 256, 0.25
# The cells fill a square in the middle, at 7,100 to the square millimetre.
CROWDED_SIDE = 47_500
TILES_PER_ZOOM = 20


def write_huge_slide(path: Path) -> None:
    """A JPEG pyramid whose tiles all point at the same bytes, so that it takes little disk. Each is still decoded."""
    noise = cv2.GaussianBlur(np.random.default_rng(0).normal(0, 120, (TILE, TILE, 1)), (0, 0), 1.5)
    rgb = (noise[..., None] + (215, 150, 195)).clip(0, 255).astype(np.uint8)
    jpeg = simplejpeg.encode_jpeg(rgb, 85, colorsubsampling="420")
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for step in (1, 4, 16, 64):
            count = math.ceil(SIDE // step / TILE) ** 2
            tiff.write(
                iter([jpeg, *[b""] * (count - 1)]),
                shape=(SIDE // step, SIDE // step, 3),
                dtype=np.uint8,
                tile=(TILE, TILE),
                compression="jpeg",
                subfiletype=int(step > 1),
                metadata=None,
            )
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for page in tiff.pages:
            for name in ("TileOffsets", "TileByteCounts"):
                tag = page.aspage().tags[name]
                tag.overwrite(tag.value[:1] * tag.count)


def write_huge_cohort(folder: Path, outlines: bool = False) -> Path:
    """The slide, its predicted cells as points or 16-sided outlines, and their manifest."""
    write_huge_slide(folder / "huge.tif")
    random = np.random.default_rng(0)
    xy = (SIDE - CROWDED_SIDE) / 2 + random.random((CELLS, 2)) * CROWDED_SIDE
    turn = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    ring = 14 * np.column_stack([np.cos(turn), np.sin(turn)])
    cells = shapely.polygons(xy[:, None] + ring) if outlines else shapely.points(xy)
    labels = np.where(xy[:, 0] < SIDE / 2, "epithelial", "lymphocyte").tolist()
    write_shapes(folder / "huge.parquet", shape_table(cells, labels, origin="predicted"))
    (folder / "cohort.csv").write_text(f"patient_id,image,annotations,mpp\nP,huge.tif,huge.parquet,{MPP}\n")
    return folder / "cohort.csv"


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def first_picture(address: str, server: psutil.Process) -> None:
    from selenium import webdriver
    from selenium.webdriver.support.wait import WebDriverWait

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    for flag in (
        "headless",
        "no-sandbox",
        "disable-gpu",
        "disable-background-networking",
        "window-size=1366,900",
    ):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.get("about:blank")
        before = cpu_seconds(server)
        browser.get(address)
        drawn = (
            "return document.querySelector('section') && [...document.images].every(image => image.complete)"
        )
        WebDriverWait(browser, 300).until(lambda _: browser.execute_script(drawn))
        ends = browser.execute_script(
            "return performance.getEntriesByType('resource').map(each => [each.name, each.responseEnd / 1000])"
        )
    pixels, cells = (max(end for name, end in ends if part in name) for part in ("/pixels/", "/layers/"))
    print(f"First picture after {pixels:.2f} s, and its cells after {cells:.1f} s")
    print(
        f"The server used {cpu_seconds(server) - before:.1f} CPU s and {server.memory_info().rss / 1e9:.1f} GB"
    )


def tiles(address: str, server: psutil.Process) -> None:
    with urlopen(f"{address}slides/0") as response:
        farthest, nearest = json.load(response)["zooms"]
    random = np.random.default_rng(0)
    print(f"{'layer':10}{'zoom':>5}{'median ms':>11}{'slowest ms':>12}{'CPU ms':>8}")
    for layer, last in (("pixels", 0), ("layers/0", nearest)):
        for zoom in range(farthest, last + 1):
            xy = (SIDE - CROWDED_SIDE) / 2 + random.random((TILES_PER_ZOOM, 2)) * CROWDED_SIDE
            before, times = cpu_seconds(server), []
            for column, row in np.unique((xy * 2.0**zoom // TILE).astype(int), axis=0):
                start = time.perf_counter()
                with urlopen(f"{address}slides/0/{layer}/{zoom - farthest}/{column}/{row}") as response:
                    response.read()
                times.append(1000 * (time.perf_counter() - start))
            cpu = 1000 * (cpu_seconds(server) - before) / len(times)
            print(f"{layer:10}{zoom:5}{np.median(times):11.0f}{max(times):12.0f}{cpu:8.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outlines", action="store_true", help="outlines of 16 vertices, instead of points")
    outlines = parser.parse_args().outlines
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "lobule",
            "view",
            f"cohort={write_huge_cohort(Path(folder), outlines)}",
        ]
        with psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
            try:
                address = next(found[0] for line in server.stdout if (found := re.search(r"http\S+", line)))
                print(f"Starting took {cpu_seconds(server):.1f} CPU s")
                first_picture(address, server)
                tiles(address, server)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
