"""`lobule predict` beside an earlier version of itself, MONAI and tiatoolbox. Slides and models are kept in DIR.

python -m benchmarks.prediction DIR cpu --earlier SRC      CPU time of all but the network, and whether shapes agree
python -m benchmarks.prediction DIR cores --earlier SRC    one slide on one core and on two, with a stand-in GPU
python -m benchmarks.prediction DIR small --earlier SRC    5,000 small images, with the stand-in and with a free network
python -m benchmarks.prediction DIR memory --earlier SRC   the default U-Net's peak, over all processes
python -m benchmarks.prediction DIR peers --peer-python VENV_WITH_TIATOOLBOX/bin/python

SRC is the src folder of another checkout. LOBULE_TEST_DATA must have breast_section, tnbc, brca_m2c and idc_patches.
The slides of dense nuclei are synthetic.
"""

import argparse
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import shapely
import tifffile
import torch
from PIL import Image

from benchmarks.prediction_inputs import classifier, public, slide, small_images, trained
from lobule import load_model, open_slide, read_annotations
from lobule.files import remove
from lobule.inference.export import Scores
from lobule.slides import find_tissue

REPOSITORY = Path(__file__).parents[1].resolve()
MODEL_MPP = 0.5


class Usage(NamedTuple):
    """Of a whole process and its children. Memory that they share is counted once."""

    seconds: float
    cpu_seconds: float
    gigabytes: float
    last_line: str

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.cpu_seconds:.1f} CPU s, {self.gigabytes:.2f} GB"


def measured(
    *command: object, source: Path = REPOSITORY / "src", cores: int = 2, watched: bool = True
) -> Usage:
    """Run a command on so many cores, with `source` as its Lobule. Its memory is sampled if it is `watched`."""
    environment = os.environ | {"PYTHONPATH": f"{source}:{REPOSITORY}", "OMP_NUM_THREADS": str(cores)}
    chosen = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    start, before, peak = time.perf_counter(), os.times(), 0
    with Path("output.txt").open("w") as log:
        process = psutil.Popen(["taskset", "-c", chosen, *map(str, command)], env=environment, stdout=log)
        while watched and process.poll() is None:
            with suppress(psutil.Error):
                peak = max(
                    peak, sum(each.memory_full_info().pss for each in (process, *process.children(True)))
                )
            time.sleep(0.25)
        if process.wait():
            raise RuntimeError(f"{command} failed")
    cpu = sum(np.subtract(os.times(), before)[2:4])
    return Usage(
        time.perf_counter() - start,
        cpu,
        peak / 1e9,
        Path("output.txt").read_text().strip().rpartition("\n")[2],
    )


def afresh(model: Path, images: Path, out: str) -> list[str]:
    """The overrides for a prediction that finds nothing done."""
    for folder in (out, ".lobule"):
        remove(Path(folder))
    return [f"run={model}", f"images={images}", f"out={out}", "device=cpu", "models=any"]


def predicted(model: Path, images: Path, source: Path = REPOSITORY / "src") -> Usage:
    return measured(sys.executable, "-m", "lobule", "predict", *afresh(model, images, "now"), source=source)


def probed(
    runtime: str, model: Path, images: Path, version: str, source: Path, cores: int
) -> dict[str, float]:
    """The probe's times. `around` is the CPU time of everything but the network."""
    command = sys.executable, "-m", "benchmarks.prediction_probe", runtime, *afresh(model, images, version)
    times = json.loads(measured(*command, source=source, cores=cores, watched=False).last_line)
    return times | {"around": times["own"] + times["workers"] - times["network"]}


def versions(options: argparse.Namespace) -> dict[str, Path]:
    return ({"earlier": options.earlier} if options.earlier else {}) | {"now": REPOSITORY / "src"}


def tissue_megapixels(image: Path) -> float:
    """At the models' scale."""
    opened = open_slide(image)
    return (
        find_tissue(opened).mask.mean() * opened.width * opened.height * (opened.mpp / MODEL_MPP) ** 2 / 1e6
    )


def agreement() -> str:
    """How many of the earlier version's shapes have one now with their label, within a hundredth of a pixel."""
    then, now = (read_annotations(next(Path(v).glob("*[0-9].parquet"))).shapes for v in ("earlier", "now"))
    old, new = (shapely.normalize(each["geometry"].to_numpy()) for each in (then, now))
    ours, theirs = shapely.STRtree(new).query(old, "dwithin", 0.01)
    same = shapely.equals_exact(old[ours], new[theirs], 0.01)
    same &= then["label"].to_numpy()[ours] == now["label"].to_numpy()[theirs]
    return f"{same.sum():,} of {len(old):,} shapes are the same, and now there are {len(new):,}"


def cases(options: argparse.Namespace) -> dict[str, Path]:
    real, dense = next(public("breast_section").glob("*.tif")), slide(options.side, 0.38)
    every = {
        "outlines": dense,
        "points": dense,
        "real_outlines": real,
        "real_unet": real,
        "real_points": real,
    }
    return {name: every[name] for name in options.models or every}


def cpu(options: argparse.Namespace) -> None:
    for name, image in cases(options).items():
        size = tissue_megapixels(image)
        print(f"{name}, {size:.0f} Mpx of tissue")
        for version, source in versions(options).items():
            seconds = probed("onnx", trained(name), image, version, source, 1)["around"]
            print(f"  {version}: {seconds:.2f} CPU s, {size / seconds:.1f} Mpx per CPU second", flush=True)
        if options.earlier:
            print(f"  {agreement()}")


def cores(options: argparse.Namespace) -> None:
    for name, image in cases(options).items():
        size = tissue_megapixels(image)
        print(f"{name}, {size:.0f} Mpx of tissue")
        for version, source in versions(options).items():
            # The first run records the scores that the others replay.
            _, one, two = (probed("stand-in", trained(name), image, version, source, n) for n in (2, 1, 2))
            print(
                f"  {version}: {one['wall']:.2f} s on one core and {two['wall']:.2f} on two "
                f"({one['wall'] / two['wall']:.2f}x); {size / two['around']:.1f} Mpx per CPU second",
                flush=True,
            )
        serial = (two["own"] - two["network"] - two["serving"]) / two["around"]
        print(
            f"  {serial:.1%} is outside the pool, so 16 cores give {1 / (serial + (1 - serial) / 16):.1f}x or more"
        )
        remove(Path("replayed"))


def small(options: argparse.Namespace) -> None:
    for runtime in options.models or ("stand-in", "free"):
        for version, source in versions(options).items():
            times = probed(runtime, classifier(), small_images(), version, source, 2)
            print(
                f"{runtime}, {version}: {times['wall']:.1f} s; "
                f"{times['around']:.1f} CPU s, and the network's {times['network']:.1f}",
                flush=True,
            )


def memory(options: argparse.Namespace) -> None:
    for name in options.models or ("default_unet", "outlines"):
        # Both have dense nuclei in whole blocks, and the larger has `--share` of them.
        for side, share in ((8192, 0.38), (50_000, options.share)):
            for version, source in versions(options).items():
                usage = predicted(trained(name), image := slide(side, share), source)
                print(
                    f"{name}, {side} px, {tissue_megapixels(image):.0f} Mpx, {version}: {usage}", flush=True
                )


def peers(options: argparse.Namespace) -> None:
    image, model = slide(options.side, 0.38), trained("unet")
    Image.fromarray(find_tissue(open_slide(image)).mask.astype(np.uint8) * 255).save("tissue.png")
    torch.jit.trace(
        Scores([load_model(model)], [()]).eval(), torch.zeros(1, 64, 64, 3), check_trace=False
    ).save("traced.pt")
    for version, source in versions(options).items():
        print(f"Lobule {version}: {(ours := predicted(model, image, source))}", flush=True)
    labels = tifffile.imread(next(Path("now").glob("*.labels.ome.tif")))[::4, ::4]
    for peer, python in (("monai", sys.executable), ("tiatoolbox", options.peer_python)):
        usage = measured(
            python,
            "-m",
            "benchmarks.prediction_peers",
            peer,
            "traced.pt",
            image,
            "tissue.png",
            peer,
            options.block,
        )
        theirs = np.load(f"{peer}/labels.npy")
        dice = 2 * (labels & theirs).sum() / (labels.sum() + theirs.sum())
        print(f"{peer}: {usage}; {usage.seconds / ours.seconds:.2f}x; Dice of maps {dice:.4f}", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (cpu, cores, small, memory, peers)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--earlier", type=lambda text: Path(text).resolve())
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument(
        "--models", nargs="+", help="some of the part's models, or for `small` of its runtimes"
    )
    parser.add_argument("--side", type=int, default=16_384, help="of the synthetic slide")
    parser.add_argument(
        "--share", type=float, default=0.1, help="of the large slide that is tissue, for `memory`"
    )
    parser.add_argument("--block", type=int, default=768, help="the side of the peers' blocks")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    os.chdir(options.folder)
    parts[options.part](options)


if __name__ == "__main__":
    main()
