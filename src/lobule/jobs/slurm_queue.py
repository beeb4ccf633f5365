"""Following Slurm jobs to their end, and stopping them.

Results are read from files and the queue from `squeue`, since not every cluster has the database behind `sacct`.
"""

import getpass
import math
import pickle
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import submitit

from lobule.errors import UserError
from lobule.files import remove
from lobule.jobs.outcomes import JobLost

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
