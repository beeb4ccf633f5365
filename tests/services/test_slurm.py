import os
import subprocess
import sys
import threading
import time
from functools import partial

import pytest

from lobule import UserError, api
from lobule.cli.main import main
from lobule.jobs import run_calls
from lobule.jobs import slurm as slurm_queue
from lobule.jobs.worker import JobLost
from lobule.settings import Device, Launcher
from lobule.training.run_folder import RunFolder, claim_run_folder
from tests.cohorts import write_cohort
from tests.services.daemons import slurm_says, wait_until
from tests.training.test_launchers import QUICK
from tests.training.test_train import tracked, weights

SLURM = Launcher("slurm", threads=1)


def test_jobs_fail_alone_and_one_near_its_time_limit_is_requeued(slurm, tmp_path, monkeypatch):
    def warned_once():
        if "SLURM_RESTART_COUNT" not in os.environ:
            subprocess.run(["scancel", "--signal=USR2", os.environ["SLURM_JOB_ID"]])
            time.sleep(600)
        return os.environ["SLURM_RESTART_COUNT"], os.environ["HF_HUB_OFFLINE"]

    monkeypatch.setattr(slurm_queue, "LATE_FILE_SECONDS", 2)
    ended = dict(run_calls([warned_once, lambda: 1 / 0, partial(os._exit, 9)], SLURM, tmp_path / "my logs"))
    assert ended[0] == ("1", "1")
    assert (type(ended[1]), type(ended[2])) == (ZeroDivisionError, JobLost)
    assert not list(tmp_path.rglob("*.pkl"))


def test_a_request_that_slurm_refuses_says_what_to_change(slurm, tmp_path):
    with pytest.raises(UserError, match=r"(?s)Slurm refused.*gres.*device=cpu"):
        list(run_calls([os.getpid], SLURM, tmp_path, Device.auto))


def test_jobs_of_a_killed_submitter_are_stopped_before_their_folder_is_used_again(slurm, tmp_path):
    with claim_run_folder(tmp_path, {"fingerprint": "a"}, False):
        pass
    script = f"""
import functools, pathlib, time
from lobule.jobs import run_calls
from lobule.settings import Launcher
folder = pathlib.Path({str(RunFolder(tmp_path, "").jobs)!r})
list(run_calls([functools.partial(time.sleep, 600)], Launcher("slurm"), folder))
"""
    with subprocess.Popen([sys.executable, "-c", script]) as submitter:
        wait_until(lambda: submitter.poll() is not None or slurm_says("squeue", "-ho%T") == "RUNNING")
        submitter.kill()
    assert slurm_says("squeue", "-h")
    with claim_run_folder(tmp_path, {"fingerprint": "a"}, False):
        assert not slurm_says("squeue", "-h")


def test_a_cross_validation_that_is_preempted_gives_the_local_result(slurm, study):
    write_cohort(study / "data", 4)
    job = [*QUICK, "steps=100", "checkpoint_minutes=0"]

    def preempt():
        wait_until(lambda: list(study.glob("queued/.checkpoints/*/last.ckpt")))
        slurm_says("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true")

    threading.Thread(target=preempt, daemon=True).start()
    queued = api.train(*job, *slurm, "out=queued")
    assert any(
        "Restarts=1" in line and str(study) in line
        for line in slurm_says("scontrol", "-o", "show", "job").splitlines()
    )
    client, (parent, *children) = tracked(study)
    assert [run.info.status for run in (parent, *children)] == ["FINISHED"] * 3
    assert [len(client.get_metric_history(child.info.run_id, "loss")) for child in children] == [10, 10]
    local = api.train(*job, "out=local")
    assert weights(queued) == weights(local)
    assert (queued / "metrics.json").read_text() == (local / "metrics.json").read_text()


def test_a_sweep_runs_through_slurm_with_each_fold_on_two_devices(slurm, study):
    write_cohort(study / "data", 4)
    assert (
        main(["train", "-m", *QUICK, *slurm, "only_fold=0", "launcher.devices=2", "seed=0,1", "out=sweep"])
        == 0
    )
    first, second = (weights(study / "sweep" / f"seed-{seed}") for seed in (0, 1))
    assert first != second
    assert slurm_says("scontrol", "-o", "show", "job").count(f"WorkDir={study}") == 2
    assert [run.info.status for run in tracked(study)[1]] == ["FINISHED"] * 4
