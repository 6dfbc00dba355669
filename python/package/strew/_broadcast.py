"""Handles to read-only values."""

import contextlib
import os
import socket
from typing import Any, Generic, TypeVar, cast

from . import _format, _native, _process

T = TypeVar("T")

CACHED_MAX = 1024


class Broadcast(Generic[T]):
    """A tiny, picklable handle from `broadcast`. `Broadcast(str(handle))` is the same handle.

    Dropping it frees nothing: call `destroy`.
    """

    __module__ = "strew"

    def __init__(self, text: str) -> None:
        self._text = _native.check_handle(text)

    @property
    def value(self) -> T:
        """The value, fetched once for each node and unpickled once for each process. Do not change it.

        NumPy arrays in it are read-only views of the node's one copy.
        """
        process = _process.current
        if (cached := process.values.get(self._text)) and cached[1].exists():
            return cast(T, cached[0])
        with process.turn(self._text):
            for text, (_, path) in process.values.copy().items():
                if not path.exists() or (len(process.values) >= CACHED_MAX and text != self._text):
                    process.values.pop(text, None)
            if not (cached := process.values.get(self._text)):
                descriptor, path = process.client().open(self._text)
                try:
                    cached = process.values[self._text] = (_format.load(descriptor), path)
                finally:
                    os.close(descriptor)
            return cast(T, cached[0])

    def unpersist(self) -> None:
        """Drops every copy but the publisher's, and leaves the handle usable. It takes that node, or an admin key."""
        self._release(destroys=False)

    def destroy(self) -> None:
        """Drops every copy, after which `value` raises `DestroyedError`. It takes the publisher, or an admin key."""
        self._release(destroys=True)

    def _release(self, destroys: bool) -> None:
        _process.current.client().release(self._text, destroys)
        _process.current.values.pop(self._text, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Broadcast, (self._text,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Broadcast) and other._text == self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"strew.Broadcast({self._text!r})"


def broadcast(value: T) -> Broadcast[T]:
    """Stores a picklable value on this node, which pins it. Nothing is sent before a node uses the handle."""
    parts = _format.dump(value)
    with contextlib.closing(_process.current.client().begin(sum(map(len, parts)))) as upload:
        # If the daemon has gone, `finish` says so.
        with socket.socket(fileno=os.dup(upload.descriptor)) as stream, contextlib.suppress(ConnectionError):
            # With a timeout, Python waits for the descriptor and leaves it non-blocking.
            stream.settimeout(86_400)
            for part in parts:
                stream.sendall(part)
        return Broadcast(upload.finish())
