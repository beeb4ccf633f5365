"""A process that makes one call after another and dies with its parent, and an object hosted in one."""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Self, TypeVar

import cloudpickle
from joblib.externals.loky.backend.process import LokyProcess
from rich.console import Console

from lobule.console import console
from lobule.errors import UserError
from lobule.jobs.channel import Channel, Message, packed, unpacked
from lobule.jobs.shares import limited_threads


class JobLost(UserError):
    """The process that was making a call ended without an answer."""


def attempt(call: Callable[[], Any]) -> Any:
    """The call's result, or the exception that it raised."""
    try:
        return call()
    except Exception as error:
        return error


def answer(pickled_call: bytes) -> bytes:
    """The call's pickled result or exception."""
    try:
        return cloudpickle.dumps(pickle.loads(pickled_call)())
    except Exception as error:
        return _pickled_error(error)


def _reply(call: Callable[[], Any]) -> Message:
    try:
        return packed(call())
    except Exception as error:
        return [_pickled_error(error)]


def _pickled_error(error: Exception) -> bytes:
    trace = "".join(traceback.format_exception(error))
    error.add_note(f"In the worker:\n{trace}")
    # Some libraries' exceptions can't be rebuilt from their own pickle.
    rebuilt = attempt(lambda: pickle.loads(cloudpickle.dumps(error)))
    return cloudpickle.dumps(error if type(rebuilt) is type(error) else RuntimeError(trace))


PARENT_CHECK_SECONDS = 0.2
# In a worker, its connection to the parent.
_to_parent: list[Channel] = []


class Question(NamedTuple):
    """A call that a worker wants its parent to make."""

    call: Callable[[], Any]


def ask_parent(call: Callable[[], Any]) -> Any:
    """From within `Worker.call`, have the parent make a call, and wait for it. Its exception is raised here."""
    _to_parent[0].send(packed(Question(call)))
    if isinstance(outcome := unpacked(_to_parent[0].receive()), Exception):
        raise outcome
    return outcome


class Worker:
    """A process that makes one call after another, and dies with its parent.

    Args:
        threads: How many cores its libraries may use.
        gpus: Its CUDA_VISIBLE_DEVICES.
    """

    def __init__(self, threads: int, gpus: str | None = None) -> None:
        ours, theirs = socket.socketpair()
        self.connection = Channel(ours)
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
        self._send(packed(call))

    def call(self, call: Callable[[], Any]) -> Any:
        """Make a call and wait for it, answering its questions meanwhile. Its exception is raised here."""
        self.begin(call)
        while isinstance(outcome := self._awaited(), Question):
            self._send(_reply(outcome.call))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _send(self, message: Message) -> None:
        # If it has died, `outcome` says so.
        with suppress(ConnectionError):
            self.connection.send(message)

    def _awaited(self) -> Any:
        # The worker's own children hold its socket open too, so its death need not close that.
        while not (self.connection.poll(PARENT_CHECK_SECONDS) or self.has_ended()):
            pass
        return self.outcome()

    def has_ended(self) -> bool:
        return self.connection.poll() or not self.process.is_alive()

    def outcome(self) -> Any:
        with suppress(EOFError, OSError):
            if self.connection.poll():
                return unpacked(self.connection.receive())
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
        self.connection.end.close()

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


def _serve(end: socket.socket, parent: int, threads: int, variables: dict[str, str]) -> None:
    os.environ.update(variables)
    _to_parent[:] = [connection := Channel(end)]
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
            connection.send(_reply(partial(_make_call, connection.receive())))


def _make_call(message: Message) -> Any:
    return unpacked(message)()


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(PARENT_CHECK_SECONDS)
    os._exit(1)


Host = TypeVar("Host")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

# In a background process, the object that its calls are made on.
_hosted: list[Any] = []


class Background(Generic[Host]):
    """An object that lives in another process, whose methods are called without waiting for them.

    A thread would not do: the work is mostly Python, and would hold the GIL that feeds the GPU.

    Args:
        build: Makes the object. Whatever it imports is imported in the background.
        threads: The cores that can be spared. With none, the object lives here and each call is made at once.
    """

    def __init__(self, build: Callable[[], Host], threads: int) -> None:
        self._build, self._host = build, list[Host]()
        self._worker = Worker(threads) if threads > 0 else None
        self._sender = ThreadPoolExecutor(1)
        if self._worker:
            self._built = self._sender.submit(self._worker.call, partial(_host, build))

    def submit(
        self,
        method: Callable[Concatenate[Host, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> "Future[Result]":
        """Call `method(object, *arguments)` after the calls submitted so far. All three must pickle."""
        if self._worker:
            return self._sender.submit(self._send, self._worker, partial(_call, method, arguments, keywords))
        future: Future[Result] = Future()
        try:
            self._host = self._host or [self._build()]
            future.set_result(method(self._host[0], *arguments, **keywords))
        except Exception as error:
            future.set_exception(error)
        return future

    def _send(self, worker: Worker, call: Callable[[], Result]) -> Result:
        self._built.result()
        return worker.call(call)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Calls that have not ended are abandoned."""
        self._sender.shutdown(wait=False, cancel_futures=True)
        if self._worker:
            self._worker.kill()
            self._sender.shutdown()
            self._worker.stop()


def _host(build: Callable[[], Any]) -> None:
    _hosted[:] = [build()]


def _call(method: Callable[..., Result], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Result:
    return method(_hosted[0], *arguments, **keywords)
