"""The one way to queue work: an `Op`, given to a stream or to a graph that is being captured."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

from .._core.blocks import Block
from .._core.commands import CommandBuffer
from .resources import Counters, Resources
from .staging import Staging

Operand = TypeVar("Operand")
Result = TypeVar("Result")

#: An op is called with a queue, its open buffer and an operand. It adds records and retains all
#: that they use, or it raises having added none.
Op = Callable[[Any, CommandBuffer, Operand], Result]


def add_records(
    queue: OpQueue, buffer: CommandBuffer, operand: tuple[Iterable[bytes], Iterable[object]]
) -> None:
    """The simplest op. Its operand is some records, and the objects that they use."""
    for record in operand[0]:
        buffer.add(record)
    buffer.retained.update(operand[1])


class NowaitCalls(Protocol):
    """The calls of a queue that never wait. A stream's are those of its `Enqueuer`."""

    def check(self) -> None:
        """Raise if the queue is closed, or belongs to another thread."""

    def announce(self) -> None:
        """Call this before a checkpoint, so that a sync waits for the caller to join it."""

    def enqueue_nowait(
        self, op: Op[Operand, Result], operand: Operand, awaited: bool = False, /
    ) -> Result:
        """Queue the op, or raise `trio.WouldBlock` having done nothing.

        `awaited` says that the caller goes straight on to wait for it, which will submit it.
        """

    def enqueue_now(
        self, op: Op[Operand, Result], operand: Operand, may_block: bool = True, /
    ) -> Result:
        """Queue the op even if there is no room: it then waits in our own buffers.

        If the user has `gpu.stream`, the op cannot wait there, because a launch by hand would
        overtake it. It then goes to the driver if it `may_block`, and is otherwise refused.
        """

    def add_first_launch(self, buffer: CommandBuffer, record: bytes, /) -> bool:
        """Add a kernel's first launch, from inside an op.

        Returns whether the driver has accepted it yet, and raises `Refusal` if it will not.
        """


class OpQueue(ABC):
    """What a stream and a graph capture have in common: all that a capturable call needs."""

    def __init__(self, resources: Resources, name: str, counters: Counters) -> None:
        self.resources, self.device, self.name = resources, resources.device, name
        self.lock, self.claims, self.counters = resources.device.lock, resources.claims, counters
        self.bridge = resources.bridge

    def _use(self, calls: NowaitCalls) -> None:
        """Bind those methods to this queue directly, to spare each call a Python frame."""
        self.check, self.announce = calls.check, calls.announce
        self.enqueue_nowait, self.enqueue_now = calls.enqueue_nowait, calls.enqueue_now
        self.add_first_launch = calls.add_first_launch

    @property
    @abstractmethod
    def handle(self) -> int | None:
        """The stream as other libraries know it, if there is one."""

    # A capture refuses these three.

    @property
    @abstractmethod
    def staging(self) -> Staging: ...

    @abstractmethod
    async def stage(self, nbytes: int) -> Block:
        """A block of staging, for a caller that has to have it before it queues anything."""

    @abstractmethod
    def synchronize(self) -> Awaitable[None]: ...

    @abstractmethod
    async def enqueue(
        self, op: Op[Operand, Result], operand: Operand, awaited: bool = False
    ) -> Result:
        """Queue the op, waiting for room if need be.

        `NotReady` is left to the caller, which knows what the op lacks.
        """

    @abstractmethod
    async def wait_until_unlocked(self) -> None:
        """Wait for the driver lock, before calling a library that would block in the driver."""

    def retained_on_device(self) -> Iterator[object]:
        """All that unfinished work may use, on any stream of the device."""
        for stream in self.device.streams.copy():
            yield from stream.retained()

    @abstractmethod
    def add_stream_wait(self, buffer: CommandBuffer, stream: int | None) -> None:
        """From inside an op, make later records wait for another library's stream, if given."""

    @abstractmethod
    def numba_stream(self) -> Any:
        """For a kernel's extensions. As in numba, 0 is the default stream."""
