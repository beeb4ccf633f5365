"""Lobule's speed on a GPU: step times, how busy the GPU is, time to a MONAI script's Dice, and prediction.

python -m benchmarks.gpu [--tnbc DIR] [--toy]

It needs no DVC or download. Without the TNBC images it draws synthetic ones of the same size, and says so.
`--toy` runs every part at a tiny size on the CPU, which shows only that the benchmark works.
"""

import argparse
import os
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import torch

from benchmarks import time_to_result
from lobule import api
from lobule.cli.compose import compose_settings
from lobule.commands.train import open_learner
from lobule.settings import Settings
from lobule.slides.pyramids import write_pyramid
from lobule.training.module import fit
from lobule.training.network_learner import NetworkLearner

DATA = Path(os.environ.get("LOBULE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
# A row's name, its settings, and whether its step may be captured.
STEPS = [
    ("IM-Net, 8 × 96 px", ["model=imnet", "patch=96", "steps=400"], True),
    ("The same, eager", ["model=imnet", "patch=96", "steps=60"], False),
    ("IM-Net, 8 × 512 px", ["model=imnet", "patch=512", "scale=0.25", "steps=200"], True),
    (
        "U-Net of width 32, 8 × 512 px",
        ["model=unet", "model.network.width=32", "patch=512", "scale=0.25", "steps=200"],
        True,
    ),
]
TOY_STEPS = [
    ("IM-Net of width 2, 2 × 64 px", ["model.network.width=2", "patch=64", "batch_size=2", "steps=4"], True)
]
# These rounds hold cuDNN's start and the capture.
WARM_UP_ROUNDS = 2


def draw_tnbc(folder: Path, patients: int, images: int, side: int) -> None:
    """Synthetic nuclei, laid out as the TNBC set is."""
    random = np.random.default_rng(0)
    for patient, number in np.ndindex(patients, images):
        mask = np.zeros((side, side), np.uint8)
        for x, y, long, short, angle in random.integers(
            [0, 0, 12, 8, 0], [side, side, 22, 14, 180], (side**2 // 4000, 5)
        ).tolist():
            cv2.ellipse(mask, (x, y), (long, short), angle, 0, 360, 255, -1)
        pixels = np.where(mask[..., None], (150, 80, 120), (210, 170, 230)) + random.normal(
            0, 20, (side, side, 3)
        )
        for kind, picture in (("Slide", pixels.clip(0, 255).astype(np.uint8)), ("GT", mask)):
            (folder / f"{kind}_{patient + 1:02}").mkdir(parents=True, exist_ok=True)
            cv2.imwrite(
                str(folder / f"{kind}_{patient + 1:02}" / f"{patient + 1:02}_{number + 1}.png"), picture
            )


@contextmanager
def gpu_samples(device: str) -> Iterator[list[tuple[float, float]]]:
    """Ten times a second: the time, and the share of it in which the first visible GPU ran a kernel."""
    samples: list[tuple[float, float]] = []
    if device != "cuda":
        yield samples
        return
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = [
        "nvidia-smi",
        f"--id={card}",
        "--query-gpu=utilization.gpu",
        "--format=csv,noheader,nounits",
        "-lms",
        "100",
    ]
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as process:
        lines = (
            (time.perf_counter(), int(line) / 100)
            for line in process.stdout or ()
            if line.strip().isdecimal()
        )
        (reader := threading.Thread(target=lambda: [samples.append(sample) for sample in lines])).start()
        try:
            yield samples
        finally:
            process.terminate()
            reader.join()


def busy(samples: list[tuple[float, float]], start: float, end: float) -> str:
    shares = [share for when, share in samples if start <= when <= end]
    return f", GPU {fmean(shares):.0%} busy" if shares else ""


def step_time(overrides: list[str], capturable: bool, device: str) -> str:
    """In a real fold, with its loader. Each round ends by waiting for the GPU, so the clock is read there."""
    learner = open_learner(compose_settings(Settings, ["data=tnbc", f"device={device}", *overrides]))
    assert isinstance(learner, NetworkLearner)
    module, rounds = learner.module(learner.folds[0]), []
    module.model.network.capturable = capturable
    module.on_round = lambda curves: rounds.append((time.perf_counter(), curves[-1]["step"]))
    with gpu_samples(device) as samples, TemporaryDirectory() as work:
        fit(module, device, "a fold", Path(work, "last.ckpt"))
    (start, first), (end, last) = rounds[WARM_UP_ROUNDS - 1], rounds[-1]
    kind = "graph" if module.is_graphed else "eager"
    return f"{1000 * (end - start) / (last - first):.1f} ms a step, {kind}{busy(samples, start, end)}"


def prediction(data: Path, side: int, steps: int, device: str) -> str:
    """A slide tiled with one of the images, by one fold of the default U-Net, in a process that has its imports."""
    run = api.train(model="unet", data="tnbc", only_fold="0", steps=steps, device=device, out="run")
    image = cv2.imread(str(min(data.glob("Slide_*/*.png"))), cv2.IMREAD_COLOR_RGB)
    repeats = side // len(image)
    write_pyramid(Path("slide.tif"), np.tile(image, (repeats, repeats, 1)), 0.25)
    with gpu_samples(device) as samples:
        start = time.perf_counter()
        api.predict(run=run, images="slide.tif", device=device, out="predicted")
        end = time.perf_counter()
    megapixels = (repeats * len(image)) ** 2 / 1e6
    speed = f"{megapixels:.1f} Mpx in {end - start:.1f} s, {megapixels / (end - start):.1f} Mpx/s"
    return speed + busy(samples, start, end)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tnbc", type=Path, default=DATA / "tnbc")
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args(arguments)
    toy, data, rows = options.toy, options.tnbc.resolve(), {}
    if not (toy or torch.cuda.is_available()):
        parser.error("PyTorch finds no GPU. --toy tries the benchmark itself on the CPU.")
    device, baseline_steps, synthetic = "cpu" if toy else "cuda", 2 if toy else 700, toy or not data.is_dir()
    with TemporaryDirectory() as study, chdir(study):
        if synthetic:
            draw_tnbc(data := Path(study, "drawn"), *((3, 1, 256) if toy else (11, 4, 512)))
        # Whole commands come first, while this process holds nothing on the GPU.
        peer_seconds, peer_dice = time_to_result.baseline(data, baseline_steps)
        rows[f"MONAI script, {baseline_steps} steps"] = f"Dice {peer_dice:.3f} in {peer_seconds:.0f} s"
        with gpu_samples(device) as samples:
            seconds, dice = time_to_result.lobule(data, baseline_steps // 2)
        rows[f"Lobule, {baseline_steps // 2} steps"] = (
            f"Dice {dice:.3f} in {seconds:.0f} s, {peer_seconds / seconds:.2f} times as fast"
            f"{'' if dice >= peer_dice else ', but short of its Dice'}{busy(samples, 0, np.inf)}"
        )
        api.import_cohort(source="tnbc", path=data)
        for name, overrides, capturable in TOY_STEPS if toy else STEPS:
            rows[name] = step_time(overrides, capturable, device)
        rows["Predicting a slide"] = prediction(data, 512 if toy else 8192, 1 if toy else 200, device)
    card = "CPU" if toy else torch.cuda.get_device_name()
    print(f"\n{card}, PyTorch {torch.__version__}, {'synthetic nuclei' if synthetic else 'TNBC'}")
    for name, result in rows.items():
        print(f"{name:34}{result}")


if __name__ == "__main__":
    main()
