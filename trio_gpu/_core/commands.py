"""`CommandBuffer`: work that has been asked for, as records, with all that it needs kept alive."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from .._backends.records import WAIT_STREAM, command, download, upload
from .pool import Block

Callback = Callable[[], None]


class Dependency(Protocol):
    """What a buffer's work comes after: another stream's submission, or a test's hold."""

    def wait_record(self, wake: Callback) -> bytes | None:
        """A record that waits for it, or b"" if none is needed.

        None means that there cannot be one yet. `wake` is then called, from any thread, once there
        can.
        """


class Timer(Protocol):
    """Feeds a timeline."""

    def bracket(self, record: bytes, callbacks: list[Callback], *, by_caller: bool) -> list[bytes]:
        """The record between two timestamps, which one more callback will read.

        `by_caller` is false for a shared copy, which no one task has asked for.
        """


class Arena:
    """One block of pinned staging, from which small copies take a piece each.

    An arena may have a *mirror* of the same size in device memory. Then it goes up and comes down
    as a whole, and so many small `run` calls share one copy each way.
    """

    __slots__ = ("address", "block", "mirror", "results_end", "size", "uploaded", "used")

    def __init__(self, block: Block, mirror: Block | None = None) -> None:
        self.block, self.address, self.size = block, block.address, block.nbytes
        #: The address at which kernels see it.
        self.mirror = block.address if mirror is None else mirror.address
        self.used = self.uploaded = self.results_end = 0

    def advance(self, nbytes: int, result_bytes: int) -> None:
        """The next bytes have been written, and may go up. The first so many are to come down."""
        if result_bytes:
            self.results_end = self.used + result_bytes
        self.used += nbytes


def _add_timed(timer: Timer, records: list[bytes], callbacks: list[Callback], new: bytes) -> None:
    records += timer.bracket(new, callbacks, by_caller=True)


class CommandBuffer:
    """Records are only ever appended, by one thread. So another may `take` them meanwhile."""

    __slots__ = (
        "_ending",
        "_timer",
        "add",
        "callbacks",
        "checks",
        "dependencies",
        "joinable",
        "leaders",
        "mirrored",
        "overflow",
        "records",
        "retained",
        "run_arena",
        "staging",
        "submitted",
        "taken",
    )

    def __init__(self, timer: Timer | None = None) -> None:
        self.records: list[bytes] = []
        #: Memory is reused when its last reference goes, and these are the work's references.
        self.retained: set[object] = set()
        #: For when the work has ended. A check raises `DeviceFault` if a kernel reported an
        #: exception, and may be called any number of times. The callbacks come after the checks.
        self.checks: list[Callback] = []
        self.callbacks: list[Callback] = []
        self.dependencies: list[Dependency] = []
        #: Other streams, each with a number: if their work up to there fails, so does this.
        self.leaders: tuple[tuple[Any, int], ...] = ()
        #: The arenas that small copies and small `run` calls are using, and all that have mirrors.
        self.staging: Arena | None = None
        self.run_arena: Arena | None = None
        self.mirrored: list[Arena] = []
        #: How many of its operations were let in although the stream had no room for them.
        self.overflow = 0
        #: How many of `records` have been taken, and as how many the backend got them.
        self.taken = self.submitted = 0
        #: Its launches that further calls may join. Only `_ops/sharing.py` looks inside.
        self.joinable: Any = None
        self._ending: CommandBuffer | None = None
        self._timer = timer
        #: Appends the record of a launch, a copy or a fill.
        self.add: Callable[[bytes], None] = (
            self.records.append
            if timer is None
            else partial(_add_timed, timer, self.records, self.callbacks)
        )

    def is_empty(self) -> bool:
        return not (self.records or self.retained or self.dependencies)

    def add_stream_wait(self, stream: int) -> None:
        self.records.append(command(WAIT_STREAM, stream))

    def has_ops(self) -> bool:
        """Whether it has anything but waits for other libraries' streams."""
        return bool(self.dependencies) or any(record[0] != WAIT_STREAM for record in self.records)

    def add_leader(self, state: object, number: int) -> None:
        self.leaders += ((state, number),)

    def add_arena(self, block: Block, mirror: Block | None = None) -> Arena:
        arena = Arena(block, mirror)
        self.retained.add(block)
        if mirror is None:
            self.staging = arena
        else:
            mirror.mark_secret()  # between its arrays, it gets whatever the staging held before
            self.retained.add(mirror)
            self.mirrored.append(arena)
            self.run_arena = arena
        return arena

    def ending(self) -> CommandBuffer:
        """For records that are to come last, and so are not submitted until it is sealed."""
        if self._ending is None:
            self._ending = CommandBuffer(self._timer)
        return self._ending

    def _shared_copy(self, record: bytes) -> list[bytes]:
        timer = self._timer
        return [record] if timer is None else timer.bracket(record, self.callbacks, by_caller=False)

    def take(self, waits: list[bytes]) -> list[bytes]:
        """What has not been taken yet, after these waits and the uploads that it needs."""
        # The records are counted first, so that the arenas have all that those records read.
        first, self.taken = self.taken, len(self.records)
        for arena in self.mirrored:
            start, arena.uploaded = arena.uploaded, arena.used
            if nbytes := arena.uploaded - start:
                record = upload(arena.mirror + start, arena.address + start, nbytes)
                waits += self._shared_copy(record)
        waits += self.records[first : self.taken]
        self.submitted += len(waits)
        return waits

    def untake(self, callbacks: int) -> None:
        """The driver refused the last record, so forget all but so many callbacks."""
        del self.callbacks[callbacks:]

    def count_overflow(self, operations: int) -> None:
        self.overflow += operations

    def finish(self) -> None:
        """No more is added. Append its ending, and bring the results in its arenas down."""
        if self._ending is not None:
            self.records += self._ending.records
            self.callbacks += self._ending.callbacks
        for arena in self.mirrored:
            if arena.results_end:
                record = download(arena.address, arena.mirror, arena.results_end)
                self.records += self._shared_copy(record)
