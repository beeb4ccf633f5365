"""Work that another process does, in order, while this one carries on training."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from lobule.jobs.worker import Worker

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
