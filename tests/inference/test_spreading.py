"""Prediction over worker processes, and in a GPU's padded batches. PyTorch on the CPU stands for the GPU."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lobule import UserError, load_model, read_annotations
from lobule.inference import job, spreading
from lobule.inference.runtimes import Sizes
from lobule.jobs.pool import Pool, StaysHere
from lobule.jobs.worker import JobLost
from tests.cohorts import read_csv
from tests.inference.models import SPOTS, draw, saved
from tests.inference.test_predict import contents, predict


@pytest.fixture
def batches(monkeypatch):
    """Run models as on a GPU, in small blocks. Gives the shape of every batch that a network sees."""
    shapes = []

    def as_on_a_gpu(folder, _):
        runtime = load_model(folder).runtime()
        return runtime._replace(
            scores=lambda pixels: shapes.append(tuple(pixels.shape)) or runtime.scores(pixels),
            sizes=Sizes(256, 64, 2**17, True),
        )

    monkeypatch.setattr(job, "open_runtime", as_on_a_gpu)
    return shapes


def with_cores(monkeypatch, cores):
    monkeypatch.setattr(spreading, "usable_cores", lambda: cores)
    monkeypatch.setattr(spreading, "WORTH_FORKING", 0 if cores > 1 else np.inf)


def test_any_number_of_cores_writes_the_same_bytes(study, monkeypatch, batches):
    chain = [saved(study / kind, kind) for kind in ("ducts", "cells", "cell_classes")]
    Path("slides").mkdir()
    Image.open(draw(study / "slides" / "a.png")).crop((0, 0, 100, 100)).save("slides/b.png")
    for cores in (1, 2):
        with_cores(monkeypatch, cores)
        predict(chain, out=f"on_{cores}", probabilities=True, flips=False)
    assert contents("on_1") == contents("on_2")
    found = read_annotations("on_2/a.geojson").shapes
    assert found["label"].value_counts().to_dict() == {
        "red": len(SPOTS) / 2,
        "blue": len(SPOTS) / 2,
        "duct": 4,
    }
    assert found["id"].is_unique


def test_small_images_share_batches_of_one_size_and_a_bad_one_fails_alone(study, monkeypatch, batches):
    Path("slides").mkdir()
    for number in range(40):
        Image.new("RGB", (50, 50), (number, 99, 255 * (number % 2))).save(f"slides/{number:02}.png")
    run = saved(study / "images", "images")
    with_cores(monkeypatch, 1)
    assert read_csv(predict(run, flips=True))["label"].tolist() == ["red", "blue"] * 20
    assert set(batches) == {(32, 64, 64, 3)}
    assert len(batches) <= 8

    sound = job.open_runtime(run, "")
    spoilt = sound._replace(scores=lambda pixels: sound.scores(pixels) / (pixels[:, 0, 0, :1] != 7))
    monkeypatch.setattr(job, "open_runtime", lambda *_: spoilt)
    with_cores(monkeypatch, 2)
    with pytest.raises(UserError, match=r"(?s)1 of 40 slides.*07: images gave scores that are not finite"):
        predict(run, out="again")


def test_workers_call_back_with_large_arrays_and_a_lost_one_is_an_error():
    here = StaysHere(lambda values: (os.getpid(), values + 1))
    with Pool(2, in_processes=True) as pool:
        found = list(pool.map(lambda n: (os.getpid(), *here(np.full(10**6, n))), range(5)))
        assert all(there != asked == os.getpid() for there, asked, _ in found)
        assert [values.mean() for *_, values in found] == [1, 2, 3, 4, 5]
        with pytest.raises(JobLost, match="SIGKILL"):
            pool.submit(lambda: os.kill(os.getpid(), signal.SIGKILL)).result()
