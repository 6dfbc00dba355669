"""Results and errors."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sent:
    """How a send went. `targets` has each node's error, or None if it holds the content or a later change."""

    id: str
    version: int
    bytes: int
    seconds: float
    targets: dict[str, str | None]


class StrewError(Exception):
    """Its text says what failed, why, and what to try."""


class UsageError(StrewError, ValueError):
    """An argument or a setting is wrong, or is missing."""


class DestroyedError(StrewError):
    """The handle's value has been destroyed, or no node holds it any more."""


class PartialError(StrewError):
    """A send has reached some of its targets, but not all. `sent` says which."""

    def __init__(self, text: str, sent: Sent) -> None:
        super().__init__(text, sent)
        self.sent = sent

    def __str__(self) -> str:
        return str(self.args[0])
