"""The one way in to every launcher."""

from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

from lobule.jobs.local import run_locally
from lobule.jobs.outcomes import attempt
from lobule.jobs.shares import limited_threads, settled
from lobule.jobs.slurm import run_on_slurm
from lobule.settings import Device
from lobule.settings.launcher import Launcher, Place


def run_calls(
    calls: Sequence[Callable[[], Any]],
    launcher: Launcher,
    folder: Path,
    device: Device = Device.cpu,
    on_wait: Callable[[], None] = lambda: None,
) -> Generator[tuple[int, Any], None, None]:
    """Yield each call's index with its result or its exception, as they end. Leaving early stops the rest.

    Calls and results must pickle. Slurm may start a call again, and keeps its logs in `folder`, which the nodes
    must see and nobody else may be using. `device` says whether calls get GPUs. `on_wait` is called about once
    a second while other processes work.
    """
    if not calls:
        return
    launcher = settled(launcher, len(calls), device)
    if runs_here(launcher, len(calls)):
        for index, call in enumerate(calls):
            with limited_threads(launcher.threads):
                outcome = attempt(call)
            yield index, outcome
    elif launcher.name == Place.slurm:
        yield from run_on_slurm(calls, launcher, folder, device, on_wait)
    else:
        yield from run_locally(calls, launcher, device, on_wait)


def runs_here(launcher: Launcher, count: int) -> bool:
    """Whether a `settled` launcher makes this many calls in turn, in this process."""
    return launcher.name == Place.local and 1 in (launcher.jobs, count)
