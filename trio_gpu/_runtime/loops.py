"""Calling into a Trio run, from a thread that may outlive it."""

from __future__ import annotations

from collections.abc import Callable

import trio


def call_soon(token: trio.lowlevel.TrioToken, fn: Callable[..., object], *args: object) -> bool:
    """Says whether the run was still there."""
    try:
        token.run_sync_soon(fn, *args)
    except (trio.RunFinishedError, OSError):
        # A run that a signal handler's exception ended has just closed its wake-up socket.
        return False
    return True
