"""Workers that share one command's many short calls, and can ask the command's own process to run its network."""

import ctypes
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, ParamSpec, Self, TypeVar
from weakref import WeakValueDictionary

from lobule.jobs.worker import Worker, ask_parent
from lobule.threads import in_order

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
"""`map` itself, or a pool's."""


class Pool:
    """Makes `size` calls at a time. Leaving its `with` block abandons those that have not ended.

    Args:
        in_processes: Whether each call goes to a worker process, out of reach of the GIL. Calls and results must
            then pickle. Otherwise threads make them, which start at once.
    """

    def __init__(self, size: int, in_processes: bool) -> None:
        self._size, self._threads = size, ThreadPoolExecutor(size)
        self._workers = [Worker(1) for _ in range(size if in_processes else 0)]
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def submit(self, function: Callable[..., Result], *arguments: Any) -> "Future[Result]":
        """Call `function(*arguments)` once a worker is free."""
        return self._threads.submit(self._call, partial(function, *arguments))

    def map(self, function: Callable[[Any], Result], items: Iterable[Any]) -> Iterator[Result]:
        """Like `map`, but the workers keep a few items ahead of the consumer."""
        return in_order((self.submit(function, item) for item in items), 2 * self._size)

    def _call(self, call: Callable[[], Result]) -> Result:
        if not self._workers:
            return call()
        worker = self._idle.get()
        try:
            return worker.call(call)
        finally:
            self._idle.put(worker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown()
        for worker in self._workers:
            worker.stop()


def release_freed_memory() -> None:
    """Give the system back what this process has freed. On Linux it would keep that for the thread that freed it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


_staying: "WeakValueDictionary[int, StaysHere]" = WeakValueDictionary()


class StaysHere(Generic[Arguments, Result]):
    """A function that always runs in the process that made it. A pool's worker gets a copy that calls back."""

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        self._function = function
        _staying[id(self)] = self

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        return self._function(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (_call_back, id(self))


def _call_back(key: int, *arguments: Any, **keywords: Any) -> Any:
    return ask_parent(partial(_call_here, key, *arguments, **keywords))


def _call_here(key: int, *arguments: Any, **keywords: Any) -> Any:
    return _staying[key](*arguments, **keywords)
