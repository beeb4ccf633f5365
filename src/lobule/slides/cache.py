"""Bounded caches, one set per process. Slides hold only keys into them, so they pickle and fork."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Cache:
    """Drops what was least recently used, but keeps two entries of any size: an image and its mask."""

    def __init__(self, budget: int, weigh: Callable[[Any], int]) -> None:
        self._budget, self._weigh = budget, weigh
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()
        self._inherited: list[object] = []
        self._start_afresh()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        # A parent's handles share its file positions and may be locked: neither use nor close them.
        self._inherited.append(self._entries)
        self._entries, self._weight, self._lock = OrderedDict(), 0, threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        value = make()
        with self._lock:
            if key not in self._entries:
                self._entries[key] = value
                self._weight += self._weigh(value)
            # A dropped handle closes itself once the last thread has finished with it.
            while self._weight > self._budget and len(self._entries) > 2:
                self._weight -= self._weigh(self._entries.popitem(last=False)[1])
        return value

    def discard(self, key: Hashable) -> None:
        with self._lock:
            if key in self._entries:
                self._weight -= self._weigh(self._entries.pop(key))


MOST_OPEN = 32
OPEN_FILES = Cache(MOST_OPEN, lambda _: 1)
TILES = Cache(64 << 20, lambda pixels: pixels.nbytes)
PICTURES = Cache(128 << 20, lambda pixels: pixels.nbytes + 1024)
