"""Puts a value, a file or a directory on N machines in the time of one copy.

It goes through this node's daemon if there is one. Otherwise it needs STREW_TRACKER and STREW_KEY, and runs a
temporary peer until the process ends. Calls release the GIL, and Ctrl-C stops them.
"""

from ._broadcast import Broadcast, broadcast
from ._changes import ls, rm, send, switch
from ._native import VERSION as __version__
from ._paths import get, watch
from ._types import DestroyedError, PartialError, Sent, StrewError, UsageError, Version

__all__ = [
    "Broadcast",
    "DestroyedError",
    "PartialError",
    "Sent",
    "StrewError",
    "UsageError",
    "Version",
    "__version__",
    "broadcast",
    "get",
    "ls",
    "rm",
    "send",
    "switch",
    "watch",
]
