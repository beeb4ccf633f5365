"""Calls as Slurm job arrays, through submitit."""

import shutil
import sys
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
from lobule.files import write_text
from lobule.jobs.outcomes import answer
from lobule.jobs.slurm_queue import SUBMITTED, cancel_submitted, outcomes, queued_jobs
from lobule.settings import Device, Launcher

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
