"""Signals stay the asyncio program's, but their handlers are kept out of our code and Trio's.

Python's handler for Ctrl-C raises wherever the thread happens to be. So does that of `asyncio.run`
from the second press on, and so does a handler for SIGTERM that calls `sys.exit`. In the middle of
a round, that would lose tasks which the clean-up then waits for. Trio's own cure is to send Ctrl-C
to its main task, which would take it away from the asyncio program.
"""

from __future__ import annotations

import asyncio
import signal
import threading
from collections.abc import Callable
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]


def _inside_this_package(frame: FrameType | None) -> bool:
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("trio_gpu."):
        frame = frame.f_back
    return frame is not None


class _Deferring:
    def __init__(self, handler: _Handler, loop: asyncio.AbstractEventLoop) -> None:
        self.handler, self._loop = handler, loop
        self._deferred = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A second signal in one round is not deferred, so that a stuck task can still be stopped.
        if not self._deferred and self._loop.is_running() and _inside_this_package(frame):
            self._deferred = True
            self._loop.call_soon_threadsafe(self._deliver, number)
        else:
            self.handler(number, frame)

    def _deliver(self, number: int) -> None:
        self._deferred = False
        self.handler(number, None)


class DeferredSignals:
    """A SIGINT or SIGTERM that arrives in a round is handled in a callback of its own."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._ours: dict[int, _Deferring] = {}
        self.take_over()

    def take_over(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGINT, signal.SIGTERM):
            handler = signal.getsignal(number)
            if not callable(handler) or isinstance(handler, _Deferring):
                continue
            # uvloop's own handler only notes the signal, and a late note would count as another.
            if getattr(handler, "__self__", None) is self._loop:
                continue
            # When its task is done, `asyncio.Runner.run` removes its handler only if that is still
            # the installed one. So we put it back by then.
            if (task := getattr(handler, "keywords", {}).get("main_task")) is not None:
                if task.done():
                    continue
                task.add_done_callback(lambda _, number=number: self._give_back(number))
            self._ours[number] = _Deferring(handler, self._loop)
            signal.signal(number, self._ours[number])

    def _give_back(self, number: int) -> None:
        deferring = self._ours.pop(number, None)
        installed: object = signal.getsignal(number)
        if deferring is not None and installed is deferring:  # or the program has set another since
            signal.signal(number, deferring.handler)

    def close(self) -> None:
        for number in list(self._ours):
            self._give_back(number)
