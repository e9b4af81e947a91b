"""What a call raises when it cannot go ahead, and the clean-up that every error passes through."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from itertools import islice
from traceback import walk_tb

import trio
from trio.lowlevel import in_trio_task

from .._backends.interface import DeviceFault
from .._errors import logger
from .bridge import Bridge

_OUR_FRAMES = frozenset(
    f"{__name__.partition('.')[0]}.{name}" for name in ("_ops", "_runtime", "_core")
)


class BrokenGpuError(trio.BrokenResourceError):
    """The device faulted, or a `debug=True` kernel raised. The executor cannot go on."""


class NoRoom(trio.WouldBlock):
    """The stream takes no operation at the moment. `Stream.enqueue` waits until it does."""


class NoStaging(NoRoom):
    """The stream's share of the staging is in use. It comes free as queued work ends."""


class NotReady(trio.WouldBlock):
    """The operation itself lacks something that takes a wait: its kernel's code, or memory."""


def other_thread() -> RuntimeError:
    return RuntimeError(
        "this GpuContext belongs to an event loop in another thread: open an executor in this one. "
        "Arrays can be shared between the two, and so can events, through `wait_event`."
    )


class Health:
    """Whether an executor has failed, and whether its block has been left."""

    def __init__(self, describe: Callable[[Exception], str], on_fault: Callable[[], None]) -> None:
        self._describe, self._on_fault = describe, on_fault
        self._thread = threading.get_ident()
        self.fault: tuple[str, BaseException | None] | None = None
        self.left = False

    def fail(self, error: Exception) -> BrokenGpuError:
        """Break the executor, and return what the caller should raise.

        On another thread this changes nothing, and the executor's own next call meets the fault.
        """
        cause = error.__cause__ if isinstance(error, DeviceFault) else error
        if self.fault is None and not self.left and threading.get_ident() == self._thread:
            self.fault = self._describe(error), cause
            self._on_fault()
            logger.error("an executor has ended, because %s", self.fault[0])
        return _broken(*self.fault or (f"the device has failed: {error}", cause))

    @contextlib.contextmanager
    def noticing_faults(self) -> Iterator[None]:
        try:
            yield
        except DeviceFault as fault:
            raise self.fail(fault) from fault.__cause__

    def broken(self) -> BrokenGpuError:
        assert self.fault is not None
        return _broken(*self.fault)

    def closed(self) -> Exception:
        """What a context raises that takes no more calls."""
        if self.fault is not None and not self.left:
            return self.broken()
        return trio.ClosedResourceError("this GpuContext was closed when its `async with` ended")

    def check_thread(self) -> None:
        if threading.get_ident() != self._thread:
            raise other_thread()

    def leave(self) -> None:
        self.left = True


def _broken(message: str, cause: BaseException | None) -> BrokenGpuError:
    error = BrokenGpuError(message)
    error.__cause__ = cause
    return error


def clear_frames(error: BaseException, skip: int = 0) -> None:
    """Clear our frames in an error's traceback, so that they keep no arrays alive.

    The caller may keep the error, or may retry inside its `except` block, and need that memory.
    The first `skip` frames are left alone, as they are still running.
    """
    for frame, _ in islice(walk_tb(error.__traceback__), skip, None):
        if frame.f_globals.get("__package__") in _OUR_FRAMES:
            frame.clear()


async def leaving(error: BaseException, bridge: Bridge) -> None:
    """Every error passes here on its way out of an async call."""
    clear_frames(error)
    if isinstance(error, BrokenGpuError):
        # The fault has cancelled the executor's block. This checkpoint delivers that cancellation,
        # so only shielded calls see the error. Under asyncio the cancellation arrives some rounds
        # later, so we yield, or a caller that retries in a loop would keep it from ever arriving.
        await (bridge.checkpoint_if_cancelled() if in_trio_task() else bridge.checkpoint())
    elif isinstance(error, RuntimeError):
        # If the call came from the wrong loop, this raises a clearer error than its checkpoint did.
        bridge.check()
