"""One executor's state, and the background task that serves all its lanes."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from functools import partial
from typing import TYPE_CHECKING

import trio
from trio.lowlevel import (
    Abort,
    ParkingLot,
    Task,
    cancel_shielded_checkpoint,
    current_task,
    enable_ki_protection,
    reschedule,
    wait_task_rescheduled,
)

from .._devices.interface import DeviceFault, Kernel, Queue
from .._errors import BrokenGpuError
from .admission import TOTAL, TURNSTILE
from .allocator import Allocator
from .host import Host
from .jobs import Jobs
from .lane import Counters, Lane
from .loops import call_soon
from .pool import SEGMENT

if TYPE_CHECKING:
    from .tracer import Tracer

_STAGING_LIMIT = 256 << 20
_PAUSE = 2e-3
_KEPT_SEGMENTS = 4


def _never(_: object) -> Abort:
    return Abort.FAILED


class Scheduler:
    def __init__(self, host: Host, memory_limit: int | None, tracer: Tracer | None) -> None:
        self.host, self.memory_limit, self.tracer = host, memory_limit, tracer
        self.poll_time = host.device.poll_time
        self.queues = host.device.queues()
        self.queues.check()
        self.thread = threading.get_ident()
        self._token = trio.lowlevel.current_trio_token()
        self.jobs = Jobs(host, self.nudge)
        self.memory = Allocator(self, host.memory, "device memory", memory_limit)
        self.staging = Allocator(self, host.pinned, "pinned staging", _STAGING_LIMIT)
        self.pinned = Allocator(self, host.pinned, "pinned memory", None)

        self.lanes: set[Lane] = set()
        self._fork_numbers = itertools.count()
        #: Lanes to be stepped in the next round, and lanes to be stepped when the gate opens.
        self.attention: dict[Lane, None] = {}
        self.gated: set[Lane] = set()
        #: Places taken in all the lanes' queues.
        self.load = 0
        #: Tasks kept from queueing by the gate or by that total. They are let in by turns.
        self._for_room = ParkingLot()
        #: Tasks that all wake when anything finishes or is dropped: allocators, and the exit.
        self._for_progress = ParkingLot()
        #: How many of those are allocators. While there are any, lanes wait for all their work.
        self.short_of_memory = 0
        self._sleeper: Task | None = None

        self.checkpoints = self.syncs = 0
        self.counters = Counters()
        #: The `async with` block's body.
        self.body = trio.CancelScope()
        self.fault: tuple[str, BaseException | None] | None = None
        self.left = False

    # The background task.

    @enable_ki_protection
    async def serve(self) -> None:
        self.host.gate.listeners[self._gate_opened] = self._token
        try:
            with trio.CancelScope(shield=True):
                while not self.left:
                    try:
                        again = self._step()
                    except Exception as error:
                        self.fail(error)
                        continue
                    if again or self.attention:
                        await cancel_shielded_checkpoint()
                    else:
                        self._sleeper = current_task()
                        await wait_task_rescheduled(_never)
        finally:
            del self.host.gate.listeners[self._gate_opened]

    def _step(self) -> bool:
        lanes, self.attention = self.attention, {}
        if self.fault is not None:
            return False
        for lane in lanes:
            if lane.step():
                self.attention[lane] = None
        if self.host.dropped:
            self._discard()
        if not self._for_room or self.host.gate.closed:
            return False
        if self.load >= TOTAL:
            self.hurry()
            return False
        self._for_room.unpark(count=TURNSTILE)
        return True

    def _discard(self) -> None:
        host = self.host
        foreign, host.dropped = host.dropped, []
        if host.device.discard(foreign) and not host.holds:
            self.jobs.start(host.device.tidy, exclusive=True, key="tidy")

    def _wake(self) -> None:
        if self._sleeper is not None:
            task, self._sleeper = self._sleeper, None
            reschedule(task)

    def attend(self, lane: Lane) -> None:
        self.attention[lane] = None
        self._wake()

    def nudge(self) -> None:
        """Something has finished, or been dropped."""
        if self._for_progress:
            self._for_progress.unpark_all()

    def retired(self, lane: Lane) -> None:
        self.host.watcher.forget(lane)
        self.nudge()
        if self._for_room or self.host.dropped:
            self._wake()

    def attend_from_thread(self, lane: Lane) -> None:
        call_soon(self._token, self.attend, lane)

    def nudge_from_thread(self) -> None:
        call_soon(self._token, self.nudge)

    def _gate_opened(self) -> None:
        call_soon(self._token, self._resume)

    def _resume(self) -> None:
        self.attention.update(dict.fromkeys(self.gated))
        self.gated.clear()
        self._wake()
        self.nudge()

    # Pressure.

    async def wait_for_room(self) -> None:
        self._wake()
        await self._for_room.park()

    async def wait_at_gate(self, lane: Lane) -> None:
        lane.check()
        while self.host.gate.closed:
            await self.wait_for_room()
            lane.check()

    async def wait_for_memory(self) -> None:
        self.short_of_memory += 1
        try:
            await self._for_progress.park()
        finally:
            self.short_of_memory -= 1

    def reap(self) -> None:
        for lane in self.host.exposed.copy():
            lane.release_limbo()
        for lane in list(self.lanes):
            lane.reap()

    def hurry(self) -> bool:
        """Start waiting for all queued work. Says whether anything is under way."""
        queued = [lane.hurry() for lane in list(self.lanes)]
        return any(queued) or bool(self.jobs.running or self.host.gate.closed)

    def others_have_work(self) -> bool:
        """Whether abandoned work, which has no task to tell us when it ends, is still running."""
        return any(lane.finished.is_set() for lane in self.host.lanes.copy())

    async def pause(self) -> None:
        await self.jobs.start(partial(time.sleep, _PAUSE)).result()

    def waiting(self) -> int:
        lines = sum(len(allocator.line) for allocator in (self.memory, self.staging, self.pinned))
        on_lanes = sum(lane.waits.count() + lane.admission.waiting() for lane in self.lanes.copy())
        return lines + len(self._for_room) + on_lanes

    def running(self) -> bool:
        """Whether something will happen without any task's doing."""
        if self.jobs.running or self.host.gate.closed:
            return True
        try:
            return any(lane.running() for lane in self.lanes)
        except DeviceFault as fault:
            self.fail(fault)
            return True

    # Lanes.

    async def open_lane(self, parent: Lane | None = None) -> Lane:
        if parent is not None and self.host.gate.closed:
            await self.wait_at_gate(parent)
        while (queue := self.queues.take()) is None:
            if self.host.held():
                raise RuntimeError(
                    "more streams are needed, and creating them would wait for the hold for ever: "
                    "open as many forks once before the hold"
                )
            await self.jobs.start(self.queues.grow, exclusive=True, key="streams").result()
            if parent is not None:
                await self.wait_at_gate(parent)
        number = next(self._fork_numbers)
        lane = Lane(self, queue, f"fork {number}" if number else "main")
        if self.tracer is not None:
            lane.queue = self.tracer.timed(lane)
        self.lanes.add(lane)
        self.host.lanes.add(lane)
        if parent is not None:
            lane.follow(parent)
        return lane

    def give_back(self, queue: Queue) -> None:
        self.queues.give_back(queue if self.tracer is None else self.tracer.untimed(queue))

    # Faults, and the end.

    def fail(self, error: Exception) -> None:
        """Break the executor. Anything that the background task cannot handle does."""
        if self.fault is not None or self.left:
            return
        in_use = (used for lane in self.lanes for used in lane.in_use())
        kernels = {used.name for used in in_use if isinstance(used, Kernel)}
        message = f"the device has failed: {error}. Kernels in flight: "
        message += ", ".join(sorted(kernels)) or "none of ours"
        if not self.lanes.isdisjoint(self.host.exposed):
            message += ", and any that were launched by hand or in run_sync"
        self.fault = message, error.__cause__ if isinstance(error, DeviceFault) else error
        self.body.cancel()  # first, so that only the waits that are shielded get the error
        self.strand()

    def broken(self) -> BrokenGpuError:
        assert self.fault is not None
        error = BrokenGpuError(self.fault[0])
        error.__cause__ = self.fault[1]
        return error

    async def noticed(self, fault: DeviceFault) -> BrokenGpuError:
        """What a call that ran into a fault should raise, unless it is cancelled by it."""
        self.fail(fault)
        await trio.lowlevel.checkpoint_if_cancelled()
        return BrokenGpuError(str(fault)) if self.fault is None else self.broken()

    def strand(self) -> None:
        """Stop serving the lanes. A thread keeps their memory out of use until their work ends."""
        lanes, self.lanes = self.lanes, set()
        self.gated.clear()
        self.attention.clear()
        for lane in lanes:
            self.host.watcher.forget(lane)
            lane.strand()
        self._for_room.unpark_all()
        self.nudge()

        def outlast() -> None:
            for lane in lanes:
                with contextlib.suppress(DeviceFault):
                    lane.queue.send(True)
            while lanes:
                for lane in [lane for lane in lanes if not lane.guests and lane.queue.idle()]:
                    lanes.remove(lane)
                    lane.let_go()
                time.sleep(_PAUSE * bool(lanes))

        if lanes:
            self.jobs.start(outlast)

    async def drain(self) -> None:
        """Wait until no work and no thread is left."""
        try:
            for lane in list(self.lanes):
                lane.close()
        except DeviceFault as fault:
            self.fail(fault)
        self._for_room.unpark_all()
        self.nudge()
        while self.lanes or self.jobs.running:
            await self._for_progress.park()

    async def give_memory_back(self) -> None:
        """The process's last executor leaves the pools no more than the next will want at once."""
        for pool in (self.host.memory, self.host.pinned):
            if not self.host.lanes and pool.reserved_bytes() > _KEPT_SEGMENTS * SEGMENT:
                await self.jobs.start(
                    partial(pool.shrink, _KEPT_SEGMENTS), exclusive=True
                ).done.wait()

    def stop(self) -> None:
        self.left = True
        self.strand()
        self._wake()
