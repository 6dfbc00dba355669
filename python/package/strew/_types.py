"""Results and errors."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True)
class Sent:
    """How a send went. `targets` has each node's error, or None if it holds the content or a later change."""

    id: str
    version: int
    bytes: int
    seconds: float
    targets: dict[str, str | None]
    commit: str | None = None  # Of a source on the Hub.


@dataclass(frozen=True)
class Version:
    """One version of a dest. The lists name the nodes that have it at the dest, keep it aside, or lack it."""

    dest: str
    number: int
    id: str
    bytes: int
    sent: datetime
    holder: str | None
    message: str | None
    current: list[str]
    kept: list[str]
    missing: list[str]


class StrewError(Exception):
    """Its text says what failed, why, and what to try."""


class UsageError(StrewError, ValueError):
    """An argument or a setting is wrong, or is missing."""


class DestroyedError(StrewError):
    """The handle's value has been destroyed, or no node holds it any more."""


class PartialError(StrewError):
    """A change has reached some of its targets, but not all. `targets` has each node's error, or None.

    `sent` is None unless the change is a send.
    """

    def __init__(self, text: str, sent: Sent | None, targets: dict[str, str | None] | None = None) -> None:
        super().__init__(text, sent, targets)
        self.sent = sent
        self.targets = sent.targets if sent else targets or {}

    def __str__(self) -> str:
        return str(self.args[0])
