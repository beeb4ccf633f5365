"""Calls as Slurm job arrays, through submitit: submitting them, following them and stopping them."""

import getpass
import math
import pickle
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import submitit
from submitit.core.utils import FailedJobError

from lobule.console import say
from lobule.errors import UserError
from lobule.files import remove, write_text
from lobule.jobs.worker import JobLost, answer
from lobule.settings import Device, Launcher

# Following Slurm jobs to their end, and stopping them.
#
# Results are read from files and the queue from `squeue`, since not every cluster has the database behind `sacct`.

SUBMITTED = "submitted.txt"
LONGEST_QUEUE_CHECK_SECONDS = 30
# How long NFS may take to show a file that a node wrote.
LATE_FILE_SECONDS = 60
CANCEL_SECONDS = 120


def cancel_submitted(folder: Path) -> None:
    """Stop the jobs sent from this folder, which outlive a submitter that is killed outright."""
    if not (folder / SUBMITTED).exists():
        return
    name, deadline = (folder / SUBMITTED).read_text(), time.monotonic() + CANCEL_SECONDS
    while shutil.which("squeue") and queued_jobs(name) != set():
        if time.monotonic() > deadline:
            raise UserError(
                f"Slurm hasn't stopped the jobs named {name}. Try again once `squeue` shows none."
            )
        subprocess.run(["scancel", "--user", getpass.getuser(), "--name", name], capture_output=True)
        time.sleep(1)
    for spent in (*folder.glob("*.pkl"), folder / SUBMITTED):
        remove(spent)


def outcomes(
    jobs: dict[int, submitit.Job], name: str, on_wait: Callable[[], None]
) -> Iterator[tuple[int, Any]]:
    """Follow Slurm jobs, and yield each one's index with its result or its exception, as they end."""
    started = checked = time.monotonic()
    left_queue: dict[int, float] = {}
    while jobs:
        time.sleep(1)
        on_wait()
        now = time.monotonic()
        if now - checked > min((now - started) / 10, LONGEST_QUEUE_CHECK_SECONDS):
            checked, queued = now, queued_jobs(name)
            # A controller that doesn't answer has lost nothing yet.
            gone = [index for index, job in jobs.items() if queued is not None and job.job_id not in queued]
            left_queue = {index: left_queue.get(index, now) for index in gone}
        # Listing the folder also makes NFS forget that a file was missing.
        files = {path.name for path in next(iter(jobs.values())).paths.folder.iterdir()}
        for index, job in list(jobs.items()):
            if job.paths.result_pickle.name in files:
                status, content = pickle.loads(job.paths.result_pickle.read_bytes())
                yield index, pickle.loads(content) if status == "success" else _lost(job)
            elif now - left_queue.get(index, math.inf) > LATE_FILE_SECONDS:
                yield index, _lost(job)
            else:
                continue
            del jobs[index]


def _lost(job: submitit.Job) -> JobLost:
    return JobLost(
        f"Slurm job {job.job_id} ended without a result: it was cancelled, ran out of memory or time, "
        f"or its node doesn't see these files. Its log is {job.paths.stdout}."
    )


def queued_jobs(name: str) -> set[str] | None:
    """The ids of the jobs that wait or run, or None if Slurm doesn't answer."""
    command = ["squeue", "--user", getpass.getuser(), "--name", name, "--array", "--noheader", "--format=%i"]
    listing = subprocess.run(command, capture_output=True, text=True)
    return None if listing.returncode else set(listing.stdout.split())


# Calls as Slurm job arrays, through submitit.

LARGEST_ARRAY = 1000
MOST_TIMEOUTS = 20


@dataclass
class Requeued(submitit.helpers.Checkpointable):
    """Started again after pre-emption or the time limit. It's the call's job to keep what it has done."""

    pickled_call: bytes
    import_path: list[str]

    def __call__(self) -> bytes:
        sys.path += [folder for folder in self.import_path if folder not in sys.path]
        return answer(self.pickled_call)


def run_on_slurm(
    calls: Sequence[Callable[[], Any]],
    launcher: Launcher,
    folder: Path,
    device: Device,
    on_wait: Callable[[], None],
) -> Iterator[tuple[int, Any]]:
    """Submit the calls as job arrays, and yield their outcomes. Leaving early cancels the rest."""
    name = f"lobule-{uuid.uuid4().hex[:8]}"
    if not shutil.which("squeue") or queued_jobs(name) is None:
        raise UserError("launcher=slurm, but `squeue` doesn't work here. Start on a cluster's login node.")
    cancel_submitted(folder)
    write_text(folder / SUBMITTED, name)
    try:
        jobs = _submit(calls, _executor(launcher, folder, device, name))
        say(f"Slurm    {len(jobs)} jobs named {name}; their logs are in {folder}")
        yield from outcomes(dict(enumerate(jobs)), name, on_wait)
    finally:
        cancel_submitted(folder)


def _executor(launcher: Launcher, folder: Path, device: Device, name: str) -> submitit.SlurmExecutor:
    threads = launcher.threads or launcher.devices
    executor = submitit.SlurmExecutor(folder.absolute(), max_num_timeout=MOST_TIMEOUTS)
    executor.update_parameters(
        job_name=name,
        partition=launcher.partition,
        account=launcher.account,
        time=launcher.minutes,
        mem=f"{launcher.memory_gb}G",
        ntasks_per_node=1,
        cpus_per_task=threads,
        gres=None if device == Device.cpu else f"gpu:{launcher.devices}",
        array_parallelism=launcher.jobs or LARGEST_ARRAY,
        wckey=None,
        stderr_to_stdout=True,
        setup=[
            # Inherited from an interactive job, these would make srun refuse to start.
            'unset "${!SLURM_CPU_BIND@}" SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU',
            # Nodes have no internet, so weights must come from the cache that the submitter filled.
            f"export OMP_NUM_THREADS={threads} HF_HUB_OFFLINE=1",
            *launcher.setup,
        ],
        srun_args=[f"--cpus-per-task={threads}"],
        additional_parameters={"requeue": True, **launcher.sbatch},
    )
    return executor


def _submit(calls: Sequence[Callable[[], Any]], executor: submitit.SlurmExecutor) -> list[submitit.Job]:
    jobs: list[submitit.Job] = []
    try:
        for start in range(0, len(calls), LARGEST_ARRAY):
            part = calls[start : start + LARGEST_ARRAY]
            jobs += executor.submit_array([Requeued(cloudpickle.dumps(call), sys.path) for call in part])
    except FailedJobError as error:
        raise UserError(
            f"Slurm refused the jobs: {str(error).strip()}\n"
            "Check launcher.partition, .account, .threads and .memory_gb. Without GPUs, add device=cpu."
        ) from error
    return jobs
