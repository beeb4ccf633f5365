"""Running a list of calls in this process, in local workers or on Slurm."""

import io
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, redirect_stdout
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TextIO, TypeVar

from lobule.console import progress_bar
from lobule.errors import UserError
from lobule.jobs.shares import gpu_groups, limited_threads, settled
from lobule.jobs.slurm import run_on_slurm
from lobule.jobs.worker import JobLost, Worker, attempt, starts_quickly
from lobule.settings import Device, Launcher
from lobule.settings.training import LauncherName
from lobule.threads import usable_cores

WAIT_SECONDS, CLEAN_UP_SECONDS = 1, 10


def run_locally(
    calls: Sequence[Callable[[], Any]], launcher: Launcher, device: Device, on_wait: Callable[[], None]
) -> Generator[tuple[int, Any], None, None]:
    """Make the calls in `launcher.jobs` worker processes, and yield each index with its outcome, as they end.

    The pools of loky and concurrent.futures fail every call when one worker is killed, as for want of memory,
    and can't give each worker a GPU of its own.
    """
    gpus = gpu_groups(device, launcher.devices)
    waiting = deque(enumerate(calls))
    workers: dict[int, Worker] = {}
    busy: dict[int, int] = {}

    def refill(slot: int) -> None:
        if slot in workers and not (waiting and workers[slot].process.is_alive()):
            workers.pop(slot).stop()
        if waiting:
            if slot not in workers:
                workers[slot] = Worker(launcher.threads or 1, gpus[slot % len(gpus)] if gpus else None)
            busy[slot], call = waiting.popleft()
            workers[slot].begin(call)

    try:
        for slot in range(launcher.jobs or 1):
            refill(slot)
        while busy:
            wait([workers[slot].connection.end for slot in busy], WAIT_SECONDS)
            on_wait()
            for slot in [slot for slot in busy if workers[slot].has_ended()]:
                ended = busy.pop(slot), workers[slot].outcome()
                refill(slot)
                yield ended
    finally:
        for worker in workers.values():
            worker.ask_to_stop()
        for worker in workers.values():
            worker.stop(CLEAN_UP_SECONDS)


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
    elif launcher.name == LauncherName.slurm:
        yield from run_on_slurm(calls, launcher, folder, device, on_wait)
    else:
        yield from run_locally(calls, launcher, device, on_wait)


def runs_here(launcher: Launcher, count: int) -> bool:
    """Whether a `settled` launcher makes this many calls in turn, in this process."""
    return launcher.name == LauncherName.local and 1 in (launcher.jobs, count)


# The same work on each of a cohort's rows, on several cores once it proves long enough.

Item = TypeVar("Item")
Result = TypeVar("Result")

# The first items pay for imports, and say little about the rest.
TRIAL_SECONDS, WORTHWHILE_SECONDS, SHARE_SECONDS = 2, 6, 1
# A forked worker has nothing to import, and pays for itself this many times sooner.
FORKING_ADVANTAGE = 4
# This may be a cluster's login node, and its disk is the next limit anyway.
MOST_JOBS = 8


def process_map(function: Callable[[Item], Result], items: Sequence[Item], description: str) -> list[Result]:
    """`map`, with a progress bar. The function, items and results must pickle, and had better be small."""
    results: list[Result] = []
    start, has_cores = time.monotonic(), usable_cores() > 1
    haste = FORKING_ADVANTAGE if starts_quickly() else 1
    with progress_bar() as bar:
        advance = partial(bar.advance, bar.add_task(description, total=len(items)))
        for done, item in enumerate(items, 1):
            results.append(function(item))
            advance()
            spent, left = haste * (time.monotonic() - start), len(items) - done
            if has_cores and left > 1 and spent > TRIAL_SECONDS and left * spent / done > WORTHWHILE_SECONDS:
                size = math.ceil(SHARE_SECONDS * done / spent)
                shares = [items[first : first + size] for first in range(done, len(items), size)]
                return results + _in_processes(function, shares, advance)
    return results


def _in_processes(
    function: Callable[[Item], Result], shares: list[Sequence[Item]], advance: Callable[[int], None]
) -> list[Result]:
    launcher = settled(Launcher(threads=1), min(len(shares), usable_cores(), MOST_JOBS), Device.cpu)
    calls, ended = [partial(_each, function, share) for share in shares], {}
    with closing(run_locally(calls, launcher, Device.cpu, lambda: None)) as outcomes:
        for index, outcome in outcomes:
            if isinstance(outcome, JobLost):
                raise UserError(
                    "A process that was reading the cohort died. If memory ran out, set OMP_NUM_THREADS=1."
                ) from outcome
            if isinstance(outcome, Exception):
                raise outcome
            ended[index] = outcome
            advance(len(outcome))
    return [result for index in sorted(ended) for result in ended[index]]


def _each(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return list(map(function, items))


# The runs of a sweep all in Slurm's queue together, each followed by a process on this machine.

# Each takes about a gigabyte of a login node.
MOST_AT_ONCE = 8


class Numbered(io.TextIOBase):
    """A stream that marks each line with the number of its job."""

    def __init__(self, number: int, stream: TextIO) -> None:
        self.number, self.stream, self.unfinished = number, stream, ""

    def write(self, text: str) -> int:
        *lines, self.unfinished = (self.unfinished + text).split("\n")
        print("".join(f"[{self.number}] {line}\n" for line in lines), end="", file=self.stream, flush=True)
        return len(text)


def run_together(runs: Mapping[int, Callable[[], Any]]) -> None:
    """Run a sweep's commands side by side, so that their jobs are in Slurm's queue together.

    `runs` are keyed by their number in the sweep. One that fails leaves the others to finish.
    """
    calls = [partial(_run_numbered, *item) for item in runs.items()]
    launcher = Launcher(jobs=min(len(calls), MOST_AT_ONCE), threads=1)
    ended = dict(run_locally(calls, launcher, Device.cpu, lambda: None))
    failed = {number: ended[index] for index, number in enumerate(runs) if ended[index] is not None}
    for error in failed.values():
        if not isinstance(error, UserError | OSError):
            raise error
    if failed:
        raise UserError("\n".join(f"Job {number}: {error}" for number, error in failed.items()))


def _run_numbered(number: int, run: Callable[[], Any]) -> None:
    with redirect_stdout(Numbered(number, sys.stdout)):
        run()
