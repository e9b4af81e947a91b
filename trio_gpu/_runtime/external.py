"""`ExternalWork`: who else may queue work on a stream, by `gpu.stream` or inside `run_sync`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

from trio.lowlevel import enable_ki_protection

from .._arrays import exports
from .._backends.interface import DeviceFault
from .._core.stream_state import Status, StreamState
from .call_threads import Call, CallLine
from .enqueuer import Enqueuer
from .resources import Resources
from .waits import Waits

# An export submits from whichever task asks for it, and that layer knows nothing of Trio.
enable_ki_protection(exports.flush)

#: Looking up a member of an enum is slow.
_OPEN = Status.OPEN


class ExternalWork:
    def __init__(
        self,
        state: StreamState,
        enqueuer: Enqueuer,
        waits: Waits,
        resources: Resources,
        schedule: Callable[[], None],
        for_libraries: bool,
    ) -> None:
        self._state, self._enqueuer, self._waits, self._attend = state, enqueuer, waits, schedule
        self._device, self._health = resources.device, resources.health
        self._workers, self._scheduler = resources.workers, resources.scheduler
        #: Where its `run_sync` calls wait for their thread, from the first of them on.
        self._line: CallLine | None = None
        #: Whether PyTorch and CuPy use the stream in `run_sync`, rather than their default one.
        self.for_libraries = for_libraries
        #: Whether a user has it, and so may launch on it at any moment.
        self.handed_out = False
        #: How many `run_sync` calls are under way, and whether there has ever been one.
        self.calls, self.has_had_calls = 0, False
        #: Whether such a call has ended without waiting for the work of its function.
        self._has_orphaned_work = False

    def others_may_enqueue(self) -> bool:
        """Whether others may queue work at any moment. A later `run_sync` waits for ours first."""
        return self.handed_out or (self.for_libraries and self.calls > 0)

    def share(self) -> None:
        """Work that we know nothing of may be queued from now on. Any thread may call this."""
        self._state.share()
        self._device.shared_streams.add(self._state)
        with self._health.noticing_faults():
            exports.flush(self._state)

    def hand_out(self) -> Any:
        """The stream as numba has it, for work that is queued by hand."""
        if not self.handed_out:
            with self._health.noticing_faults():
                self._state.become_blocking()
        numba_stream = self._state.stream.numba_stream()
        self.handed_out = True
        self.share()
        return numba_stream

    def may_have_unfinished_ops(self) -> bool:
        """Other than those of `run_sync` calls that are still under way."""
        if (self.handed_out or self._has_orphaned_work) and not self._state.stream.idle():
            return True
        self._has_orphaned_work = False
        return self._state.has_work() and self.has_ops()

    def has_ops(self) -> bool:
        return any(buffer.has_ops() for buffer in self._state.buffers())

    def follow_if_unused(self, *other_streams: int) -> bool:
        """If nothing else is using the stream, its later work follows other libraries'.

        That takes no buffer, and so no event and no sync to let go of one. Says whether it did.
        """
        state = self._state
        if self.calls or state.has_work() or self._waits.coalescer.waiters:
            return False
        return not self._device.lock.locked and all(map(state.wait_for_stream, other_streams))

    def begin_call(self, call: Call) -> Awaitable[None]:
        """Await the result, and then call `end_call` whatever happens."""
        if self._line is None:
            self._line = self._workers.call_lines.take()
        self.calls, self.has_had_calls = self.calls + 1, True
        self._workers.running.add(call)
        return self._line.run(call)

    def end_call(self, call: Call) -> None:
        self.calls -= 1
        self._workers.running.remove(call)
        self._scheduler.notify_progress()
        if self._state.status is not _OPEN:
            self._attend()  # it may have been waiting to close

    def close(self) -> None:
        """The stream has had its last call. Any thread may call this."""
        if self._line is not None:
            self._workers.call_lines.give_back(self._line)
            self._line = None

    def follow_call(self, retained: Iterable[object], other_streams: Sequence[int]) -> bool:
        """The work that a function has queued, here or on the other streams, may be using these.

        Says whether all work has ended already, as it often has when the loop has woken up.
        """
        status = self._state.status
        if status in (Status.ABANDONED, Status.CLOSED):
            return False
        try:
            unused = status is Status.OPEN and self.follow_if_unused(*other_streams)
            if unused and self._state.stream.query(0, 0):
                return True
        except DeviceFault:
            pass  # the caller's wait meets it again
        self._enqueuer.retain(retained, other_streams)
        self._attend()
        return False

    def orphan_work(self) -> None:
        """A call is ending without having waited for the work of its function."""
        self._has_orphaned_work = True
