import os
import signal
import subprocess
import sys
import time
from functools import partial

import cv2
import numpy as np
import psutil
import pytest
import torch

from lobule import UserError
from lobule import threads as lanes
from lobule.jobs import run_calls, settled, shares, worker
from lobule.jobs.running import run_together
from lobule.jobs.worker import JobLost
from lobule.settings import Device, Launcher


@pytest.fixture(params=["forked", "fresh"])
def either_start(request, monkeypatch):
    if request.param == "fresh":
        monkeypatch.setattr(worker, "_can_fork", lambda: False)


def test_a_call_that_fails_or_is_killed_fails_alone(tmp_path, either_start):
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def fail(error):
        raise error()

    calls = [
        lambda: os.kill(os.getpid(), signal.SIGKILL),
        partial(fail, partial(UserError, "no")),
        partial(fail, partial(Awkward, 1, 2)),
        *(partial(pow, number, 2) for number in range(3)),
    ]
    ended = dict(run_calls(calls, Launcher(jobs=2), tmp_path))
    assert [type(ended[index]) for index in range(3)] == [JobLost, UserError, RuntimeError]
    assert "SIGKILL" in str(ended[0])
    assert "1 and 2" in str(ended[2])
    assert [ended[index] for index in (3, 4, 5)] == [0, 1, 4]


def test_one_job_runs_here_and_carries_on_after_a_failure(tmp_path):
    ended = dict(run_calls([lambda: 1 / 0, os.getpid], Launcher(jobs=1), tmp_path))
    assert (type(ended[0]), ended[1]) == (ZeroDivisionError, os.getpid())


def test_results_come_as_they_end_and_leaving_stops_the_rest(tmp_path):
    before = set(psutil.Process().children())

    def slow():
        try:
            (tmp_path / "busy").touch()
            time.sleep(600)
        finally:
            (tmp_path / "busy").unlink()

    def quick():
        while not (tmp_path / "busy").exists():
            time.sleep(0.01)

    outcomes = run_calls([slow, quick], Launcher(jobs=2), tmp_path)
    assert next(outcomes) == (1, None)
    outcomes.close()
    assert not (tmp_path / "busy").exists()
    assert set(psutil.Process().children()) <= before


def test_workers_use_threads_although_the_parent_has(tmp_path):
    def compute():
        cv2.GaussianBlur(np.zeros((1024, 1024, 3), np.uint8), (9, 9), 2)
        return torch.get_num_threads(), torch.ones(10**6).exp().log().round().sum().item()

    with shares.limited_threads(2):
        expected = compute()
        assert dict(run_calls([compute] * 2, Launcher(jobs=2, threads=2), tmp_path)) == {
            0: expected,
            1: expected,
        }


@pytest.mark.parametrize("forks", [True, False])
def test_workers_of_an_unguarded_script_die_with_it(tmp_path, forks):
    (tmp_path / "script.py").write_text(f"""
import os, pathlib, time
from lobule.jobs import run_calls, worker
from lobule.settings import Launcher
worker._can_fork = lambda: {forks}
def linger():
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(600)
list(run_calls([linger] * 2, Launcher(jobs=2), pathlib.Path()))
""")
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, stdout=subprocess.PIPE) as script:
        assert len({int(script.stdout.readline()) for _ in range(2)} - {script.pid}) == 2
        script.kill()
        # The pipe closes only when every process that inherited it has gone.
        assert script.communicate(timeout=60)[0] == b""


@pytest.mark.parametrize(
    ("cores", "gigabytes", "count", "asked", "expected"),
    [
        (2, 64, 3, {}, (3, 1)),
        (2, 64, 100, {}, (2, 1)),
        (2, 64, 1, {}, (1, 2)),
        (1, 64, 3, {}, (1, 1)),
        (16, 64, 5, {}, (5, 3)),
        (16, 8, 5, {}, (2, 8)),
        (16, 64, 8, {"threads": 8}, (2, 8)),
        (16, 64, 5, {"jobs": 1}, (1, 16)),
    ],
)
def test_cores_and_memory_are_divided(monkeypatch, cores, gigabytes, count, asked, expected):
    monkeypatch.setattr(lanes, "_cores", lambda: 32)
    monkeypatch.setenv("OMP_NUM_THREADS", str(cores))
    monkeypatch.setattr(shares, "_memory", lambda: gigabytes * 1e9)
    launcher = settled(Launcher(**asked), count, Device.cpu)
    assert (launcher.jobs, launcher.threads) == expected


@pytest.mark.parametrize(("devices", "expected"), [(1, {"2", "3", "5", "7"}), (2, {"2,3", "5,7"})])
def test_each_job_gets_its_own_of_the_visible_gpus(tmp_path, monkeypatch, devices, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,5,7")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    calls = [partial(os.getenv, "CUDA_VISIBLE_DEVICES")] * 4
    assert {
        seen for _, seen in run_calls(calls, Launcher(devices=devices), tmp_path, Device.auto)
    } == expected
    with pytest.raises(UserError, match="finds 4 GPUs"):
        settled(Launcher(devices=5), 1, Device.auto)


def test_slurm_is_refused_where_there_is_none(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="login node"):
        list(run_calls([os.getpid], Launcher("slurm"), tmp_path))


def test_the_runs_of_a_sweep_are_told_apart_and_fail_alone(capfd):
    def refuse():
        raise UserError("no")

    with pytest.raises(UserError, match="Job 1: no"):
        run_together({1: refuse, 2: partial(print, "one\ntwo")})
    assert capfd.readouterr().out == "[2] one\n[2] two\n"


def test_a_librarys_pool_would_lose_every_fold_with_the_one_that_is_killed():
    """Why `run_locally` is our own. If this test ever fails, loky can take its place."""
    from joblib.externals import loky

    with loky.ProcessPoolExecutor(2) as pool:
        healthy = pool.submit(time.sleep, 60)
        pool.submit(os._exit, 9)
        assert isinstance(healthy.exception(), loky.BrokenProcessPool)
