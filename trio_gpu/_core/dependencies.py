"""What a buffer's work can come after, and what can watch it being added."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

Callback = Callable[[], None]


class Dependency(Protocol):
    """Another stream's submission, a `Gate`, or a test's hold."""

    def wait_record(self, wake: Callback) -> bytes | None:
        """Records that wait for it, or b"" if none is needed.

        None means that there cannot be any yet. `wake` is then called, from any thread, once there
        can.
        """


class Gate:
    """Keeps a stream's later work in our own buffers until the host opens it."""

    def __init__(self) -> None:
        self._is_open = False
        self._wake: Callback | None = None

    def wait_record(self, wake: Callback) -> bytes | None:
        self._wake = wake
        return b"" if self._is_open else None

    def open(self) -> None:
        was_open, self._is_open = self._is_open, True
        if self._wake is not None and not was_open:
            self._wake()


class Timer(Protocol):
    """Feeds a timeline."""

    def bracket(self, record: bytes, callbacks: list[Callback], *, by_caller: bool) -> list[bytes]:
        """The record between two timestamps, which one more callback will read.

        `by_caller` is false for a shared copy, which no one task has asked for.
        """
