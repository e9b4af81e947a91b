"""For `crypto`'s secrets that have to stay in pooled memory across a wait."""

from __future__ import annotations

import contextlib

import trio
from trio.lowlevel import enable_ki_protection

from .._arrays.device_array import DeviceArray
from .._backends import records
from .._core.stream_state import Status
from .._runtime.errors import BrokenGpuError
from .._runtime.queueing import add_records
from .._runtime.stream import Stream
from .context import GpuContext


class WipedOnError:
    """If its block is cancelled or raises, zeros follow the work that the context has queued.

    The exit does not wait for the device. A context that has been closed takes no more work.
    """

    def __init__(self, gpu: GpuContext, secret: DeviceArray) -> None:
        self._queue, self._secret = gpu._queue, secret

    async def __aenter__(self) -> None:
        pass

    @enable_ki_protection
    async def __aexit__(self, kind: type[BaseException] | None, *error: object) -> None:
        stream, secret = self._queue, self._secret
        if kind is None or not isinstance(stream, Stream) or stream.state.status is not Status.OPEN:
            return
        zeros = [records.fill(secret._address, b"\0", secret.nbytes)], (secret._block,)
        with contextlib.suppress(BrokenGpuError, trio.ClosedResourceError):
            try:
                stream.enqueue_now(add_records, zeros)
            except trio.WouldBlock:  # even the backlog of `launch_nowait` is full
                with trio.CancelScope(shield=True):
                    await stream.enqueue(add_records, zeros)
