"""A process that makes one call after another, and dies with its parent."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
from joblib.externals.loky.backend.process import LokyProcess
from rich.console import Console

from lobule.console import console
from lobule.jobs.outcomes import JobLost, answer
from lobule.jobs.shares import limited_threads

PARENT_CHECK_SECONDS = 0.2


class Worker:
    def __init__(self, threads: int, gpus: str | None = None) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        variables = {"OMP_NUM_THREADS": str(threads)} | ({"CUDA_VISIBLE_DEVICES": gpus} if gpus else {})
        arguments = theirs, os.getpid(), threads, variables
        # A fork needs no imports. Neither way runs the user's script again, as multiprocessing's `spawn` would.
        if _can_fork():
            self.process = multiprocessing.get_context("fork").Process(
                target=_serve, args=arguments, daemon=True
            )
            # A fork hangs on the thread pools that it inherits. OpenCV's is stopped by the limit, and OpenMP's
            # belongs to the thread that used it, so a new thread has none.
            with limited_threads(1), ThreadPoolExecutor(1) as new_thread:
                new_thread.submit(self.process.start).result()
        else:
            self.process = LokyProcess(target=_serve, args=arguments, daemon=True, env=variables)
            self.process.start()
        theirs.close()

    def begin(self, call: Callable[[], Any]) -> None:
        # If it has died, `outcome` says so.
        with suppress(ConnectionError):
            self.connection.send_bytes(cloudpickle.dumps(call))

    def call(self, call: Callable[[], Any]) -> Any:
        """Make a call and wait for it. Its exception is raised here."""
        self.begin(call)
        # Processes forked later hold this pipe open too, so the worker's death need not close it.
        while not (self.connection.poll(PARENT_CHECK_SECONDS) or self.has_ended()):
            pass
        if isinstance(outcome := self.outcome(), Exception):
            raise outcome
        return outcome

    def has_ended(self) -> bool:
        return self.connection.poll() or not self.process.is_alive()

    def outcome(self) -> Any:
        with suppress(EOFError, OSError):
            if self.connection.poll():
                return pickle.loads(self.connection.recv_bytes())
        self.process.join()
        code = self.process.exitcode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        return JobLost(f"A worker {how}. If memory ran out, lower `launcher.jobs` or `batch_size`.")

    def ask_to_stop(self) -> None:
        """Its call gets to clean up, as by cancelling what it sent to Slurm."""
        self.process.terminate()

    def stop(self, patience: float = 0) -> None:
        """Wait up to `patience` seconds for it to end, and then kill it."""
        self.process.join(patience)
        self.kill()
        self.process.join()
        self.connection.close()

    def kill(self) -> None:
        if self.process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self.process.pid or 0, getattr(signal, "SIGKILL", signal.SIGTERM))


def starts_quickly() -> bool:
    """Whether a new worker has this process's imports. If not, it spends seconds on its own."""
    return _can_fork()


def _can_fork() -> bool:
    """CUDA and macOS's frameworks don't survive it."""
    torch = sys.modules.get("torch")
    return sys.platform == "linux" and not (torch and torch.cuda.is_available())


def _serve(connection: Connection, parent: int, threads: int, variables: dict[str, str]) -> None:
    os.environ.update(variables)
    # Ctrl-C is the parent's to answer.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    # A daemon may have no children, and DDP's other ranks are children.
    multiprocessing.current_process().daemon = False
    # Only the parent draws progress bars. One that is showing has taken over the streams and the console's lock.
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    plain = Console(force_terminal=False, force_jupyter=False, markup=False, emoji=False, soft_wrap=True)
    vars(console).update(vars(plain))
    with limited_threads(threads), suppress(EOFError, ConnectionError):
        while True:
            connection.send_bytes(answer(connection.recv_bytes()))


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(PARENT_CHECK_SECONDS)
    os._exit(1)
