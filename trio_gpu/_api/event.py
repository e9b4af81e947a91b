"""`GpuEvent`: a point in a context's work."""

from __future__ import annotations

from threading import get_ident

from trio.lowlevel import enable_ki_protection

from .._arrays.mistakes import check_awaited
from .._backends.interface import DeviceFault
from .._core.commands import Submission
from .._ops import events
from .._runtime.errors import BrokenGpuError, leaving
from .._runtime.stream import Stream


class GpuEvent:
    """Made by `GpuContext.record`. It is set once all the work before it has ended."""

    __slots__ = ("__weakref__", "_stream", "_submission")

    def __init__(self, stream: Stream, submission: Submission) -> None:
        self._stream, self._submission = stream, submission

    def __repr__(self) -> str:
        return f"<GpuEvent {self._submission.number} of {self._stream.name!r}>"

    @enable_ki_protection
    async def wait(self) -> None:
        """Wait for the work before the event, and for no later work."""
        bridge = self._stream.bridge
        try:
            await bridge.checkpoint_if_cancelled()
            await events.wait(self._stream, self._submission)
        except BaseException as error:
            await leaving(error, bridge)
            raise

    @enable_ki_protection
    def is_set(self) -> bool:
        """Never blocks. Work that a fault has cut short never sets it."""
        stream, submission = self._stream, self._submission
        try:
            if get_ident() == stream.state.thread:
                return stream.poll(submission)
            return stream.state.has_ended(submission)
        except (BrokenGpuError, DeviceFault):
            return False

    @enable_ki_protection
    def seconds_since(self, earlier: GpuEvent) -> float:
        """The device's time from that event to this. Both need `timing=True`, and to be set."""
        check_event(earlier, self._stream, "seconds_since")
        for event in (earlier, self):
            if not event._submission.timing:
                raise RuntimeError("this event has no time: make it with `record(timing=True)`")
            if not event.is_set():
                raise RuntimeError("this event is not set yet: `await event.wait()` first")
        return events.seconds_between(self._stream, earlier._submission, self._submission)


def check_event(event: object, stream: Stream, call: str) -> None:
    if not isinstance(event, GpuEvent):
        check_awaited(event, "the event")
        raise TypeError(f"{call} takes what `gpu.record()` returned, not {event!r}")
    theirs, ours = event._stream.device, stream.device
    if theirs is not ours:
        raise ValueError(
            f"this event is of {theirs.info}, another device than {ours.info}: "
            "`await event.wait()` orders work across devices"
        )
