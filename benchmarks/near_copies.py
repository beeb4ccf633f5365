"""Near copies in public cohorts: how many planted ones are found, false alarms, and the cost in CPU time.

python benchmarks/near_copies.py rates ../shared/data
python benchmarks/near_copies.py search ../shared/data --signatures 250000
python benchmarks/near_copies.py check ../shared/data --baseline OTHER_CHECKOUT/src
"""

import argparse
import io
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from dataclasses import replace
from itertools import chain, count, islice
from pathlib import Path
from statistics import median

import cv2
import numpy as np
from PIL import Image, ImageEnhance

import lobule
from lobule import api
from lobule.cohort.cases import ReadOptions
from lobule.cohort.identity_checks import image_problems
from lobule.cohort.inventory import Inventory, image_inventory
from lobule.cohort.manifest import Cohort, Entry, read_manifest
from lobule.cohort.near_copies import copies_across, image_signature

IMPORTED = {"tnbc": "tnbc", "brca_m2c": "brca_m2c", "idc": "idc_patches"}
MOST_PLANTED, TILE = 300, 50
random = np.random.default_rng(1)


def jpeg(image: Image.Image, quality: int) -> Image.Image:
    image.save(saved := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(saved)


def resized(image: Image.Image, factor: float) -> Image.Image:
    return image.resize((round(image.width * factor), round(image.height * factor)), Image.Resampling.LANCZOS)


def turned(image: Image.Image) -> Image.Image:
    return image.transpose(Image.Transpose(int(random.integers(7))))


def cropped(image: Image.Image, shares: object) -> Image.Image:
    """`shares` of the width or height go from the left, top, right and bottom."""
    left, top, right, bottom = (np.multiply(shares, image.size * 2)).round().astype(int).tolist()
    return image.crop((left, top, image.width - right, image.height - bottom))


COPIES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG, quality 90": lambda image: jpeg(image, 90),
    "JPEG, quality 50": lambda image: jpeg(image, 50),
    "resized by 0.75": lambda image: resized(image, 0.75),
    "resized by 0.5": lambda image: resized(image, 0.5),
    "resized to 224 x 224": lambda image: image.resize((224, 224)),
    "flipped or turned": turned,
    "15% darker": lambda image: ImageEnhance.Brightness(image).enhance(0.85),
    "2% off each side": lambda image: cropped(image, 0.02),
    "5% off each side": lambda image: cropped(image, 0.05),
    "10% off one side": lambda image: cropped(image, random.permutation([0.1, 0, 0, 0])),
    "10% off each side": lambda image: cropped(image, 0.1),
    "up to 5% off, turned, 0.8, JPEG 75": lambda image: jpeg(
        resized(turned(cropped(image, random.uniform(0, 0.05, 4))), 0.8), 75
    ),
}


def manifests(data: Path) -> dict[str, Path]:
    for name, folder in IMPORTED.items():
        api.import_cohort(source=name, path=data / folder, out=name)
    return {name: Path(name, "cohort.csv").absolute() for name in IMPORTED} | {
        "breakhis": data / "breakhis" / "cohort.csv"
    }


def inventory_of(cohort: Cohort) -> Inventory:
    return image_inventory(cohort, ReadOptions(), Path.cwd())


def flagged(cohort: Cohort) -> dict[str | None, str]:
    """What `check` says of each slide."""
    return {problem.slide_id: problem.message for problem in image_problems(inventory_of(cohort))}


def rates(data: Path) -> None:
    """The thresholds were chosen on copies of the files at even places in sorted order. These are the others."""
    table: dict[str, list[str]] = {"false alarms": []} | {kind: [] for kind in COPIES}
    cohorts = {name: read_manifest(manifest) for name, manifest in manifests(data).items()}
    for cohort in cohorts.values():
        table["false alarms"].append(f"{len(flagged(cohort))} of {len(cohort.entries)}")
        others = sorted(cohort.entries, key=lambda entry: str(entry.image))[1::2]
        originals = [others[n] for n in random.permutation(len(others))[:MOST_PLANTED]]
        for number, (kind, copied) in enumerate(COPIES.items()):
            planted = []
            for entry in originals:
                path = Path(f"copy-{number}-{entry.slide_id}.png").absolute()
                copied(Image.open(entry.image).convert("RGB")).save(path, compress_level=1)
                planted.append(Entry(path.stem, path.stem, path, row=len(cohort.entries) + 2 + len(planted)))
            messages = flagged(replace(cohort, entries=(*cohort.entries, *planted)))
            found = sum(
                f" {entry.image.name} in row {entry.row}" in messages.get(copy.slide_id, "")
                for entry, copy in zip(originals, planted, strict=True)
            )
            table[kind].append(f"{found} of {len(planted)}")
    print("| |", " | ".join(cohorts), "|")
    for kind, cells in table.items():
        print("|", kind, "|", " | ".join(cells), "|")


def real_tiles(data: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Each patient's images, cut into squares that don't overlap."""
    for name, manifest in manifests(data).items():
        for entry in read_manifest(manifest).entries:
            pixels = np.asarray(Image.open(entry.image).convert("RGB"))
            for y in range(0, pixels.shape[0] - TILE + 1, TILE):
                for x in range(0, pixels.shape[1] - TILE + 1, TILE):
                    yield f"{name} {entry.patient_id}", pixels[y : y + TILE, x : x + TILE]


def synthetic_tiles() -> Iterator[tuple[str, np.ndarray]]:
    """Smoothed noise, a thousand tiles to a patient."""
    for number in count():
        smooth = cv2.GaussianBlur(random.standard_normal((TILE, TILE), np.float32), (0, 0), 1.5)
        grey = (160 + 200 * smooth).clip(0, 255).astype(np.uint8)
        yield f"synthetic {number // 1000}", cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB)


def search(data: Path, size: int) -> None:
    patients, signatures, copies = [], [], {}
    kinds = list(COPIES.values())
    for number, (patient, tile) in enumerate(islice(chain(real_tiles(data), synthetic_tiles()), size)):
        if signature := image_signature(tile):
            if patient.startswith("idc") and number % 8 == 0:
                copy = kinds[len(copies) % len(kinds)](Image.fromarray(tile))
                copies[len(signatures)] = image_signature(np.asarray(copy))
            patients.append(patient)
            signatures.append(signature)
    copies = {original: copy for original, copy in copies.items() if copy}
    planted = {(original, len(signatures) + n) for n, original in enumerate(copies)}
    real = sum(not patient.startswith("synthetic") for patient in patients)
    start = time.process_time()
    pairs = set(copies_across([*signatures, *copies.values()], [*patients, *["copy"] * len(copies)]))
    print(
        f"{len(signatures)} signatures, {real} of real tiles: {time.process_time() - start:.1f} CPU s, "
        f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB for the whole process; "
        f"{len(pairs & planted)} of {len(planted)} planted copies found, {len(pairs - planted)} other pairs"
    )


def check_seconds(manifest: Path, source: Path) -> float:
    """In a new study, so with nothing cached."""
    with tempfile.TemporaryDirectory() as study:
        command = [sys.executable, "-m", "lobule", "check", f"cohort={manifest}"]
        environment = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}
        before = os.times()
        subprocess.run(command, cwd=study, env=environment, check=True, capture_output=True)
        after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def check(data: Path, baseline: Path, repeats: int) -> None:
    sources = baseline, Path(lobule.__file__).parents[1]
    for name, manifest in manifests(data).items():
        times = [[check_seconds(manifest, source) for source in sources] for _ in range(repeats)]
        before, now = map(median, zip(*times, strict=True))
        print(f"{name}: baseline {before:.1f} CPU s, this checkout {now:.1f}, ratio {now / before:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("rates", "search", "check"))
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("--signatures", type=int, default=250_000)
    parser.add_argument("--baseline", type=lambda text: Path(text).resolve())
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        if given.what == "rates":
            rates(given.data)
        elif given.what == "search":
            search(given.data, given.signatures)
        else:
            check(given.data, given.baseline, given.repeats)
