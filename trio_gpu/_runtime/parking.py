"""Putting tasks to sleep in a group, and waking them.

This is Trio's `ParkingLot`, with a plain dictionary as the lot. A whole group can then be handed
from one wait to another, and a parked task holds three objects fewer. That matters when there are
100,000 of them, since every garbage collection visits them all.

When Trio is a guest of asyncio, that loop's tasks can sleep in the same groups.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from types import MethodType, NoneType
from typing import Any, NoReturn

import outcome
from trio.lowlevel import Abort, Task, current_task, in_trio_task, reschedule, wait_task_rescheduled

from .bridge import AsyncioSleeper, Bridge

Sleeper = Task | AsyncioSleeper
Group = dict[Sleeper, None]


class _Nothing(outcome.Outcome[None]):
    """The outcome that a woken task is sent.

    Unlike an `outcome.Value`, it can be used many times.
    """

    __slots__ = ()
    unwrap = NoneType

    def send(self, generator: Any) -> NoReturn:
        raise NotImplementedError

    async def asend(self, generator: Any) -> NoReturn:
        raise NotImplementedError


_NOTHING = _Nothing()


def _leave(task: Task, raise_cancel: object) -> Abort:
    if task not in task.custom_sleep_data:
        return Abort.FAILED  # it is being served, and will be woken in a moment
    del task.custom_sleep_data[task]
    return Abort.SUCCEEDED


def park(group: Group) -> Awaitable[None]:
    """The caller must await the result at once. If it is cancelled, it leaves the group."""
    if not in_trio_task():
        return Bridge.current().park(group)
    task = current_task()
    group[task] = None
    task.custom_sleep_data = group
    return wait_task_rescheduled(MethodType(_leave, task))


def wake_all(group: Group | list[Sleeper]) -> None:
    for task in group:
        if isinstance(task, Task):
            reschedule(task, _NOTHING)
        else:
            task.wake()
    group.clear()


def fail_all(group: Group, make_error: Callable[[], BaseException]) -> None:
    for task in group:
        if isinstance(task, Task):
            reschedule(task, outcome.Error(make_error()))
        else:
            task.wake(make_error())
    group.clear()
