"""What each process has one of: its client, and the values and versions that it has asked for."""

import atexit
import ctypes
import os
import threading
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from . import _native


class Process:
    def __init__(self, parents_peer: Path | None = None) -> None:
        self.lock = threading.Lock()
        self.turns: WeakValueDictionary[str, Any] = WeakValueDictionary()
        # Each value counts for as long as the node keeps the file that it came from.
        self.values: dict[str, tuple[Any, Path]] = {}
        self.pins: dict[tuple[str, int | None], object] = {}
        # Each with the pin of its last path.
        self.watches: dict[object, tuple[_native.Watch, object]] = {}
        self.peer = parents_peer
        self.connected: _native.Client | None = None

    def client(self) -> _native.Client:
        with self.lock:
            if self.connected is None:
                self.connected = _native.Client(self.peer)
                self.peer = self.connected.own_folder or self.peer
            return self.connected

    def turn(self, handle: str) -> Any:
        """A lock for each handle, so that none waits for another."""
        with self.lock:
            return self.turns.setdefault(handle, threading.RLock())


current = Process()


def _after_fork() -> None:
    """The client's threads stayed in the parent, and dropping its sockets here would disturb them."""
    global current
    inherited, current = current, Process(current.peer)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
    current.values = inherited.values


@atexit.register
def _close() -> None:
    if current.connected is not None:
        current.connected.close()


os.register_at_fork(after_in_child=_after_fork)
