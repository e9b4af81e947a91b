"""What the small jobs on one lane share, so that each of many costs less than one alone.

- Small copies take their staging from one block, the *tray*.
- Small `run` calls join a `Batch`.
- While they keep coming, the queue buffers its work and passes it on once a round.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .batch import MOST_BYTES, Batch
from .pool import Block

if TYPE_CHECKING:
    from .lane import Lane

#: So many tasks at once make it worth buffering their work.
_MANY = 16
#: A queue stops buffering after so many rounds without work. A crowd that has just been released
#: gets longer, since it takes up to three to come back with its next call.
_IDLE_ROUNDS = 3
_ROUNDS_TO_ARRIVE = 5


class Crowd:
    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        #: The lane drops the tray at each fence, so that it can go back to the pool.
        self.tray: Block | None = None
        self._tray_used = 0
        #: The batch that is being filled.
        self.batch: Batch | None = None
        #: How much has been taken for trays and batches since the last sync.
        self.taken = 0
        self._buffered_rounds = 0

    def _share(self, size: int) -> int:
        """How much to take for this caller and the next few.

        It grows as they come, so a lone job takes just its own and a crowd takes few blocks.
        """
        if self._lane.scheduler.tracer is not None:
            return size  # a timeline shows each task's own copies
        share = max(size, min(4 * self.taken, MOST_BYTES))
        self.taken += share
        return share

    def stage(self, size: int) -> int | None:
        """An offset in `tray`, if there is room at once."""
        offset = self._tray_used
        if self.tray is None or offset + size > self.tray.nbytes:
            self.tray, offset = self._lane.admission.stage_now(self._share(size)), 0
            if self.tray is None:
                return None
            self._lane.keep.add(self.tray)
        self._tray_used = offset + size
        return offset

    def open_batch(self, size: int) -> Batch | None:
        """A new batch of at least that size, if there is room at once."""
        lane = self._lane
        if lane.deferred:
            self.send_batch()
        size, allocator = self._share(size), lane.scheduler.memory
        memory = allocator.take_now(size, allocator.account)
        if memory is None or (staging := lane.admission.stage_now(size)) is None:
            return None
        self.batch = Batch(staging, memory.address)
        lane.deferred = True
        lane.add(2, (memory, staging))
        return self.batch

    def send_batch(self) -> None:
        """The device can start on it while the next is filled."""
        self._lane.flush()
        self._lane.queue.send(False)

    def flush(self) -> None:
        if self.batch is not None:
            batch, self.batch = self.batch, None
            self.expect(len(batch.launches))
            batch.send(self._lane.queue)

    def expect(self, tasks: int) -> None:
        """About so many tasks will soon queue work."""
        lane = self._lane
        if tasks >= _MANY and lane.queue.start_buffering():
            self._buffered_rounds = _ROUNDS_TO_ARRIVE
            lane.scheduler.attend(lane)

    def step(self) -> bool:
        """Each round's work is sent at its end. Says whether the queue is still buffering."""
        if self._buffered_rounds:
            queue = self._lane.queue
            self._buffered_rounds = _IDLE_ROUNDS if queue.send(False) else self._buffered_rounds - 1
            if not self._buffered_rounds:
                queue.stop_buffering()
        return bool(self._buffered_rounds)
