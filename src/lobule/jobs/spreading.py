"""The same work on each of a cohort's rows, on several cores once it proves long enough."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import TypeVar

from lobule.console import progress_bar
from lobule.errors import UserError
from lobule.jobs.local import run_locally
from lobule.jobs.outcomes import JobLost
from lobule.jobs.shares import settled
from lobule.lanes import usable_cores
from lobule.settings import Device, Launcher

Item = TypeVar("Item")
Result = TypeVar("Result")

# The first items pay for imports, and say little about the rest.
TRIAL_SECONDS, WORTHWHILE_SECONDS, SHARE_SECONDS = 2, 6, 1
# This may be a cluster's login node, and its disk is the next limit anyway.
MOST_JOBS = 8


def spread(function: Callable[[Item], Result], items: Sequence[Item], description: str) -> list[Result]:
    """`map`, with a progress bar. The function, items and results must pickle, and had better be small."""
    results: list[Result] = []
    start, has_cores = time.monotonic(), usable_cores() > 1
    with progress_bar() as bar:
        advance = partial(bar.advance, bar.add_task(description, total=len(items)))
        for done, item in enumerate(items, 1):
            results.append(function(item))
            advance()
            spent, left = time.monotonic() - start, len(items) - done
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
