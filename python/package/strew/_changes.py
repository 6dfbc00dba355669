"""What changes a dest on the nodes, and the list of versions. All of it needs a tracker and a key."""

import os
from collections.abc import Callable, Iterable
from datetime import datetime, timezone
from typing import Literal

from . import _native, _process
from ._types import PartialError, Sent, UsageError, Version


def send(
    source: str | os.PathLike[str],
    dest: str | None = None,
    *,
    to: str,
    except_: str | Iterable[str] = (),
    message: str | None = None,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    keep: int | None = None,
    force: bool = False,
    once: bool = False,
    together: bool = False,
    follow_links: bool = False,
    chmod: str | None = None,
    no_times: bool = False,
    base: str | os.PathLike[str] | None = None,
    expect_size: int | None = None,
    max_rate: int | None = None,
    stall_timeout: float | None = None,
    timeout: float | None = None,
    progress: Callable[[int, int | None], object] | None = None,
) -> Sent:
    """Puts a file, a directory or what is at a URL on the nodes that `to` selects, as `strew send` does.

    It needs an admin's or a publisher's key. `dest` is by default the source's last name. `max_rate` is in bytes per
    second. `progress` gets the bytes so far, and the total. If only some targets have the content at the end, it raises
    `PartialError`.
    """
    if dest is None:
        dest = _native.last_name(source) or _default_dest(source)
    options = {
        "include": _as_list(include),
        "exclude": _as_list(exclude),
        "keep": keep,
        "once": once,
        "follow_links": follow_links,
        "chmod": chmod,
        "no_times": no_times,
        "base": base,
        "expect_size": expect_size,
        "max_rate": max_rate,
        "stall_timeout": stall_timeout,
    }
    change = _change(dest, to, except_, message, force, together)
    id, version, size, seconds, targets, commit = _process.current.client().send(
        source, change, options, timeout, progress
    )
    sent = Sent(id, version, size, seconds, dict(targets), commit)
    _check(f"{dest} is missing on", sent.targets, sent)
    return sent


def switch(
    dest: str,
    version: int | Literal["previous"],
    *,
    to: str,
    except_: str | Iterable[str] = (),
    message: str | None = None,
    force: bool = False,
    together: bool = False,
    timeout: float | None = None,
) -> list[str]:
    """Puts a version at its dest on the nodes that `to` selects, as `strew switch` does, and returns their names.

    If only some have switched, it raises `PartialError`.
    """
    if version != "previous" and not (isinstance(version, int) and version >= 0):
        raise UsageError(f'{version!r} is no version; give a number from `ls`, or "previous"')
    change = _change(dest, to, except_, message, force, together)
    targets = dict(_process.current.client().switch(None if version == "previous" else version, change, timeout))
    _check(f"{dest} was not switched on", targets)
    return list(targets)


def rm(
    dest: str,
    *,
    to: str,
    except_: str | Iterable[str] = (),
    message: str | None = None,
    timeout: float | None = None,
) -> list[str]:
    """Removes a dest and its versions from the nodes that `to` selects, as `strew rm` does, and returns their names.

    If only some have removed it, it raises `PartialError`.
    """
    targets = dict(_process.current.client().rm(_change(dest, to, except_, message, False, False), timeout))
    _check(f"{dest} was not removed from", targets)
    return list(targets)


def ls(dest: str | None = None, *, timeout: float | None = None) -> list[Version]:
    """The versions of every dest at or under this one, or of all."""
    return [
        Version(
            dest, number, id, size, datetime.fromtimestamp(sent, timezone.utc), holder, message, current, kept, missing
        )
        for dest, number, id, size, sent, holder, message, current, kept, missing in _process.current.client().ls(
            dest, timeout
        )
    ]


def _default_dest(source: str | os.PathLike[str]) -> str:
    """For a path such as `.`, which stands for its folder's name."""
    if "://" in os.fspath(source):
        raise UsageError("the URL ends in no name that will do as a dest; give one")
    return os.path.basename(os.path.abspath(source))


def _as_list(texts: str | Iterable[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def _change(
    dest: str, to: str, exceptions: str | Iterable[str], message: str | None, force: bool, together: bool
) -> dict[str, object]:
    return {
        "dest": dest,
        "to": to,
        "exceptions": _as_list(exceptions),
        "message": message,
        "force": force,
        "together": together,
    }


def _check(failure: str, targets: dict[str, str | None], sent: Sent | None = None) -> None:
    if failures := [f"{name}: {error}" for name, error in targets.items() if error is not None]:
        raise PartialError(
            f"{failure} {len(failures)} of {len(targets)} nodes; {'; '.join(failures[:3])}", sent, targets
        )
