"""Stopping a context's stream, breaking it, and declaring kernels where there is no GPU."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from trio.lowlevel import enable_ki_protection

from .._api.context import GpuContext
from .._backends import discovery
from .._core.dependencies import Hold
from .._runtime.capture import refuse
from .._runtime.stream import Stream

PATIENCE = 10.0


def _stream_of(gpu: GpuContext, what: str) -> Stream:
    gpu._queue.check()
    if not isinstance(gpu._queue, Stream):
        refuse(what)
    return gpu._queue


@contextlib.contextmanager
@enable_ki_protection
def hold(gpu: GpuContext) -> Iterator[None]:
    """Keep work queued inside the block pending until it ends, in forks opened inside it too.

    After 10 real seconds it lets go, and the block then ends with RuntimeError.
    """
    stream = _stream_of(gpu, "a hold")
    stream.waits.commit()  # waits that began before the hold must not be held by it
    held = Hold(*stream.resources.stream_pool.new_hold(), stream.device.holds)
    watchdog = threading.Timer(PATIENCE, held.end)
    watchdog.daemon = True
    watchdog.start()
    try:
        stream.enqueuer.wait_for(held)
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
    stream = _stream_of(gpu, "a fault")
    stream.resources.stream_pool.inject_fault()
    # Give the stream some work, so that leaving the executor waits and meets the fault, as it would
    # after a real faulty kernel.
    stream.enqueuer.retain([object()])


def defer_signatures() -> None:
    """Let kernels and device functions be declared with a signature, and run on the CPU device.

    Call it in `conftest.py`, before they are defined. They are then compiled at their first
    launch, and not by their decorator, which needs a GPU. With a GPU, this does nothing.
    """
    if not discovery.has_nvidia_gpu():
        from .._compilers import mlir_declared
        from .._compilers.numba_cuda import declared

        declared.defer()
        mlir_declared.defer()
