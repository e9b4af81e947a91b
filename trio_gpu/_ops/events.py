"""Events: marking a point in one stream's work, and making other streams or tasks wait for it."""

from __future__ import annotations

from functools import partial

from .._core.commands import Submission
from .._errors import GpuMemoryError
from .._runtime.stream import Stream


def new_submission(stream: Stream, *, timing: bool = False) -> Submission:
    """Make a submission that has its event already, to pass to `Enqueuer.record`."""
    device = stream.device
    submission = Submission(stream.state.stream, device.timing_events if timing else device.events)
    if not stream.lock.locked:
        with stream.resources.health.noticing_faults():
            submission.take_event()  # so that a lack of memory reaches the caller
    return submission


def wait_event(stream: Stream, leader: Stream, submission: Submission) -> None:
    """Make later work follow a submission of `leader`. If that fails, so do this stream's waits."""
    if submission.done:
        return
    if leader.resources.health.fault is not None:
        raise leader.resources.health.broken()
    stream.enqueuer.wait_for(submission)
    buffer = stream.state.buffer
    buffer.add_leader(leader.state, submission.number)
    if leader.resources is stream.resources:
        # When this buffer ends, the leader's work has ended too, so its memory can be released.
        buffer.callbacks.append(partial(stream.resources.scheduler.retire_ended, leader))


def follow(stream: Stream, leader: Stream) -> None:
    """Later work starts after all that the leader has queued."""
    state = leader.state
    if leader.finished.is_set():
        return
    if state.shared or not state.buffer.is_empty():
        wait_event(stream, leader, leader.enqueuer.record())
    elif state.submissions:
        wait_event(stream, leader, state.submissions[-1])


async def wait(stream: Stream, submission: Submission) -> None:
    """A user's wait for an event. The stream may have been closed since."""
    health = stream.resources.health
    if health.fault is not None and not (health.left and submission.done):
        raise health.closed()
    if not submission.done:
        health.check_thread()
    stream.counters.checkpoints += 1
    ended = stream.poll(submission)
    await stream.waits.traced(
        stream.bridge.yield_now() if ended else stream.waits.reach(submission)
    )


def seconds_between(stream: Stream, earlier: Submission, later: Submission) -> float:
    if not (earlier.event and later.event):
        raise GpuMemoryError(
            "this event has no time, because the GPU had no memory left when it was recorded: free "
            "some, and record it again"
        )
    with stream.resources.health.noticing_faults():
        return stream.device.backend.seconds_between(earlier.event, later.event)
