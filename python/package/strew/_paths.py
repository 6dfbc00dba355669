"""Versions on this node, by path."""

from collections.abc import Callable, Iterator
from pathlib import Path

from . import _process

PINS_MAX = 64


def get(
    dest_or_id: str,
    *,
    version: int | None = None,
    timeout: float | None = None,
    progress: Callable[[int, int | None], object] | None = None,
) -> Path:
    """A version's path on this node, fetched once for each node, and checked. Only read it.

    Of a dest, it takes that `version`, or else the node's own if there is one, or else the newest. The path stays at
    least until this process ends, asks for the same again, or has got 64 others.
    """
    process = _process.current
    path, pin = process.client().get(dest_or_id, version, timeout, progress)
    with process.lock:
        process.pins.pop((dest_or_id, version), None)
        process.pins[dest_or_id, version] = pin
        if len(process.pins) > PINS_MAX:
            del process.pins[next(iter(process.pins))]
    return path


def watch(dest: str, *, timeout: float | None = None) -> Iterator[Path]:
    """Yields the path that `get` would return, and then another at each change, a rollback too, as `strew watch` does.

    Each path stays at least until the next is yielded, or the iterator is dropped. It waits out a dest that does not
    exist yet, and a daemon that restarts. `timeout` is for each wait, and the iterator can go on after one. In a forked
    child, it starts over.
    """
    return _Paths(dest, timeout)


class _Paths(Iterator[Path]):
    """No generator, since an error would end that. What it holds belongs to the process, which a fork leaves alone."""

    def __init__(self, dest: str, timeout: float | None) -> None:
        self.dest = dest
        self.timeout = timeout
        self.key = object()

    def __next__(self) -> Path:
        process = _process.current
        if self.key not in process.watches:
            process.watches[self.key] = process.client().watch(self.dest), None
        watch, _ = process.watches[self.key]
        path, pin = watch.next(self.timeout)
        process.watches[self.key] = watch, pin
        return path

    def __del__(self) -> None:
        _process.current.watches.pop(self.key, None)
