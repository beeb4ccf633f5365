"""The runs of a sweep all in Slurm's queue together, each followed by a process on this machine."""

import io
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from functools import partial
from typing import Any, TextIO

from lobule.errors import UserError
from lobule.jobs.local import run_locally
from lobule.settings import Device, Launcher

# Each takes about a gigabyte of a login node.
MOST_AT_ONCE = 8


class Numbered(io.TextIOBase):
    """Whole lines, marked with their job."""

    def __init__(self, number: int, stream: TextIO) -> None:
        self.number, self.stream, self.unfinished = number, stream, ""

    def write(self, text: str) -> int:
        *lines, self.unfinished = (self.unfinished + text).split("\n")
        print("".join(f"[{self.number}] {line}\n" for line in lines), end="", file=self.stream, flush=True)
        return len(text)


def run_together(runs: Mapping[int, Callable[[], Any]]) -> None:
    """`runs` are keyed by their number in the sweep. One that fails leaves the others to finish."""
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
