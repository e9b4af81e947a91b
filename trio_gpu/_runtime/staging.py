"""One stream's share of the pinned staging, and the arenas that its small copies share."""

from __future__ import annotations

from collections.abc import Callable

from .._core.blocks import Account, Block
from .._core.commands import Arena, CommandBuffer
from .._core.stream_state import StreamState
from .errors import NoStaging, NotReady
from .resources import Resources

#: The most staging that one stream may hold, so that a stalled stream leaves some for the others.
SHARE = 48 << 20
#: Large jobs need more in order to overlap. So a stream may also hold `_DEPTH` blocks like its
#: latest, until the executor has `SCARCE` bytes in use.
_DEPTH, SCARCE = 16, 128 << 20
#: An arena is sized for up to `_MOST_CALLERS` calls like the one that opens it. It exceeds
#: `_MOST_BYTES` only if that one call needs more.
_MOST_CALLERS, _MOST_BYTES = 64, 256 << 10
_NOT_AT_HAND = "this launch would have to wait for memory: use `await gpu.launch(...)`"


class Staging:
    def __init__(
        self, resources: Resources, state: StreamState, memory: Account, wake: Callable[[], None]
    ) -> None:
        """`memory` is where mirrors are counted. `wake` has the stream stepped, from any thread."""
        self._allocator, self._memory = resources.staging, resources.memory
        self._pool, self._state = resources.device.pinned, state
        self._memory_account, self._wake, self._limit = memory, wake, resources.memory_limit
        #: The largest arena with a mirror, unless one caller needs more.
        self.most_mirrored = min(_MOST_BYTES, (self._limit or 8 * _MOST_BYTES) // 8)
        self._account = Account(self._allocator.account)
        #: Bytes for which tasks are waiting at the allocator.
        self._promised = 0
        #: The size of the latest request that was admitted.
        self._latest = 0
        #: How many tasks the last sync released, and how many bytes arenas have taken since.
        self._callers, self._taken = 1, 0
        self._is_admitted = False

    def is_short(self) -> bool:
        held = self._account.used + self._promised
        return held >= SHARE and (
            held >= _DEPTH * self._latest or self._allocator.account.used + self._promised >= SCARCE
        )

    def begin_op(self) -> None:
        """If the share has room now, let the next op take all that it needs, until `end_op`.

        Otherwise an op's own first block could use up the share. The op would be refused its
        second, give back the first, and be retried at once, for ever.
        """
        self._is_admitted = not self.is_short()

    def end_op(self) -> None:
        self._is_admitted = False

    def watch_releases(self) -> None:
        self._account.when_released(self._wake)

    def take_nowait(self, nbytes: int) -> Block:
        """Raises `NoStaging` if the share is used up, and `NotReady` if the pool must grow."""
        if not self._is_admitted and self.is_short():
            raise NoStaging(_NOT_AT_HAND)
        self._latest = nbytes
        if (block := self._allocator.take_nowait(nbytes, self._account)) is None:
            raise NotReady(_NOT_AT_HAND)
        return block

    def take_tiny(self, nbytes: int) -> Block:
        """Take a few bytes regardless of the share and the line, as `launch_nowait` cannot wait."""
        if (span := self._pool.take(nbytes)) is None:
            raise NotReady(_NOT_AT_HAND)
        return Block(span, nbytes, self._account)

    def take_or_promise(self, nbytes: int) -> Block | None:
        """As `take_nowait`. If it returns None, the bytes count as taken until `take_promised`."""
        try:
            return self.take_nowait(nbytes)
        except NotReady:
            # Later tasks then wait for this stream's share, and do not crowd other streams out of
            # the allocator's line.
            self._promised += nbytes
            return None

    async def take_promised(self, nbytes: int) -> Block:
        """Wait for the bytes that `take_or_promise` has promised.

        Take any device memory before this. A task that held staging while it waited for device
        memory could deadlock with others.
        """
        try:
            return await self._allocator.take(nbytes, self._account)
        finally:
            self._promised -= nbytes
            if not self.is_short():
                self._wake()

    def expect(self, callers: int) -> None:
        """Note how many tasks a sync has just woken, since they will probably all call again."""
        self._callers, self._taken = callers, 0

    def _arena_size(self, nbytes: int, most: int) -> int:
        """Size a new arena.

        Sizes grow with use, so that a single job wastes nothing, and many jobs share a few blocks.
        """
        size = nbytes
        if self._callers > 1 or self._taken:
            expected = max(nbytes * min(self._callers, _MOST_CALLERS), 4 * self._taken)
            size = max(nbytes, min(expected, most))
        self._taken += size
        return size

    def new_arena(self, buffer: CommandBuffer, nbytes: int) -> Arena:
        """Give the buffer a new arena for small copies."""
        block = self.take_nowait(self._arena_size(nbytes, _MOST_BYTES))
        return buffer.add_arena(block, for_kernels=False)

    def new_run_arena(self, buffer: CommandBuffer, nbytes: int, is_light: bool) -> Arena:
        """Give the buffer a new arena for the host arrays of `run`.

        If the kernel `is_light`, it may access the pinned staging directly, with no copy to the
        device.
        """
        state = self._state
        # We still copy under a memory limit, which must count all of a kernel's arrays, and behind
        # other work, where the copies add no delay.
        if is_light and self._limit is None and not (state.submissions or state.queued()):
            return buffer.add_arena(self.take_nowait(nbytes), for_kernels=True)
        for size in (self._arena_size(nbytes, self.most_mirrored), nbytes):
            if (mirror := self._memory.take_nowait(size, self._memory_account)) is not None:
                try:
                    return buffer.add_arena(self.take_nowait(size), mirror, for_kernels=True)
                except NotReady:
                    pass
                finally:
                    del mirror  # or the traceback of an error would keep the block
        raise NotReady(_NOT_AT_HAND)
