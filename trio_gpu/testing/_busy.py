"""Tells Trio that the GPU is at work, which it would otherwise take for everyone being blocked."""

from __future__ import annotations

import time

import trio

from .._api.context import GpuContext


class KeepBusy(trio.abc.Instrument):
    """Keeps Trio from looking idle while the device or our threads are at work.

    Trio jumps its mock clock, or ends `wait_all_tasks_blocked`, only after a round with no I/O. So
    while work is running, this causes some I/O in every round.
    """

    def __init__(self, gpu: GpuContext) -> None:
        self._executor = gpu._executor
        self._token = trio.lowlevel.current_trio_token()

    def before_io_wait(self, timeout: float) -> None:
        if trio.lowlevel.current_statistics().tasks_runnable:
            return
        if self._executor.is_running():
            time.sleep(2e-4)  # leave the interpreter to the threads that do the work
            self._token.run_sync_soon(lambda: None)
