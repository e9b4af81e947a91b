"""Work that others queue on our streams: by hand on `gpu.stream`, or from inside `run_sync`."""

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

# An export submits work from the task that asks for it. We protect that from Ctrl-C here, because
# `_arrays` may not import Trio.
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
        #: Where the context's `run_sync` calls wait for their thread. The first call makes it.
        self._line: CallLine | None = None
        #: Whether PyTorch and CuPy use the stream in `run_sync`, rather than their default one.
        self.for_libraries = for_libraries
        #: Whether the user has read `gpu.stream`, and so may launch on it at any moment.
        self.handed_out = False
        #: How many `run_sync` calls are under way, and whether there has ever been one.
        self.calls, self.has_had_calls = 0, False
        #: Whether such a call has ended without waiting for the work of its function.
        self._has_orphaned_work = False

    def others_may_enqueue(self) -> bool:
        """Whether the user or a library may queue work on the stream at any moment.

        A `run_sync` call that has not begun does not count, because it first waits for our work.
        """
        return self.handed_out or (self.for_libraries and self.calls > 0)

    def share(self) -> None:
        """Note that others may queue work from now on, and flush ours. Any thread may call this."""
        self._state.share()
        self._device.shared_streams.add(self._state)
        with self._health.noticing_faults():
            exports.flush(self._state)

    def hand_out(self) -> Any:
        """Return the stream as a numba stream, on which the user may launch by hand."""
        if not self.handed_out:
            with self._health.noticing_faults():
                self._state.become_blocking()
        numba_stream = self._state.stream.numba_stream()
        self.handed_out = True
        self.share()
        return numba_stream

    def may_have_unfinished_ops(self) -> bool:
        """Whether work may be pending, not counting that of `run_sync` calls still under way."""
        if (self.handed_out or self._has_orphaned_work) and not self._state.stream.idle():
            return True
        self._has_orphaned_work = False
        return self._state.has_work() and self.has_ops()

    def has_ops(self) -> bool:
        return any(buffer.has_ops() for buffer in self._state.buffers())

    def follow_if_unused(self, *other_streams: int) -> bool:
        """If nothing else is using the stream, make its later work follow `other_streams`.

        Returns whether it did. The waits bypass the buffer, which saves the event and the sync that
        retiring a buffer would take.
        """
        state = self._state
        if self.calls or state.has_work() or self._waits.coalescer.waiters:
            return False
        return not self._device.lock.locked and all(map(state.wait_for_stream, other_streams))

    def begin_call(self, call: Call) -> Awaitable[None]:
        """Start a `run_sync` call. Await the result, and then always call `end_call`."""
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
        """Give back the `run_sync` thread, after the last call. Any thread may call this."""
        if self._line is not None:
            self._workers.call_lines.give_back(self._line)
            self._line = None

    def follow_call(self, retained: Iterable[object], other_streams: Sequence[int]) -> bool:
        """Order the stream after the work that a `run_sync` function queued on `other_streams`.

        The `retained` objects are kept alive until that work, and any on this stream, has ended.

        Returns whether all work has ended already. It often has, by the time the loop wakes up.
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
