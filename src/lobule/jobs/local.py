"""Calls in several processes on this machine."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import wait
from typing import Any

from lobule.jobs.shares import gpu_groups
from lobule.jobs.worker import Worker
from lobule.settings import Device, Launcher

WAIT_SECONDS, CLEAN_UP_SECONDS = 1, 10


def run_locally(
    calls: Sequence[Callable[[], Any]], launcher: Launcher, device: Device, on_wait: Callable[[], None]
) -> Generator[tuple[int, Any], None, None]:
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
            wait([workers[slot].connection for slot in busy], WAIT_SECONDS)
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
