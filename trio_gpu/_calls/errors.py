"""The way out of a call that has raised."""

from __future__ import annotations

from traceback import walk_tb

from .._devices.interface import DeviceFault
from .._runtime.lane import Lane


async def leaving(lane: Lane, error: BaseException) -> None:
    """Every error passes here on its way out of a call. A fault comes out as `BrokenGpuError`."""
    # The caller may keep the error, or be handling it, while it needs the memory in our frames.
    for frame, _ in walk_tb(error.__traceback__):
        if frame.f_globals.get("__package__") in ("trio_gpu._calls", "trio_gpu._runtime"):
            frame.clear()
    fault = error if isinstance(error, DeviceFault) else None
    try:
        # What the caller does next, even by hand on the stream, must follow a batched launch.
        if fault is None:
            lane.flush_if_able()
    except DeviceFault as found:
        fault = found
    if fault is not None:
        raise await lane.scheduler.noticed(fault) from fault.__cause__
