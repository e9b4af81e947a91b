"""The reservations of an executor's open forks, and which of them will be given back."""

from __future__ import annotations

from collections import Counter
from contextvars import ContextVar

from trio import Nursery
from trio.lowlevel import Task, current_task

from .._core.blocks import Account

#: The reservations around the current asyncio task. asyncio has no tree of tasks to search, but a
#: task that is started inside a fork's block inherits this variable.
_around_asyncio_task: ContextVar[tuple[Account, ...]] = ContextVar("trio_gpu forks", default=())


def note_entered_by_asyncio(account: Account) -> None:
    still_open = [each for each in _around_asyncio_task.get() if each.reserved]
    _around_asyncio_task.set((*still_open, account))


class Reservations:
    """No request should count on a blocked reservation's end, because that could deadlock."""

    def __init__(self) -> None:
        self._holders: dict[Account, Task] = {}
        #: For each task, its reservations, each with the nurseries that were open around it.
        self._by_task: dict[Task, dict[Account, list[Nursery]]] = {}
        self._blocked: Counter[Account] = Counter()
        #: The bytes of all reservations, and of those that are not blocked.
        self.total = self.expected = 0

    def __bool__(self) -> bool:
        return bool(self._holders)

    def undrawn(self) -> int:
        return sum(account.undrawn() for account in self._holders.copy())

    def open(self, account: Account, nbytes: int, task: Task) -> None:
        account.reserve(nbytes)
        self._holders[account] = task
        self._by_task.setdefault(task, {})[account] = task.child_nurseries
        self.total += nbytes
        self.expected += nbytes

    def close(self, account: Account) -> None:
        if (task := self._holders.pop(account, None)) is None:
            return
        del self._by_task[task][account]
        self.total -= account.reserved
        if not self._by_task[task]:
            del self._by_task[task]
        if not self._blocked.pop(account, 0):
            self.expected -= account.reserved
        account.reserve(0)

    def block(self, account: Account) -> set[Account]:
        """Mark the reservations around the current task as blocked. Returns what to `unblock`."""
        if not self._holders:
            return set()
        around = (*account.lineage(), *_around_asyncio_task.get())
        blocked = {each for each in around if each in self._holders}
        task: Task | None = current_task()
        nursery: Nursery | None = None
        while task is not None:
            held = self._by_task.get(task, {})
            blocked.update(each for each, outside in held.items() if nursery not in outside)
            nursery = task.parent_nursery
            task = nursery and nursery.parent_task
        for each in blocked:
            self._blocked[each] += 1
            if self._blocked[each] == 1:
                self.expected -= each.reserved
        return blocked

    def unblock(self, blocked: set[Account]) -> None:
        for each in blocked:
            if each in self._holders:
                self._blocked[each] -= 1
                if not self._blocked[each]:
                    del self._blocked[each]
                    self.expected += each.reserved
