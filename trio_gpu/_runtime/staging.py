"""One stream's share of the pinned staging, and the arenas that its small copies share."""

from __future__ import annotations

from collections.abc import Callable

from .._core.blocks import Account, Block
from .._core.commands import Arena, CommandBuffer
from .._core.stream_state import StreamState
from .errors import NoStaging, NotReady
from .resources import Resources

#: A stream's share, so that a stalled one leaves some for the others.
SHARE = 48 << 20
#: An arena has room for at most so many callers like its first, and beyond that one, so many bytes.
_MOST_CALLERS, _MOST_BYTES = 64, 256 << 10
_NOT_AT_HAND = "there is no memory at hand for it: use `await gpu.launch(...)`"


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
        #: How many tasks the last sync released, and how many bytes arenas have taken since.
        self._callers, self._taken = 1, 0
        self._is_admitted = False

    def is_short(self) -> bool:
        return self._account.used + self._promised >= SHARE

    def begin_op(self) -> None:
        """If there is room now, the op gets all that it asks for until `end_op`.

        Refused because of its own first piece, it would give that back and be tried again at once.
        """
        self._is_admitted = not self.is_short()

    def end_op(self) -> None:
        self._is_admitted = False

    def watch_releases(self) -> None:
        self._account.when_released(self._wake)

    def take_nowait(self, nbytes: int) -> Block:
        """Raises `NoStaging` if the share is used up, and `NotReady` if the pool must grow."""
        if self._account.used + self._promised >= SHARE and not self._is_admitted:
            raise NoStaging(_NOT_AT_HAND)
        if (block := self._allocator.take_nowait(nbytes, self._account)) is None:
            raise NotReady(_NOT_AT_HAND)
        return block

    def take_tiny(self, nbytes: int) -> Block:
        """A few bytes, beyond the share and ahead of the line: `launch_nowait` cannot wait."""
        if (span := self._pool.take(nbytes)) is None:
            raise NotReady(_NOT_AT_HAND)
        return Block(span, nbytes, self._account)

    def take_or_promise(self, nbytes: int) -> Block | None:
        """As `take_nowait`. If it returns None, the bytes count as taken until `take_promised`."""
        try:
            return self.take_nowait(nbytes)
        except NotReady:
            self._promised += nbytes  # so that later tasks wait here, and not in the shared line
            return None

    async def take_promised(self, nbytes: int) -> Block:
        """Take device memory first: whoever has staging must get on."""
        try:
            return await self._allocator.take(nbytes, self._account)
        finally:
            self._promised -= nbytes
            if not self.is_short():
                self._wake()

    def expect(self, callers: int) -> None:
        """A sync has just released so many tasks, which will probably all come back."""
        self._callers, self._taken = callers, 0

    def _arena_size(self, nbytes: int, most: int) -> int:
        """It grows as callers come, so a lone job takes just its own and many take few blocks."""
        size = nbytes
        if self._callers > 1 or self._taken:
            expected = max(nbytes * min(self._callers, _MOST_CALLERS), 4 * self._taken)
            size = max(nbytes, min(expected, most))
        self._taken += size
        return size

    def new_arena(self, buffer: CommandBuffer, nbytes: int) -> Arena:
        """For small copies."""
        block = self.take_nowait(self._arena_size(nbytes, _MOST_BYTES))
        return buffer.add_arena(block, for_kernels=False)

    def new_run_arena(self, buffer: CommandBuffer, nbytes: int, is_light: bool) -> Arena:
        """For kernels' host arrays. A kernel that `is_light` may work on the staging itself."""
        state = self._state
        # A limit is to count every array of a kernel. And behind other work, copies cost no time.
        if is_light and self._limit is None and not (state.submissions or state.queued()):
            return buffer.add_arena(self.take_nowait(nbytes), for_kernels=True)
        for size in (self._arena_size(nbytes, self.most_mirrored), nbytes):
            if (mirror := self._memory.take_nowait(size, self._memory_account)) is not None:
                try:
                    return buffer.add_arena(self.take_nowait(size), mirror, for_kernels=True)
                except NotReady:
                    pass
                finally:
                    del mirror  # an error must not keep it
        raise NotReady(_NOT_AT_HAND)
