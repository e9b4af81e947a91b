"""The one way to queue work: an `Op`, given to a stream or to a graph that is being captured."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, TypeVar

from .._core.commands import CommandBuffer
from .._core.pool import Block
from .errors import NoRoom
from .resources import Counters, Resources
from .staging import Staging

Operand = TypeVar("Operand")
Result = TypeVar("Result")

#: Given a queue, its open buffer and an operand, it adds records and retains all that they use.
#: Or it raises, having added none. It is a function, since making an object for every small job
#: would cost as much as copying its data.
Op = Callable[[Any, CommandBuffer, Operand], Result]


def add_records(
    queue: OpQueue, buffer: CommandBuffer, operand: tuple[Iterable[bytes], Iterable[object]]
) -> None:
    """The plainest op: some records, and what they use."""
    for record in operand[0]:
        buffer.add(record)
    buffer.retained.update(operand[1])


class OpQueue(ABC):
    """What the calls that can be captured need of a stream."""

    staging: Staging
    #: The stream as other libraries know it, if there is one.
    handle: int | None = None
    #: Whether a user has that stream, and may queue work on it at any moment.
    handed_out = False

    def __init__(self, resources: Resources, name: str, counters: Counters) -> None:
        self.resources, self.device, self.name = resources, resources.device, name
        self.lock, self.claims, self.counters = resources.device.lock, resources.claims, counters
        #: The tasks that wait for room. A new call waits behind them.
        self.congested: Any = ()
        #: How many calls there have been. While it rises, tasks that wait hold on for the others.
        #: So a call that is about to yield, on its way to a wait, counts itself first.
        self.calls = 0

    @abstractmethod
    def check(self) -> None:
        """Raise unless it takes calls, from this thread."""

    @abstractmethod
    def enqueue_nowait(
        self,
        op: Op[Operand, Result],
        operand: Operand,
        awaited: bool = False,
        overflow: bool = False,
    ) -> Result:
        """Queue the op, or raise `trio.WouldBlock` having done nothing.

        `awaited` says that the caller goes straight on to `synchronize`, which will submit it.
        With `overflow`, an op that the driver cannot have yet waits in our own buffers.
        """

    @abstractmethod
    def wait_for_room(self) -> Awaitable[None]: ...

    async def wait_until_unlocked(self) -> None:
        """For calls into other libraries, which would block in the driver."""
        while self.lock.locked:
            await self.wait_for_room()

    def retained_on_device(self) -> Iterator[object]:
        """All that unfinished work may use, on any stream of the device."""
        for stream in self.device.streams.copy():
            yield from stream.retained()

    async def enqueue(
        self, op: Op[Operand, Result], operand: Operand, awaited: bool = False
    ) -> Result:
        """`NotReady` is left to the caller, who knows how to get what the op lacks."""
        while True:
            try:
                return self.enqueue_nowait(op, operand, awaited)
            except NoRoom:
                pass
            await self.wait_for_room()

    @abstractmethod
    async def stage(self, nbytes: int) -> Block:
        """Pinned staging for one copy."""

    @abstractmethod
    def add_stream_wait(self, buffer: CommandBuffer, stream: int | None) -> None:
        """For ops: later records follow the present work of another library's stream, if any."""

    def add_first_launch(self, buffer: CommandBuffer, record: bytes) -> bool:
        """For ops. Says whether the driver has accepted it, and raises if it would not."""
        buffer.add(record)
        return False

    def is_idle(self) -> bool:
        return False

    def numba_stream(self) -> Any:
        """For a kernel's extensions. As in numba, 0 is the default stream."""
        return 0
