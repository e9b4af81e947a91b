"""Stopping a context's queue, and breaking it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from trio.lowlevel import enable_ki_protection

from .._context import GpuContext
from .._devices.interface import DeviceFault
from .._runtime.lane import Lane

PATIENCE = 10.0


class _Hold:
    def __init__(self, lane: Lane, release: Callable[[], None]) -> None:
        self.active = True
        self._lane, self._release = lane, release
        self._once = threading.Lock()
        lane.host.holds.append(lane.scheduler.thread)

    def end(self) -> bool:
        """Any thread may call this. Says whether it was the first to."""
        if not self._once.acquire(blocking=False):
            return False
        self.active = False
        self._lane.host.holds.remove(self._lane.scheduler.thread)
        self._release()
        return True


def _latch(lane: Lane) -> _Hold:
    # A module load that has begun would wait for the latch, so the latch waits for it.
    deadline = time.monotonic() + PATIENCE
    while lane.gate.closed and time.monotonic() < deadline:
        time.sleep(1e-3)
    # What was queued or waited for before the hold is not to be held.
    if lane.coalescer.waiters:
        lane.waits.begin_sync()
        lane.scheduler.attend(lane)
    if lane.unfenced:
        lane.mark()
    held = _Hold(lane, lane.queue.latch())
    lane.add(1)
    lane.holds = (*(other for other in lane.holds if other.active), held)
    return held


@contextlib.contextmanager
@enable_ki_protection
def hold(gpu: GpuContext) -> Iterator[None]:
    """Keep work queued inside the block pending until it ends, in forks opened inside it too.

    After 10 real seconds it lets go, and the block then ends with RuntimeError.
    """
    lane = gpu._lane
    lane.check()
    try:
        held = _latch(lane)
    except DeviceFault as fault:
        lane.scheduler.fail(fault)
        raise lane.refusal() from fault.__cause__
    watchdog = threading.Timer(PATIENCE, held.end)
    watchdog.daemon = True
    watchdog.start()
    try:
        yield
    finally:
        in_time = held.end()
        watchdog.cancel()
        watchdog.join()
        if not in_time:
            raise RuntimeError(
                f"this hold let go after {PATIENCE:g} seconds. Something inside it probably waits "
                "for the held work: start that in a nursery which encloses the hold."
            )


def inject_fault(gpu: GpuContext) -> None:
    """Make this executor's CPU device fail, as a GPU does at an illegal address."""
    lane = gpu._lane
    lane.check()
    lane.scheduler.queues.inject_fault()
    lane.add(1)  # like the kernel that it stands for, it is found by the exit's wait at the latest
