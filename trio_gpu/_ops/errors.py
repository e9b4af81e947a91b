"""The way out of a call that has raised."""

from __future__ import annotations

from traceback import walk_tb

from trio.lowlevel import in_trio_task

from .. import _core, _runtime
from .._runtime.bridge import Bridge
from .._runtime.errors import BrokenGpuError

_OUR_FRAMES = frozenset({__package__, _runtime.__name__, _core.__name__})


def clear_frames(error: BaseException) -> None:
    """The caller may keep the error, or be handling it, while it needs the memory in our frames."""
    for frame, _ in walk_tb(error.__traceback__):
        if frame.f_globals.get("__package__") in _OUR_FRAMES:
            frame.clear()


async def leaving(error: BaseException, bridge: Bridge) -> None:
    """Every error passes here on its way out of an async call."""
    clear_frames(error)
    if isinstance(error, BrokenGpuError):
        # The fault has cancelled the executor's body, so only shielded calls see it as an error.
        # asyncio's body is cancelled some rounds later, and must not keep those from happening.
        await (bridge.checkpoint_if_cancelled() if in_trio_task() else bridge.checkpoint())
    elif isinstance(error, RuntimeError):
        bridge.check()  # which says more than the call's first checkpoint did
