"""Lobule on a real GPU: `make test-gpu`, or `python -m tests.gpu.checks`. It needs no pytest, DVC or download.

Every network is trained, and then come tuning, parallel folds, resuming, float16, and CPU against GPU predictions.
With `--toy` a few of the checks run on the CPU, as they do in `make test`. The data is synthetic.
"""

import argparse
import json
import os
import sys
import time
from contextlib import chdir, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

from lobule import api
from lobule.annotations import AreaRaster, ClassMap, read_annotations
from lobule.cohort.bags import read_features
from lobule.cohort.manifest import read_manifest
from lobule.demo import generate_cohort
from lobule.frame import Window
from lobule.inference.model import precision_of
from lobule.jobs import run_calls
from lobule.jobs.worker import Worker
from lobule.networks.unet import UNet
from lobule.settings import Launcher
from lobule.study import pretrained_names, shipped
from lobule.threads import usable_cores
from tests.cohorts import settings, write_cohort

SIDE = 96
GPU_BYTES_PER_CHECK, CORES_PER_CHECK = 8e9, 2


class Eager(UNet):
    capturable = False


class FailsInCapture(UNet):
    """It waits for the GPU only while being recorded, and then needs CUDA's random generator."""

    def forward(self, image):
        if image.is_cuda and torch.cuda.is_current_stream_capturing():
            image.sum().item()
        return super().forward(torch.nn.functional.dropout(image, 0.05, self.training))


def small_unet(device, name, *others):
    """The overrides of a U-Net that learns the discs."""
    size = (
        ["steps=60", "model.network.width=8"] if device == "cuda" else ["steps=10", "model.network.width=2"]
    )
    shared = ["model=unet", "cohort=discs/cohort.csv", "folds=2", "patch=64", "batch_size=4", "lr=0.02"]
    return [*shared, *size, f"device={device}", f"out={name}", *others]


def dice(run):
    return json.loads((run / "metrics.json").read_text())["dice"]["value"]


def learnt(run, device):
    """On a GPU the run is long enough to find the discs."""
    assert dice(run) > (0.85 if device == "cuda" else -1), f"Dice {dice(run)}"
    return f"Dice {dice(run):.3f}"


def hardware(run):
    return json.loads((run / "models" / "fold_0.hardware.json").read_text())


def weights(run):
    return [path.read_bytes() for path in sorted(run.glob("models/*/weights.safetensors"))]


def network(name, device):
    model = settings(f"model={name}").model
    offline = ["model.network.weights=random"] if "weights" in model.network else []
    offline = [f"start_from={name}"] if name in pretrained_names() else offline
    short = ["steps=8", "batch_size=4"] if device == "cuda" else ["steps=2", "batch_size=2"]
    run = api.train(
        f"model={name}", *offline, *short, "folds=2", "only_fold=0", f"device={device}", f"out={name}"
    )
    used = hardware(run)
    assert used["cuda_graph"] == (used["precision"] == "bfloat16" and model.task != "boxes"), used
    return f"{used['precision']}, {'graph' if used['cuda_graph'] else 'eager'}"


def bags(name, device):
    """Cox's loss has the most that a graph might refuse."""
    random, folder = np.random.default_rng(0), Path(f"{name}_bags")
    folder.mkdir()
    risk = random.normal(size=48)
    for number, shift in enumerate(risk):
        np.save(folder / f"{number}.npy", (random.normal(size=(20, 8)) + shift).astype(np.float16))
    columns = {
        "embeddings": [f"{n}.npy" for n in range(48)],
        "months": np.exp(-risk),
        "event": np.arange(48) % 4 > 0,
    }
    pd.DataFrame(columns).rename(f"{name}{{}}".format).to_csv(folder / "cohort.csv", index_label="patient_id")
    outcome = [f"cohort={folder}/cohort.csv", "target=months", "event=event", "folds=2", "only_fold=0"]
    run = api.train(f"model={name}", *outcome, "steps=20", "lr=0.01", f"device={device}", f"out={name}")
    c_index = json.loads((run / "metrics.json").read_text())["c_index"]["value"]
    assert c_index > 0.7, c_index
    return f"C-index {c_index:.3f}, {'graph' if hardware(run)['cuda_graph'] else 'eager'}"


def folds_in_turn_and_predictions(device):
    """On a GPU the first fold is scored by another process. Then both devices predict with the same models."""
    run, maps = api.train(*small_unet(device, "in_turn", "launcher.jobs=1")), []
    for each in (device, "cpu"):
        manifest = api.predict(run=run, cohort="discs/cohort.csv", device=each, out=f"predicted_{len(maps)}")
        shapes = [read_annotations(entry.annotations).shapes for entry in read_manifest(manifest).entries]
        rasters = [AreaRaster(found, ClassMap.build(["foreground"])) for found in shapes]
        maps.append(np.stack([raster.render(Window(0, 0, SIDE, SIDE))[0] for raster in rasters]))
    agreement = (maps[0] == maps[1]).mean()
    assert agreement > 0.998, agreement
    return f"{learnt(run, device)}; {agreement:.2%} of pixels as on the CPU"


def embedding(device):
    """Batches that span images, and a padded last one, give the CPU's features."""
    found = []
    for number, each in enumerate((device, "cpu")):
        given = {"encoder": "test_vit", "weights": "random", "patch": 32, "batch_size": 16, "device": each}
        manifest = api.embed(cohort="discs/cohort.csv", out=f"embedded_{number}", **given)
        found.append(np.concatenate([read_features(e.embeddings) for e in read_manifest(manifest).entries]))
    difference = np.abs(found[0] - found[1]).max() / np.abs(found[1]).max()
    assert difference < 0.05, difference
    return f"features within {difference:.1%} of the CPU's"


def graph_against_eager(optimizer, device):
    rate = {"muon": 0.02, "adamw": 0.003, "sgd": 0.01}[optimizer]
    job = ["only_fold=0", f"optimizer={optimizer}", f"lr={rate}"]
    graphed = api.train(*small_unet(device, f"{optimizer}_graph", *job))
    eager = api.train(
        *small_unet(device, f"{optimizer}_eager", *job, "model.network._target_=tests.gpu.checks.Eager")
    )
    assert hardware(graphed)["cuda_graph"] == (precision_of(device) == torch.bfloat16)
    assert not hardware(eager)["cuda_graph"]
    first, second = (pd.read_csv(run / "curves.csv")["loss"] for run in (graphed, eager))
    np.testing.assert_allclose(first, second, rtol=0.1)
    return f"last loss {first.iloc[-1]:.3f} and {second.iloc[-1]:.3f}"


def failed_capture(device):
    run = api.train(*small_unet(device, "failed", "model.network._target_=tests.gpu.checks.FailsInCapture"))
    assert not hardware(run)["cuda_graph"]
    return learnt(run, device)


def float16(device):
    with patch.object(torch.cuda, "is_bf16_supported", lambda **_: False):
        run = api.train(*small_unet(device, "float16", "only_fold=0"))
    assert hardware(run)["precision"] == "float16"
    return learnt(run, device)


def parallel_folds(device):
    return learnt(api.train(*small_unet(device, "parallel", "launcher.jobs=2", "workers=2")), device)


def two_ranks(device):
    run = api.train(*small_unet(device, "ranks", "only_fold=0", "launcher.devices=2"))
    assert hardware(run)["devices"] == 2
    return learnt(run, device)


def tune(device):
    trials = pd.read_csv(api.tune(*small_unet(device, "search", "trials=3", "workers=2")) / "trials.csv")
    assert len(trials) == 3 and "failed" not in set(trials["outcome"]), trials["error"].tolist()
    return f"best Dice {trials['optimistic_dice'].max():.3f}"


def kill_and_resume(device):
    job = [
        "only_fold=0",
        "checkpoint_minutes=0",
        "launcher.threads=1",
        *(["steps=300"] if device == "cuda" else []),
    ]
    killed = small_unet(device, "killed", *job)
    worker = Worker(usable_cores())
    worker.begin(partial(timed, lambda _: api.train(*killed), device, Path.cwd()))
    while not Path("killed/.checkpoints/fold_0/last.ckpt").exists():
        assert not worker.has_ended(), "it ended before it could be killed"
        time.sleep(0.005)
    worker.stop()
    assert not Path("killed/metrics.json").exists()
    assert weights(api.train(*killed)) == weights(api.train(*small_unet(device, "whole", *job)))
    return "the same bytes"


def chosen_checks(toy):
    """The slowest come first, so that they end in time."""
    checks = {
        check.__name__: check
        for check in (tune, kill_and_resume, parallel_folds, folds_in_turn_and_predictions)
    }
    checks["muon, graph against eager"] = partial(graph_against_eager, "muon")
    if toy:
        return checks | {"unet": partial(network, "unet")}
    checks |= {
        f"{name}, graph against eager": partial(graph_against_eager, name) for name in ("adamw", "sgd")
    }
    checks |= {"float16": float16, "embedding": embedding}
    checks |= {"two_ranks": two_ranks} if torch.cuda.device_count() > 1 else {}
    names = [path.stem for path in sorted(shipped("conf").glob("model/*.yaml"))]
    tasks = {name: settings(f"model={name}").model.task for name in names}
    checks |= {
        name: partial(bags if task == "outcome" else network, name)
        for name, task in tasks.items()
        if task != "tabular"
    }
    # Last, in case it leaves its process's GPU unusable.
    return checks | {"failed_capture": failed_capture}


def timed(check, device, study):
    start = time.perf_counter()
    with chdir(study), redirect_stdout(StringIO()):
        return check(device), time.perf_counter() - start


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a few small checks, on the CPU")
    toy = parser.parse_args(arguments).toy
    if not (toy or torch.cuda.is_available()):
        parser.error("PyTorch finds no GPU. --toy tries the checks themselves on the CPU.")
    device, checks, launcher = "cpu" if toy else "cuda", chosen_checks(toy), Launcher(jobs=1)
    if not toy:
        room = torch.cuda.get_device_properties(0).total_memory // GPU_BYTES_PER_CHECK
        # Each check is told of all the cores, so that it takes the paths that a user's run would.
        launcher = Launcher(
            jobs=max(1, min(int(room), usable_cores() // CORES_PER_CHECK)), threads=usable_cores()
        )
    paths = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    with TemporaryDirectory() as folder, patch.dict(os.environ, HF_HUB_OFFLINE="1", PYTHONPATH=paths):
        study = Path(folder)
        write_cohort(study / "discs", 6, SIDE)
        generate_cohort(study / "data" / "demo", patients=6, side_um=448, mpp=1)
        calls = [partial(timed, check, device, study) for check in checks.values()]
        outcomes = dict(run_calls(calls, launcher, study))
    failures = [outcome for outcome in outcomes.values() if isinstance(outcome, Exception)]
    for failure in failures:
        print(*getattr(failure, "__notes__", [repr(failure)]), sep="\n")
    print(f"\n{'CPU' if toy else torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for number, name in enumerate(checks):
        outcome = outcomes[number]
        line = f"FAILED  {outcome!r:.80}" if outcome in failures else f"ok {outcome[1]:4.0f} s  {outcome[0]}"
        print(f"{name:32}{line}")
    print(f"{len(checks) - len(failures)} passed, {len(failures)} failed")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
