"""Queueing a call's copies, and waiting for as much of them as its caller must. See `staged`."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import trio
from trio.lowlevel import in_trio_task

from .._core.blocks import Account
from .._core.commands import Submission
from .._core.dependencies import Gate
from .._native.copies import HostCopy
from .._runtime import parking
from .._runtime.capture import as_stream
from .._runtime.claims import Claim
from .._runtime.errors import BrokenGpuError, NotReady, clear_frames
from .._runtime.queueing import Op, OpQueue
from .._runtime.scopes import wait_at_exit
from .._runtime.stream import Stream
from .staged import Copies, HostEnd, add_copies, start_uploads


async def carry_out(
    queue: OpQueue, copies: Copies, op: Op[Any, None] = add_copies, operand: object = None
) -> None:
    """`op` queues the copies, and perhaps more. Whatever this raises, no thread is left at work."""
    operand = copies if operand is None else operand
    if copies.uses_threads:
        return await _with_threads(as_stream(queue), copies, op, operand)
    await _enqueue(queue, copies, op, operand, copies.awaited)
    if copies.awaited:
        await queue.synchronize()
        copies.write_back()


async def _enqueue(
    queue: OpQueue, copies: Copies, op: Op[Any, None], operand: object, awaited: bool
) -> None:
    try:
        return queue.enqueue_nowait(op, operand, awaited)
    except trio.WouldBlock:
        pass
    await queue.bridge.call(_enqueue_in_turn, queue, copies, op, operand, awaited)
    if awaited:
        queue.check()  # an asyncio task gets here later, and a closed stream takes no more waits


async def _enqueue_in_turn(
    queue: OpQueue, copies: Copies, op: Op[Any, None], operand: object, awaited: bool
) -> None:
    try:
        return await queue.enqueue(op, operand, awaited)
    except NotReady:
        pass
    # Take device memory first. Holding staging while we wait for it could deadlock other tasks.
    if copies.owner is None:
        assert isinstance(copies.account, Account)
        copies.use_memory(await queue.resources.memory.take(copies.memory_bytes, copies.account))
    if copies.staging is None and copies.staging_bytes:
        copies.use_staging(await queue.stage(copies.staging_bytes))
    await queue.enqueue(op, operand, awaited)


async def _with_threads(stream: Stream, copies: Copies, op: Op[Any, None], operand: object) -> None:
    try:
        if stream.external.others_may_enqueue():
            # On this stream each call blocks until the driver has its work. So fill the staging
            # before queueing the copy, or other calls would block the loop meanwhile.
            await _enqueue(stream, copies, start_uploads, copies, True)
            await stream.resources.workers.wait_for_copies(
                [each for each in copies.uploads if not each.is_ring]
            )
        # Pass `awaited=True` even if the call does not wait, because each branch below submits the
        # op.
        await _enqueue(stream, copies, op, operand, True)
        threaded = copies.uploads + copies.downloads
        if copies.gate is not None:
            assert copies.end is not None
            await through_gate(stream, threaded, copies.gate, copies.end, copies.awaited)
        elif copies.awaited:
            await stream.waits.synchronize()
        else:
            stream.enqueuer.submit()
        await stream.resources.workers.wait_for_copies(threaded)
    except BaseException as error:
        if copies.uploads is None or not await _recover(stream, copies, error):
            raise
    else:
        check(stream, threaded)
        copies.write_back()
    finally:
        if copies.gate is not None:
            copies.gate.open()
    if stream.state.shared:
        stream.state.stream.flush()  # a launch by hand may come next


async def _recover(stream: Stream, copies: Copies, error: BaseException) -> bool:
    """Bring the copies to an end after `error`. Returns whether the call may return after all."""
    is_cancelled = isinstance(error, trio.Cancelled | asyncio.CancelledError)
    # A stream that has closed since the op was queued still carries it out.
    goes_on = copies.cancel() and (is_cancelled or isinstance(error, trio.ClosedResourceError))
    clear_frames(error, skip=1)  # if another error takes its place, nothing else would do this
    may_wait = not isinstance(error, GeneratorExit)
    if may_wait and in_trio_task():
        return await _wind_down(stream, copies, goes_on)
    try:
        if not may_wait:
            return False
        return await stream.bridge.call(_wind_down, stream, copies, goes_on) and not is_cancelled
    except (BrokenGpuError, trio.ClosedResourceError, asyncio.CancelledError):
        # asyncio cancels a task only once, so nothing may replace that: no result, no fault, and no
        # later cancellation, whose message may say that it is someone else's.
        if not is_cancelled:
            raise
    finally:
        # If Trio's run or the loop has ended, nothing has waited for them. That leaves a piece at
        # most for each thread.
        for each in copies.downloads + copies.uploads:
            each.stop()
            while not each.done:
                time.sleep(0)
            each.finish()
    return False


async def _wind_down(stream: Stream, copies: Copies, goes_on: bool) -> bool:
    is_whole = await settle(stream, copies.uploads + copies.downloads)
    if not (goes_on and is_whole) or stream.was_abandoned:
        return False
    # No sync has told whether a kernel before the download reported an exception.
    with stream.resources.health.noticing_faults():
        stream.state.verify(copies.earlier_work or [])
    copies.write_back()
    return True


async def through_gate(
    stream: Stream, threaded: Sequence[HostCopy], gate: Gate, end: Submission, awaited: bool
) -> None:
    """Wait for copies through a ring, and then open the gate that holds back later work."""
    await stream.counters.count_wait(stream.resources.workers.wait_for_copies(threaded))
    gate.open()
    if not stream.was_abandoned:
        stream.enqueuer.submit()
    if awaited:
        stream.counters.checkpoints += 1
        await stream.waits.traced(stream.waits.reach(end))


async def settle(stream: Stream, threaded: Sequence[HostCopy]) -> bool:
    """Wait for the copies, even if cancelled. Returns whether all of them were completed."""
    if not stream.finished.is_set():
        stream.schedule()  # the wait that was to submit them has been called off
    wait = partial(stream.resources.workers.wait_for_copies, threaded)
    await wait_at_exit(wait, None, abandon=False)
    outcomes = [copy.finish() for copy in threaded]
    return all(complete for complete, _, _ in outcomes)


def check(stream: Stream, threaded: Sequence[HostCopy]) -> int:
    """Check finished copies. Raises if the device failed, and returns any file's errno."""
    outcomes = [copy.finish() for copy in threaded]
    for complete, device_error, file_error in outcomes:
        if file_error:
            return file_error
        if device_error and not stream.was_abandoned:
            with stream.resources.health.noticing_faults():
                stream.state.stream.explain(device_error, is_refusal=False)
        if not complete:
            raise stream.refusal()
    return 0


async def wait_for_turn(stream: Stream, claim: Claim) -> None:
    """Wait until earlier calls have finished with the claimed host memory."""
    await stream.counters.count_wait(parking.park(claim.waiter))


async def follow_copies_to(queue: OpQueue, ends: Sequence[HostEnd]) -> None:
    """Wait for queued copies to any strided view of pinned memory, which the host has to read."""
    for end in ends:
        if end.pinned is not None and not end.is_direct:
            stream = as_stream(queue)
            # Another context's copy counts too, as this one may follow it by a fork or an event.
            others = stream.device.streams.copy()
            if stream.state.shared or any(each.uses(end.pinned) for each in others):
                stream.check()
                return await stream.waits.reach(stream.enqueuer.record())
