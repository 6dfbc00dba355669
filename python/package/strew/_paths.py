"""Files and directories, by path."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from . import _process
from ._types import PartialError, Sent

PINS_MAX = 64


def send(
    source: str | os.PathLike[str],
    dest: str | None = None,
    *,
    to: str,
    exclude: str | Iterable[str] = (),
    keep: int | None = None,
    force: bool = False,
    once: bool = False,
    together: bool = False,
    timeout: float | None = None,
    progress: Callable[[int, int | None], object] | None = None,
) -> Sent:
    """Puts a file or a directory on the nodes that `to` selects, as `strew send` does. It needs an admin key.

    `dest` is by default the source's last name. `progress` gets the bytes so far, and the total. If only some targets
    have the content at the end, it raises `PartialError`.
    """
    if dest is None:
        dest = os.path.basename(os.path.abspath(source))
    options = ([exclude] if isinstance(exclude, str) else list(exclude), keep, force, once, together)
    id, version, size, seconds, targets = _process.current.client().send((source, dest, to), options, timeout, progress)
    sent = Sent(id, version, size, seconds, dict(targets))
    if failures := [f"{name}: {error}" for name, error in targets if error is not None]:
        raise PartialError(
            f"{dest} is missing on {len(failures)} of {len(targets)} nodes; {'; '.join(failures[:3])}", sent
        )
    return sent


def get(
    dest_or_id: str,
    *,
    timeout: float | None = None,
    progress: Callable[[int, int | None], object] | None = None,
) -> Path:
    """A version's path on this node, fetched once for each node, and checked. Only read it.

    Of a dest, it takes the node's own version if there is one, else the newest. The path stays at least until this
    process ends, gets the same name again, or has got 64 others.
    """
    process = _process.current
    path, pin = process.client().get(dest_or_id, timeout, progress)
    with process.lock:
        process.pins.pop(dest_or_id, None)
        process.pins[dest_or_id] = pin
        if len(process.pins) > PINS_MAX:
            del process.pins[next(iter(process.pins))]
    return path
