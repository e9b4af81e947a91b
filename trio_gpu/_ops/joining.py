"""The hook for calls that join a launch which is queued already, but which the driver lacks so far.

What it means to join, and which calls may, is for the caller's subclass of `OpenBuffer` to say.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, Protocol, TypeVar

from trio import WouldBlock

from .._arrays.device_array import DeviceArray
from .._arrays.host import pinned_owner
from .._core.blocks import Account, Block
from .._core.commands import CommandBuffer
from .._runtime.errors import NotReady
from .._runtime.stream import Stream
from . import binding, launch

Result_co = TypeVar("Result_co", covariant=True)

#: Each arena is two copies, which the limits on a stream's depth do not see until they are queued.
_MOST_ARENAS = 32


class Joiner(Protocol[Result_co]):
    """One call. It needs `room` bytes of an arena, and is ordered if it uses other memory too."""

    @property
    def room(self) -> int: ...
    @property
    def is_ordered(self) -> bool: ...

    def collect(self) -> Result_co:
        """Called once its work has ended."""

    def forget(self) -> None:
        """Called last, whatever has happened. It must let go of all the memory that it has."""


class OpenBuffer:
    """A stream's newest command buffer, as the calls that join its launches see it.

    The buffer owns this object. So this finds the buffer through the stream, to avoid a cycle.
    """

    #: The least that a call needs of `take_pinned`, if it begins a launch.
    least_pinned = 0

    def __init__(self, stream: Stream) -> None:
        self._stream, self._state = stream, stream.state
        #: Staging and a mirror that the present call has waited for.
        self._spare: tuple[Block, Block | None] | None = None

    def join(self, call: Any) -> bool:
        """Add the call, or raise having done nothing. Returns whether its launch is now full."""
        raise NotImplementedError

    def join_with_spare(self, call: Any, spare: tuple[Block, Block | None]) -> bool:
        self._spare = spare
        try:
            return self.join(call)
        finally:
            self._spare = None

    @staticmethod
    def first_launch(call: Any) -> launch.Call:
        """A launch of the kernel that the call needs, with arguments of the right types."""
        raise NotImplementedError

    def take_room(self, nbytes: int, comes_back: bool) -> tuple[Block, int, int]:
        """Part of an arena: the staging's block, the part's address there, and that in the mirror.

        It is uploaded before the launch, and downloaded afterwards if it `comes_back`.
        """
        buffer = self._state.buffer
        arena = buffer.run_arena
        if arena is None or arena.used + nbytes > arena.size:
            if self._spare is None:
                arena = self._stream.staging.new_run_arena(buffer, nbytes, False)
            else:
                arena = buffer.add_arena(*self._spare, for_kernels=True)
        offset = arena.take(nbytes, comes_back * nbytes)
        assert arena.mirror_block is not None
        arena.mirror_block.mark_secret()
        return arena.block, arena.address + offset, arena.mirror + offset

    def take_pinned(self, nbytes: int) -> tuple[Block, int, int]:
        """A block, an address in it, and the bytes there: `nbytes`, or else `least_pinned`."""
        try:
            block = self._stream.staging.take_nowait(nbytes)
        except WouldBlock:
            if self._spare is None:
                raise
            block, nbytes = self._spare[0], self.least_pinned
        return block, block.address + block.nbytes - nbytes, nbytes

    def retain(self, array: Any) -> None:
        """Keep an array, pinned or on the device, in use until the buffer's work has ended."""
        on_device, device = type(array) is DeviceArray, self._stream.device
        self._state.buffer.retained.add(array._block if on_device else pinned_owner(device, array))

    def has_company(self, is_ordered: bool) -> bool:
        """Whether a new launch would wait here long enough for others to join it."""
        # Ordered work goes at once if a launch by hand may come next.
        stream = self._stream
        return stream.waits.has_waiters() and not (
            is_ordered and stream.external.others_may_enqueue()
        )

    def bind(self, call: launch.Call) -> binding.Call:
        bound = binding.bind(self._stream, *call[:4], None, call.shared_bytes, False)
        if bound.plan is None:
            raise NotReady  # the kernel is cold
        return bound

    def add_launch(self, call: binding.Call, owner: object, *, last: bool) -> bool:
        """With `last`, it follows whatever else the buffer gets. Returns whether others may join.

        They may not join a kernel's very first launch, which goes to the driver at once.
        """
        assert call.plan is not None
        buffer, routine = self._state.buffer, call.plan.routine
        buffer.retained.add(owner)
        binding.add_launch(self._stream, buffer.ending() if last and routine else buffer, call)
        return routine

    @property
    def length(self) -> int:
        return len(self._state.buffer.records)

    @contextlib.contextmanager
    def holding_back(self) -> Iterator[range]:
        """Gives the indices of the records that are sure to stay here until the block ends.

        An export on another thread could otherwise submit a launch while it is being joined.
        """
        held = self._state.try_to_hold_back()
        try:
            yield range(self._state.buffer.taken if held else self.length, self.length)
        finally:
            if held:
                self._state.let_through()


def join(stream: Stream, buffer: CommandBuffer, operand: tuple[Any, Any, Any]) -> None:
    """The op. Its caller goes straight on to `synchronize`."""
    kind, call, spare = operand
    joinable: OpenBuffer = buffer.joinable or buffer.open_launches(partial(kind, stream))
    is_full = joinable.join(call) if spare is None else joinable.join_with_spare(call, spare)
    if is_full or len(buffer.mirrored) >= _MOST_ARENAS:
        stream.enqueuer.record()


async def wait_and_join(
    stream: Stream, account: Account, kind: type[OpenBuffer], call: Joiner[Any]
) -> None:
    """For when joining would block: for a cold kernel, a full stream, or a lack of memory."""
    await launch.prepare(stream, *kind.first_launch(call)[:2])
    with contextlib.suppress(NotReady):
        return await stream.enqueue(join, (kind, call, None), True)
    # All of its staging is one block, since it must not wait for more while it has some.
    mirror = await stream.resources.memory.take(call.room, account) if call.room else None
    spare = await stream.stage(call.room + kind.least_pinned), mirror
    await stream.enqueue(join, (kind, call, spare), True)
