"""`lobule predict` beside tiatoolbox and MONAI, and its time and memory as slides grow. All slides are synthetic.

python -m benchmarks.prediction DIR peers [--peer-python VENV_WITH_TIATOOLBOX/bin/python]
python -m benchmarks.prediction DIR scale
python -m benchmarks.prediction DIR others --cellnet RUN --classifier RUN

Slides and models are kept in DIR. Times are of whole processes, from start to finish.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet
import tifffile
import torch
from PIL import Image

from benchmarks.prediction_inputs import demo, slide, trained
from lobule import load_model, open_slide
from lobule.cohort.cases import Case, ReadOptions
from lobule.cohort.manifest import Entry
from lobule.files import remove
from lobule.inference.card import ONNX, read_card
from lobule.inference.chain import Chain
from lobule.inference.export import Scores
from lobule.inference.predictor import Predictor, onnx_runtime
from lobule.inference.windows import InferenceRegion
from lobule.slides import find_tissue
from lobule.threads import thread_map

REPOSITORY = Path(__file__).parents[1].resolve()
SMALL_IMAGES = 5000


def measured(*command: object) -> tuple[float, float]:
    """Seconds, and peak gigabytes."""
    start, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(REPOSITORY)}
    # A process that is forked from this one would start with this one's peak.
    subprocess.run(
        ["/usr/bin/time", "-f%M", "-opeak", *map(str, command)],
        env=environment,
        capture_output=True,
        check=True,
    )
    return time.perf_counter() - start, int(Path("peak").read_text()) / 1e6


def predicted(model: Path, images: object) -> tuple[float, float]:
    remove(Path("out"))
    remove(Path(".lobule"))
    return measured(
        sys.executable, "-m", "lobule", "predict", f"run={model}", f"images={images}", "mpp=0.5", "out=out"
    )


def shapes_found() -> int:
    return sum(pyarrow.parquet.read_metadata(path).num_rows for path in Path("out").glob("*.parquet"))


def bare_seconds(model: Path, image: Path) -> dict[str, float]:
    """The network alone on every third of the windows that Lobule gives it, tripled."""
    card, sizes = read_card(model), []

    def note(pixels: np.ndarray) -> np.ndarray:
        sizes.append(pixels.shape)
        return np.zeros((1, 2, *pixels.shape[1:3]), np.float32)

    list(
        Chain(
            [Predictor([(card, note)])], InferenceRegion(Case(Entry("", "", image), ReadOptions()))
        ).shapes()
    )
    pixels, seconds = open_slide(image).read(8000, 8000, 1024, 1024)[None], {}
    windows = [pixels[:, :height, :width].copy() for _, height, width, _ in sizes[::3]]
    share = sum(window.size for window in windows) / np.prod(sizes, axis=1).sum()
    for name, each, runtime in (
        ("ONNX Runtime", thread_map, onnx_runtime(model / ONNX)),
        ("PyTorch", map, load_model(model).batch_scores),
    ):
        start = time.perf_counter()
        for _ in each(runtime, windows):
            pass
        seconds[name] = (time.perf_counter() - start) / share
    return seconds


def peers(options: argparse.Namespace) -> None:
    image = slide(16_384, 0.38)
    Image.fromarray(find_tissue(open_slide(image)).mask.astype(np.uint8) * 255).save("tissue.png")
    for name in options.models:
        model = trained(name)
        ours, peak = predicted(model, image)
        labels = tifffile.imread(next(Path("out").glob("*.labels.ome.tif")))[::4, ::4]
        print(f"{name}: Lobule {ours:.1f} s, {peak:.2f} GB, with {shapes_found():,} outlines", flush=True)
        for runtime, seconds in bare_seconds(model, image).items():
            print(
                f"  bare {runtime} {seconds:.1f} s; Lobule takes {ours / seconds:.2f} times that", flush=True
            )
        example = torch.zeros(1, 64, 64, 3)
        torch.jit.trace(Scores(load_model(model)).eval(), example, check_trace=False).save("traced.pt")
        for peer, python in (("tiatoolbox", options.peer_python), ("monai", sys.executable)):
            seconds, peak = measured(
                python, "-m", "benchmarks.prediction_peers", peer, "traced.pt", image, "tissue.png", peer
            )
            theirs = np.load(f"{peer}/labels.npy")
            dice = 2 * (labels & theirs).sum() / (labels.sum() + theirs.sum())
            print(
                f"  {peer} {seconds:.1f} s ({seconds / ours:.1f}x), {peak:.2f} GB, Dice of maps {dice:.4f}",
                flush=True,
            )


def scale(options: argparse.Namespace) -> None:
    for name in options.models:
        for side in options.sides:
            seconds, peak = predicted(trained(name), slide(side, options.share))
            print(f"{name}, {side} px: {seconds:.1f} s, {peak:.2f} GB, {shapes_found():,} shapes", flush=True)


def others(options: argparse.Namespace) -> None:
    seconds, peak = predicted(options.cellnet, slide(4096, 0.38))
    print(f"cellnet, 4,096 px: {seconds:.1f} s, {peak:.2f} GB, {shapes_found():,} cells", flush=True)
    seconds, peak = predicted(options.classifier, slide(4096, 0.38))
    print(f"classifier, 4,096 px: {seconds:.1f} s, {peak:.2f} GB", flush=True)
    Path("small").mkdir(exist_ok=True)
    source = open_slide(min(demo().parent.glob("slides/P001-?.tif")))
    for number, corner in enumerate(np.random.default_rng(0).integers(900, size=(SMALL_IMAGES, 2))):
        Image.fromarray(source.read(*corner, 50, 50)).save(f"small/{number}.png")
    seconds, peak = predicted(options.classifier, "small")
    print(f"classifier, {SMALL_IMAGES:,} images of 50 px: {seconds:.1f} s, {peak:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("part", choices=["peers", "scale", "others"])
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--sides", type=int, nargs="+", default=[16_000, 40_000, 100_000])
    parser.add_argument("--share", type=float, default=0.1, help="of each slide that is tissue")
    for name in ("--cellnet", "--classifier"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    options = parser.parse_args()
    options.models = options.models or (["unet", "pointwise"] if options.part == "peers" else ["cells"])
    options.folder.mkdir(exist_ok=True)
    os.chdir(options.folder)
    {"peers": peers, "scale": scale, "others": others}[options.part](options)


if __name__ == "__main__":
    main()
