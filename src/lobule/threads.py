"""Overlapping work in threads, with results in order and few of them held at once."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# While one thread reads or waits, the other computes.
MOST_THREADS = 2
_thread = threading.local()


def usable_cores() -> int:
    """How many physical cores this process may use, within its affinity, quota and OMP_NUM_THREADS."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(_cores(), int(asked))) if asked.isdecimal() else _cores()


@cache
def _cores() -> int:
    from joblib import cpu_count

    return cpu_count(only_physical_cores=True)


def thread_map(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int = MOST_THREADS
) -> Iterator[Result]:
    """Like `map`, but threads work a few items ahead of the consumer.

    Called from one of those threads, it is plain `map`, so that nested calls don't multiply the threads.
    """
    if usable_cores() == 1 or getattr(_thread, "is_worker", False):
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads, initializer=setattr, initargs=(_thread, "is_worker", True))
    try:
        yield from in_order((pool.submit(function, item) for item in items), threads + 1)
    finally:
        pool.shutdown(cancel_futures=True)


def in_order(futures: Iterable["Future[Result]"], ahead: int) -> Iterator[Result]:
    """The results of futures that are made on demand, at most `ahead` of the one that is waited for."""
    pending: deque[Future[Result]] = deque()
    try:
        for future in futures:
            pending.append(future)
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
