"""`run_sync`: blocking code of other libraries, in a thread, in a context's order.

PyTorch and CuPy stay on their default stream, as in any other thread. Each reuses a freed block at
once on the stream that allocated it, so work on any other stream could still be reading that block.
Only a fork that was opened with `library_stream=True` gives them its own.

We cannot see what the function touches: it may be in a dictionary, a closure or a global. So it is
ordered by streams, and not by arrays.

- It is called once our own queued work has ended, and that of the caller's side streams, since it
  may use any stream to read the results. Making the default stream wait for ours instead would hold
  up every other user of that stream.
- A stream that the libraries are given first waits for the default stream.
- Afterwards, the context's stream waits for the default stream.

If the call is the stream's only user, those waits skip the buffer. If the stream is then idle when
the function has returned, the call needs no event, and no more rounds than its thread does.
"""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

import trio

from .._arrays import imports
from .._arrays.device_array import DeviceArray
from .._arrays.libraries import DEFAULT_STREAM
from .._runtime.stream import Stream
from . import thread_settings
from .copy import follow_producer

T = TypeVar("T")
#: As Python, PyTorch, CuPy, cuBLAS and JAX say it.
_OUT_OF_MEMORY = re.compile("MemoryError|out of memory|ALLOC_FAILED|RESOURCE_EXHAUSTED", re.I)


def _call_on_stream(stream: Stream, fn: Callable[..., T], args: Sequence[object]) -> T:
    result = thread_settings.call_on_stream(stream, fn, args)
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError(f"run_sync takes a blocking function, and {fn!r} is async: await it")
    return result


async def run_sync(stream: Stream, fn: Callable[..., T], args: Sequence[object]) -> T:
    if not callable(fn):
        raise TypeError(f"run_sync takes a function and its arguments, not {fn!r}")
    await _follow_earlier_work(stream, args)
    try:
        return await _call_and_wait(stream, fn, args)
    except trio.Cancelled:
        stream.loans.orphan_work()
        raise


async def _follow_earlier_work(stream: Stream, args: Sequence[object]) -> None:
    must_wait = stream.loans.may_have_unfinished_ops()
    if stream.handle is not None:
        await stream.wait_until_unlocked()
        for producer, owner in imports.streams_of_caller(stream.device, args):
            if producer == DEFAULT_STREAM and (
                not stream.loans.for_libraries
                or (not must_wait and stream.loans.follow_if_unused(producer))
            ):
                continue
            await stream.enqueue(follow_producer, (producer, imports.Keepsake(owner)))
            must_wait |= producer not in (DEFAULT_STREAM, stream.handle)
    if must_wait:
        await stream.waits.reach(stream.door.record())
    if stream.handle is not None and stream.loans.for_libraries:
        await stream.wait_until_unlocked()
        if stream.state.has_work() or not stream.state.shared:
            stream.loans.share()
    stream.check()


def _release_if_out_of_memory(error: BaseException) -> None:
    """A retry needs what the frames hold. For other errors, they are left to the debugger."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    if any(_OUT_OF_MEMORY.search(f"{type(each).__name__} {each.args[:1]}") for each in chain):
        for each in chain:
            traceback.clear_frames(each.__traceback__)


def _in_use(fn: object, args: Sequence[object], results: list[Any]) -> Iterator[object]:
    """The work that `fn` has queued may use all of this."""
    yield imports.Keepsake((fn, args, *results))
    yield from (arg._block for arg in args if type(arg) is DeviceArray)


async def _call_and_wait(stream: Stream, fn: Callable[..., T], args: Sequence[object]) -> T:
    workers = stream.resources.workers
    handle = stream.handle
    results: list[T] = []
    stream.loans.begin_call()
    try:
        try:
            results.append(
                await workers.in_thread(workers.run_sync_limiter, _call_on_stream, stream, fn, args)
            )
        finally:
            used = [] if handle is None else [DEFAULT_STREAM]
            if handle is not None and handle != stream.handle:  # `gpu.stream` was read meanwhile
                used.append(handle)
            idle = stream.loans.end_call(_in_use(fn, args, results), used)
    except Exception as error:
        with stream.resources.health.noticing_faults():
            stream.resources.stream_pool.check()  # a fault may be behind the error
        _release_if_out_of_memory(error)
        # Waiting lets go of what was retained. The function's error is not to be lost for that.
        try:
            await _wait(stream, idle)
        except (trio.Cancelled, trio.ClosedResourceError):
            stream.loans.orphan_work()
        raise
    await _wait(stream, idle)
    return results[0]


def _wait(stream: Stream, idle: bool) -> Awaitable[None]:
    stream.check()
    if not idle:
        return stream.waits.synchronize()
    stream.waits.count_needless_wait()
    return trio.lowlevel.checkpoint_if_cancelled()
