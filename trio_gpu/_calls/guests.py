"""`run_sync`: blocking code of other libraries, in a thread, on a lane's stream."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .._arrays import foreign
from .._arrays.device_array import DeviceArray
from .._arrays.export import DEFAULT_STREAM
from .._runtime.lane import Lane

T = TypeVar("T")


def _call_on_stream(lane: Lane, fn: Callable[..., T], args: Sequence[object]) -> T:
    """Worker threads are reused, so whatever `fn` changes in one is put back."""
    device, stream = lane.host.device, lane.queue.handle
    device.attach()
    torch: Any = sys.modules.get("torch")
    cupy: Any = sys.modules.get("cupy")
    with contextlib.ExitStack() as stack:
        if torch is not None:
            stack.enter_context(torch.enable_grad())
            if stream is not None and torch.cuda.is_available():
                external = torch.cuda.ExternalStream(stream, device.info.index)
                stack.enter_context(torch.cuda.stream(external))
        if cupy is not None and stream is not None:
            stack.enter_context(cupy.cuda.Device(device.info.index))
            stack.enter_context(_cupy_stream(cupy, lane))
        result = fn(*args)
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError(f"run_sync takes a blocking function, and {fn!r} is async: await it")
    return result


def _cupy_stream(cupy: Any, lane: Lane) -> Any:
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(lane.queue.numba_stream())
    return cupy.cuda.ExternalStream(lane.queue.handle, lane.host.device.info.index)


async def run_sync(lane: Lane, fn: Callable[..., T], args: Sequence[object]) -> T:
    if not callable(fn):
        raise TypeError(f"run_sync takes a function and its arguments, not {fn!r}")
    await lane.admission.admit()
    if lane.queue.handle is None:
        # With no streams, `fn` does its work at once, so ours must be over.
        if lane.load:
            await lane.waits.reach(lane.mark())
            lane.check()
    else:
        lane.expose()
        for stream in {_producer(value) for value in args} - {None}:
            lane.follow_stream(stream)
    lane.guests += 1
    try:
        jobs = lane.scheduler.jobs
        result: T = await jobs.in_thread(jobs.guests, _call_on_stream, lane, fn, args)
    except Exception:
        lane.scheduler.queues.check()  # if a fault is behind the error, the executor is broken
        raise
    finally:
        lane.guests -= 1
        # Whatever happens next, the work that `fn` queued may be using these.
        if not lane.stranded:
            lane.add(1, [foreign.Keepsake((fn, args))])
            lane.scheduler.attend(lane)
    lane.check()
    lane.keep.add(foreign.Keepsake(result))
    await lane.waits.checkpoint()
    return result


def _producer(value: Any) -> Any:
    """The stream that an argument was made on, which `fn`'s work has to follow."""
    if foreign.is_tensor(value):
        return foreign.tensor_stream(value)
    if type(value) is not DeviceArray and hasattr(type(value), "__cuda_array_interface__"):
        return value.__cuda_array_interface__.get("stream") or DEFAULT_STREAM
    return None
