"""Calls, and what came of them, on their way between processes."""

import pickle
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle

from lobule.errors import UserError


class JobLost(UserError):
    """The process that was making a call ended without an answer."""


def attempt(call: Callable[[], Any]) -> Any:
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


def _pickled_error(error: Exception) -> bytes:
    trace = "".join(traceback.format_exception(error))
    error.add_note(f"In the worker:\n{trace}")
    # Some libraries' exceptions can't be rebuilt from their own pickle.
    rebuilt = attempt(lambda: pickle.loads(cloudpickle.dumps(error)))
    return cloudpickle.dumps(error if type(rebuilt) is type(error) else RuntimeError(trace))
