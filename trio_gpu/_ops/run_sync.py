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

Many functions end by fetching their result, and so leave no work behind. Their thread sees that,
and the call then asks nothing of the context's stream. Otherwise, if the call is the stream's only
user, those waits skip the buffer.
"""

from __future__ import annotations

import contextlib
import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import CoroutineType, GetSetDescriptorType, MemberDescriptorType, MethodType
from typing import Any, Generic, TypeVar

import trio

from .._arrays import imports
from .._arrays.device_array import DeviceArray
from .._arrays.libraries import DEFAULT_STREAM
from .._runtime.call_threads import Call
from .._runtime.stream import Stream
from .._runtime.tracer import FunctionTimer
from . import thread_settings
from .copy import follow_producer

T = TypeVar("T")
#: As Python, PyTorch, CuPy, cuBLAS and JAX say it.
_OUT_OF_MEMORY = re.compile("MemoryError|out of memory|ALLOC_FAILED|RESOURCE_EXHAUSTED", re.I)


def _name_of(fn: object) -> str:
    """This runs none of the user's code. A model's `repr` can take milliseconds, or raise."""
    while type(fn) is partial or type(fn) is MethodType:
        fn = fn.func if isinstance(fn, partial) else fn.__func__
    name = inspect.getattr_static(fn, "__name__", None)
    if type(name) in (GetSetDescriptorType, MemberDescriptorType):  # an attribute written in C
        with contextlib.suppress(AttributeError, TypeError):
            name = name.__get__(fn)
    return name if type(name) is str else type(fn).__name__


class _Call(Call, Generic[T]):
    """A function, its arguments and its outcome.

    The thread may hold this object briefly after the call, so we `clear` it to free the arrays.
    """

    __slots__ = ("args", "error", "fn", "left_work", "result", "stream", "timer")
    result: T

    def __init__(self, stream: Stream, fn: Callable[..., T], args: Sequence[object]) -> None:
        self.stream, self.fn, self.args, self.left_work = stream, fn, args, False
        self.error: BaseException | None = None
        tracer = stream.resources.tracer
        self.timer = None
        if tracer is not None:
            self.timer = FunctionTimer(tracer, stream.device, stream.name, _name_of(fn))

    def run(self) -> None:
        stream, fn = self.stream, self.fn
        handle = stream.handle
        if self.timer is not None:
            fn = self.timer.timing(fn, handle if stream.external.for_libraries else None)
        try:
            if stream.was_abandoned:
                raise stream.refusal()
            self.result = result = thread_settings.call_on_stream(stream, fn, self.args)
            if isinstance(result, CoroutineType):
                result.close()
                raise TypeError(
                    f"run_sync takes a blocking function, and {_name_of(self.fn)} is async: "
                    "await it"
                )
        except BaseException as error:
            self.error = error
        is_idle = stream.state.stream.finds_idle
        if handle is None:
            self.left_work = not is_idle(0)
        elif handle != stream.handle or (stream.state.shared and not is_idle(handle)):
            self.left_work = True
        else:
            self.left_work = not is_idle(DEFAULT_STREAM)

    def in_use(self) -> Iterator[object]:
        """The work that the function has queued may use all of this."""
        yield imports.KeepAlive((self.fn, self.args, getattr(self, "result", None)))
        yield from (arg._block for arg in self.args if type(arg) is DeviceArray)

    def take_result(self) -> T:
        try:
            if self.error is not None:
                raise self.error
            return self.result
        finally:
            self.clear()

    def clear(self) -> None:
        self.fn = self.args = self.result = self.error = None  # type: ignore[assignment]


async def run_sync(stream: Stream, fn: Callable[..., T], args: Sequence[object]) -> T:
    if not callable(fn):
        raise TypeError(f"run_sync takes a function and its arguments, not {type(fn).__name__}")
    await _follow_earlier_work(stream, args)
    external, handle, call = stream.external, stream.handle, _Call(stream, fn, args)
    running = external.begin_call(call)
    try:
        try:
            await running
        finally:
            external.end_call(call)
            idle = _follow_call(stream, call, handle)
        result = call.take_result()
    except Exception as error:
        with stream.resources.health.noticing_faults():
            stream.resources.stream_pool.check()  # a fault may be behind the error
        _release_if_out_of_memory(error)
        # Wait, so that the arrays retained for the function are released. A failure of that wait
        # must not replace the function's error.
        with contextlib.suppress(trio.Cancelled, trio.ClosedResourceError):
            await _wait(stream, idle)
        raise
    except BaseException as cancelled:
        if call.error is not None:  # under asyncio, a cancellation takes its place
            cancelled.__cause__ = call.error
        call.clear()
        external.orphan_work()
        raise
    if idle and not (stream.was_abandoned or call.was_cancelled):
        stream.waits.count_needless_wait()
    else:
        await _wait(stream, idle)
    return result


async def _follow_earlier_work(stream: Stream, args: Sequence[object]) -> None:
    bridge, must_wait = stream.bridge, stream.external.may_have_unfinished_ops()
    if stream.handle is not None:
        while stream.lock.locked:
            await bridge.call(stream.wait_until_unlocked)
        for producer, owner in imports.streams_of_caller(stream.device, args):
            if producer == DEFAULT_STREAM and (
                not stream.external.for_libraries
                or (not must_wait and stream.external.follow_if_unused(producer))
            ):
                continue
            await bridge.call(stream.enqueue, follow_producer, (producer, imports.KeepAlive(owner)))
            must_wait |= producer not in (DEFAULT_STREAM, stream.handle)
    if must_wait:
        await stream.waits.reach(stream.enqueuer.record())
    if stream.handle is not None and stream.external.for_libraries:
        while stream.lock.locked:
            await bridge.call(stream.wait_until_unlocked)
        if stream.state.has_work() or not stream.state.shared:
            stream.external.share()
    stream.check()


def _follow_call(stream: Stream, call: _Call[Any], handle: int | None) -> bool:
    """Order the stream after the function's work. Says whether all work has ended already."""
    idle = not (call.left_work or (stream.state.has_work() and stream.external.has_ops()))
    if not idle:
        used = [] if handle is None else [DEFAULT_STREAM]
        if handle is not None and handle != stream.handle:  # `gpu.stream` was read meanwhile
            used.append(handle)
        idle = stream.external.follow_call(call.in_use(), used)
    if call.timer is not None:
        call.timer.finish(None if idle else stream.state.buffer.callbacks)
    return idle


def _release_if_out_of_memory(error: BaseException) -> None:
    """After an out-of-memory error, clear the traceback's frames, so a retry has their memory.

    Other errors keep their frames, for the debugger.
    """
    chain: dict[int, BaseException] = {}
    link: BaseException | None = error
    while link is not None and id(link) not in chain:
        chain[id(link)] = link
        link = link.__context__ if link.__cause__ is None else link.__cause__
    words = [type(each).__name__ for each in chain.values()]
    words += [arg for each in chain.values() for arg in each.args[:1] if type(arg) is str]
    if any(map(_OUT_OF_MEMORY.search, words)):
        for each in chain.values():
            traceback.clear_frames(each.__traceback__)


async def _wait(stream: Stream, idle: bool) -> None:
    try:
        if not idle or stream.was_abandoned:
            stream.check()
            await stream.waits.synchronize()
        else:
            stream.waits.count_needless_wait()
            await stream.bridge.checkpoint_if_cancelled()
    except BaseException:
        stream.external.orphan_work()
        raise
