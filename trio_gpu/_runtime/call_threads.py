"""The threads of `run_sync`: each context's calls run in order, on one thread.

`torch.compile`'s graphs belong to a thread, and many threads would lose their time in handing each
other the GIL. Two things are left to a *standby* thread, which exists while calls are waiting:

- If the running call has taken long, it may be blocked, perhaps on one that waits. The standby then
  takes over, until that call has returned.
- Waking the loop after each short call would have it fight the next one for the GIL. So results are
  handed over a few milliseconds' worth at a time, and if a long call comes between, by the standby.
"""

from __future__ import annotations

import collections
import contextvars
import itertools
import operator
import os
import threading
from collections.abc import Callable
from time import perf_counter
from typing import NoReturn

import sniffio
import trio

# `trio.from_thread` finds the waiting task in this. Trio has no public way to adopt a thread.
from trio._threads import PARENT_TASK_DATA
from trio.lowlevel import Abort, Task, current_task, in_trio_task, wait_task_rescheduled

from .._backends.machine import longest_spin
from .._native.threads import SpinningQueue
from . import parking
from .bridge import Bridge

#: A call that has run for this many seconds is taken to be blocked. The time is halved for each
#: other call that is blocked already.
PATIENCE = 0.25
_LEAST_PATIENCE = 4e-3
#: The result of a call shorter than `_SHORT_CALL` may be held back for up to `_RESULTS_WAIT`, which
#: is as long as Python lets one thread keep the GIL from another.
_SHORT_CALL, _RESULTS_WAIT = 1e-3, 5e-3
_TICK = 4e-3
#: A standby that has not been needed for so long ends.
_STANDBY_STAYS = 0.05
#: Limits for each executor. With more contexts than threads, some contexts share a thread.
_MOST_OWN_THREADS, _MOST_STANDBYS = 32, 63
#: This many idle threads, the oldest, are kept for later executors.
_KEPT_THREADS = 4


class _Thread:
    """It calls what is put into `jobs`, until that is None."""

    _numbers = itertools.count()
    #: Oldest first, so that a process with one context at a time makes all its calls on one thread.
    _idle: list[tuple[int, _Thread]] = []  # noqa: RUF012
    _lock = threading.Lock()

    def __init__(self) -> None:
        self.jobs = SpinningQueue(longest_spin())
        self._number = next(self._numbers)
        # This loop has no frame of ours, and so holds on to nothing between two jobs.
        loop = map(operator.call, iter(self.jobs.get, None))
        _start(collections.deque, loop, 0)

    @classmethod
    def take(cls) -> _Thread:
        with cls._lock:
            return cls._idle.pop(0)[1] if cls._idle else cls()

    def give_back(self) -> None:
        with self._lock:
            self._idle.append((self._number, self))
            self._idle.sort()
            if len(self._idle) > _KEPT_THREADS:
                self._idle.pop()[1].jobs.put(None)

    @classmethod
    def forget_all(cls) -> None:
        cls._idle, cls._lock = [], threading.Lock()


os.register_at_fork(after_in_child=_Thread.forget_all)


def _start(fn: Callable[..., object], *args: object) -> None:
    threading.Thread(target=fn, args=args, name="trio_gpu run_sync", daemon=True).start()


class Call:
    """Subclasses say in `run` what the thread does. That must not raise."""

    __slots__ = ("_cancellation", "_context", "_task", "_ticket")
    _cancellation: list[Callable[[], NoReturn] | None]
    _context: contextvars.Context
    _task: parking.Sleeper
    _ticket: dict[str, bool]

    def run(self) -> None:
        raise NotImplementedError

    @property
    def was_cancelled(self) -> bool:
        """Whether it was cancelled after it had begun."""
        return self._cancellation[0] is not None

    def _abort(self, raise_cancel: Callable[[], NoReturn]) -> Abort:
        if self._take():
            return Abort.SUCCEEDED
        self._cancellation[0] = raise_cancel
        return Abort.FAILED

    def _take(self) -> bool:
        """Claim the call, to run it or to cancel it. Only the first to try gets True."""
        return self._ticket.pop("ticket", False)


class CallLine:
    """The calls that wait for one thread."""

    def __init__(self, standbys: threading.Semaphore) -> None:
        self._thread, self._standbys = _Thread.take(), standbys
        self._token, self._bridge = trio.lowlevel.current_trio_token(), Bridge.current()
        self._call_soon = self._bridge.from_threads()
        #: How many contexts use it.
        self.users = 0
        self._waiting: collections.deque[Call] = collections.deque()
        #: When each call that is running began, by thread, and which of those is its own.
        self._running: dict[int, float] = {}
        self._own = 0
        #: How many calls have been made and not yet answered.
        self._unanswered = 0
        #: The tasks whose calls have ended, and when the loop was last told of any.
        self._ended: collections.deque[parking.Sleeper] = collections.deque()
        self._handed_over = 0.0
        self._has_standby = self._is_ticking = self._will_wake = False
        self._changing_standby, self._closed = threading.Lock(), threading.Event()

    def close(self) -> None:
        self._closed.set()
        self._thread.give_back()

    # The loop's side.

    async def run(self, call: Call) -> None:
        """If it is cancelled once the call has begun, it still returns only when that has ended."""
        call._task = task = current_task() if in_trio_task() else self._bridge.sleeper()
        call._context = contextvars.copy_context()
        call._cancellation, call._ticket = [None], {"ticket": True}
        self._waiting.append(call)
        self._thread.jobs.put(self._run_on_own_thread)
        self._unanswered += 1
        try:
            if self._unanswered > 1 and not self._has_standby:
                self._start_standby()
            if not isinstance(task, Task):
                return await task.wait(call._abort)
            while (message := await wait_task_rescheduled(call._abort)) is not None:
                if hasattr(message, "run"):  # from `trio.from_thread.run`, or else its `run_sync`
                    await message.run()
                else:
                    message.run_sync()
        finally:
            self._unanswered -= 1
            del call._context

    def _wake_ended(self) -> None:
        self._will_wake = False  # first, so that a call that ends now asks again
        parking.wake_all([self._ended.popleft() for _ in range(len(self._ended))])

    # The threads' side.

    def _run_on_own_thread(self) -> None:
        self._own = threading.get_ident()
        if self._run_next():
            del self._running[self._own]

    def _run_next(self) -> bool:
        """Run the next waiting call, and return whether there was one."""
        call = None
        while call is None or not call._take():
            try:
                call = self._waiting.popleft()
            except IndexError:
                if self._ended:
                    self._hand_over()
                return False
        task, thread, parent = call._task, threading.get_ident(), PARENT_TASK_DATA
        # Trio cannot run a function in an asyncio task. If it is "abandoned", it starts its own.
        in_trio = task if isinstance(task, Task) else None
        parent.token, parent.abandon_on_cancel = self._token, in_trio is None
        parent.cancel_register, parent.task_register = call._cancellation, [in_trio]
        self._running[thread] = began = perf_counter()
        call._context.run(_run_outside_async, call)
        del parent.cancel_register, parent.task_register, parent.token, call
        self._ended.append(task)
        due = min(began + _SHORT_CALL, self._handed_over + _RESULTS_WAIT)
        if not (self._waiting and self._is_ticking) or perf_counter() > due:
            self._hand_over()
        return True

    def _hand_over(self) -> None:
        self._handed_over = perf_counter()
        if not self._will_wake:
            self._will_wake = True
            self._call_soon(self._wake_ended)

    def _start_standby(self) -> None:
        with self._changing_standby:
            if self._has_standby:
                return
            try:
                _start(self._stand_by)
            except RuntimeError:
                return  # the system has no thread to spare, so the calls can only wait their turn
            self._has_standby = True

    def _stand_by(self) -> None:
        if (blocked_since := self._watch()) is None:
            return
        thread = threading.get_ident()
        self._running[thread] = perf_counter()  # or the next standby would take over as well
        with self._changing_standby:
            self._has_standby = False
        if len(self._waiting) > 1:
            self._start_standby()
        while self._running.get(self._own) == blocked_since and self._run_next():
            pass
        del self._running[thread]
        self._standbys.release()
        if self._ended:
            self._hand_over()
        if self._waiting:
            self._start_standby()

    def _watch(self) -> float | None:
        """Watch for a blocked call, and return when it began. Returns None if we are not needed."""
        seen, needed = None, perf_counter()
        while True:
            running, now = self._running.copy(), perf_counter()
            latest = max(running.values(), default=now)
            # While one call follows another, results may be kept for the next tick.
            if latest == seen:
                self._stop_ticking()
            else:
                self._is_ticking, seen = True, latest
            patience = max(PATIENCE / 2 ** (len(running) - 1), _LEAST_PATIENCE)
            is_blocked = self._own in running and self._waiting and now > latest + patience
            if is_blocked and self._standbys.acquire(blocking=False):
                self._stop_ticking()
                return running[self._own]
            if self._unanswered > 1:
                needed = now
            elif now > needed + _STANDBY_STAYS or self._closed.is_set():
                self._stop_ticking()
                with self._changing_standby:
                    self._has_standby = False  # first, so that a call that comes now starts another
                    if self._unanswered < 2:
                        return None
                    self._has_standby = True
            self._closed.wait(max(min((now - latest) / 2, patience / 8), _TICK))

    def _stop_ticking(self) -> None:
        self._is_ticking = False
        if self._ended:
            self._hand_over()


def _run_outside_async(call: Call) -> None:
    # AnyIO sets this variable, and the function would then seem to be in an async task.
    sniffio.current_async_library_cvar.set(None)
    call.run()


class CallLines:
    """One executor's `CallLine`s. A context gets one at its first call."""

    def __init__(self) -> None:
        self._lines: list[CallLine] = []
        self._standbys = threading.Semaphore(_MOST_STANDBYS)

    def take(self) -> CallLine:
        if len(self._lines) < _MOST_OWN_THREADS:
            self._lines.append(line := CallLine(self._standbys))
        else:
            line = min(self._lines, key=operator.attrgetter("users"))
        line.users += 1
        return line

    def give_back(self, line: CallLine) -> None:
        line.users -= 1
        if not line.users:
            self._lines.remove(line)
            line.close()
