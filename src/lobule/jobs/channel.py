"""Sending Python objects between two processes, with large arrays neither copied nor holding the GIL."""

import pickle
import socket
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import Any

import cloudpickle
import numpy as np

Message = Sequence[Any]
"""A pickle, and then the buffers that were left out of it."""

LARGE_BYTES = 1 << 16
SIZE_BYTES = 8


def packed(value: Any) -> Message:
    """Pickle a value. Its large arrays are referred to, so it must not change until it is sent."""
    buffers: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= LARGE_BYTES:
            buffers.append(raw)
        return raw.nbytes < LARGE_BYTES

    return [cloudpickle.dumps(value, buffer_callback=is_small), *buffers]


def unpacked(message: Message) -> Any:
    """The value that was `packed`."""
    return pickle.loads(message[0], buffers=message[1:])


class Channel:
    """One end of a socket pair. `multiprocessing`'s pipes would copy every block of pixels twice under the GIL."""

    def __init__(self, end: socket.socket) -> None:
        self.end = end

    def poll(self, seconds: float = 0) -> bool:
        """Whether a message, or the other end's closing, arrives within this time."""
        return bool(wait([self.end], seconds))

    def send(self, message: Message) -> None:
        self.end.sendall(np.array([len(message), *map(len, message)], np.int64).data)
        for part in message:
            self.end.sendall(part)

    def receive(self) -> Message:
        """Wait for a message. Raises EOFError if the other end has closed."""
        (count,) = self._read(SIZE_BYTES).view(np.int64)
        return [self._read(size) for size in self._read(count * SIZE_BYTES).view(np.int64)]

    def _read(self, size: int) -> np.ndarray:
        buffer, filled = np.empty(size, np.uint8), 0
        while filled < size:
            if not (count := self.end.recv_into(buffer.data[filled:], 0, socket.MSG_WAITALL)):
                raise EOFError
            filled += count
        return buffer
