"""Dividing this machine's cores, memory and GPUs among jobs."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
from threadpoolctl import threadpool_limits

from lobule.errors import UserError
from lobule.settings import Device
from lobule.settings.training import Launcher, LauncherName
from lobule.threads import usable_cores

USUAL_JOB_BYTES = 3e9
USABLE_MEMORY = 0.75
CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def settled(launcher: Launcher, count: int, device: Device, job_bytes: float = USUAL_JOB_BYTES) -> Launcher:
    """The launcher with `jobs` and `threads` chosen for `count` calls, whatever the machine's load."""
    if launcher.name != LauncherName.local:
        return launcher
    cores, gpus = usable_cores(), gpu_groups(device, launcher.devices)
    side_by_side = max(1, cores // (launcher.threads or launcher.devices))
    # Processes scale better than threads, and three jobs on two cores end sooner at once than as two and then one.
    suited = math.ceil(count / max(1, count // side_by_side))
    fitting = max(1, int(USABLE_MEMORY * _memory() / (job_bytes * launcher.devices)))
    jobs = min(count, launcher.jobs or len(gpus) or min(suited, fitting))
    return replace(launcher, jobs=jobs, threads=launcher.threads or max(1, cores // jobs))


def gpu_groups(device: Device, size: int) -> list[str]:
    """CUDA_VISIBLE_DEVICES for each job that can have `size` GPUs to itself."""
    if device == Device.cpu:
        return []
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if 0 < count < size:
        raise UserError(f"launcher.devices={size}, but PyTorch finds {count} GPUs. Lower it.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(number) for number in range(count)]
    return [",".join(names[start : start + size]) for start in range(0, count - size + 1, size)]


@contextmanager
def limited_threads(count: int | None) -> Iterator[None]:
    """Limit the threads of the libraries loaded so far, and by OMP_NUM_THREADS those of the others."""
    with ExitStack() as restore:
        if count:
            restore.callback(_set_variable, os.environ.get("OMP_NUM_THREADS"))
            _set_variable(str(count))
        if count and (torch := sys.modules.get("torch")):
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(count)
        if count and (cv2 := sys.modules.get("cv2")):
            restore.callback(cv2.setNumThreads, cv2.getNumThreads())
            cv2.setNumThreads(count)
        restore.enter_context(threadpool_limits(count, "blas"))
        yield


def _set_variable(threads: str | None) -> None:
    os.environ.pop("OMP_NUM_THREADS", None)
    if threads is not None:
        os.environ["OMP_NUM_THREADS"] = threads


def _memory() -> int:
    limits = [path.read_text().strip() for path in CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])
