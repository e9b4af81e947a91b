"""`GpuContext`: the calls, each a checkpoint, and the scopes that make more contexts."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, SupportsIndex, TypeVar, TypeVarTuple, overload

import numpy.typing as npt
import trio
from trio import WouldBlock
from trio.lowlevel import checkpoint, checkpoint_if_cancelled, enable_ki_protection, in_trio_task

from .._arrays.device_array import DeviceArray
from .._arrays.mistakes import check_our_calls_awaited, note_unawaited
from .._arrays.shapes import parse_layout
from .._asyncio import as_trio_function
from .._backends.interface import DeviceInfo
from .._core.blocks import Account
from .._core.stream_state import Status
from .._ops import copy, events, files, run, run_sync, thread_settings
from .._ops.binding import add_launch, bind
from .._ops.graph import Graph, build, replay
from .._ops.launch import prepare
from .._runtime.capture import Capture, refuse
from .._runtime.errors import clear_frames, leaving
from .._runtime.executor import Executor
from .._runtime.queueing import OpQueue
from .._runtime.stream import Stream
from .event import GpuEvent, check_event
from .fork import Fork

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")
Args = TypeVarTuple("Args")

_Shape = SupportsIndex | Sequence[SupportsIndex]
_Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]
_Job = Callable[["GpuContext"], Awaitable[A]]


@dataclass(frozen=True)
class GpuStatistics:
    """The state of a whole executor, forks included."""

    #: Waits asked for, and real waits made.
    checkpoints: int
    syncs: int
    launches: int
    #: Tasks waiting now: at a checkpoint, or for memory or a place in a queue.
    tasks_waiting: int
    #: Bytes in use by arrays or queued work, not those that are merely pooled.
    device_bytes: int
    pinned_bytes: int
    #: Device memory that the pools hold idle. They are the process's, not this executor's alone.
    pooled_bytes: int
    #: Whether the executor has failed.
    broken: bool


class GpuContext:
    """One ordered queue of GPU work, shared by any number of tasks."""

    __slots__ = ("__weakref__", "_account", "_bridge", "_executor", "_queue", "_stream")

    def __init__(self, executor: Executor, queue: OpQueue, account: Account) -> None:
        #: `account` is where its arrays are counted.
        self._executor, self._queue, self._account = executor, queue, account
        self._bridge = queue.bridge
        if isinstance(queue, Stream):  # or else this is a recorder, and has no calls that need one
            self._stream = queue

    def __repr__(self) -> str:
        return f"<GpuContext {self._queue.name!r} on {self.device.name}>"

    @property
    def device(self) -> DeviceInfo:
        return self._queue.device.info

    @property
    @enable_ki_protection
    def stream(self) -> Any:
        """Its numba.cuda stream, for `kernel[grid, block, gpu.stream](...)`.

        From then on, this context and the default stream wait for each other, as in numba.
        """
        stream = self._stream
        if stream.state.status is not Status.OPEN:
            raise stream.refusal()
        before, numba_stream = stream.handle, stream.external.hand_out()
        if stream.external.for_libraries and stream.handle != before:
            thread_settings.move_libraries(stream, before)
        return numba_stream

    @enable_ki_protection
    async def _call(self, call: Callable[..., Awaitable[A]], *args: object) -> A:
        """Pass a checkpoint, and then run `call`.

        So a call that is cancelled there does nothing.
        """
        self._queue.announce()
        if not in_trio_task():
            return await self._bridge.call(self._call, call, *args)
        try:
            await checkpoint()
            self._queue.check()
            return await call(self._queue, *args)
        except BaseException as error:
            await leaving(error, self._bridge)
            raise

    async def empty(self, shape: _Shape, dtype: npt.DTypeLike) -> DeviceArray:
        """A new array on the device, with arbitrary contents."""
        return await self._call(copy.empty, self._account, parse_layout(shape, dtype))

    async def zeros(self, shape: _Shape, dtype: npt.DTypeLike) -> DeviceArray:
        """A new array of zeros on the device."""
        return await self._call(copy.zeros, self._account, parse_layout(shape, dtype))

    async def pinned_empty(self, shape: _Shape, dtype: npt.DTypeLike) -> npt.NDArray[Any]:
        """Host memory that the device copies directly.

        It is in use from a call that names it until this context's next completed wait.
        """
        return await self._call(copy.pinned_empty, parse_layout(shape, dtype))

    async def read_file(
        self, path: _Path, *, offset: int = 0, nbytes: int | None = None, out: object = None
    ) -> DeviceArray:
        """Queue a copy of a range of a file: into a new `uint8` array, or into `out`.

        A range past the end of the file is an error, never a short result.
        """
        return await self._call(files.read_file, self._account, path, offset, nbytes, out)

    async def write_file(self, path: _Path, data: object) -> None:
        """Write the bytes of an array on the device. The file appears whole, or not at all."""
        await self._call(files.write_file, self._account, path, data)

    # The calls below repeat the code of `_call`, because going through it would add a tenth to a
    # small job's time. An asyncio task runs them itself, and crosses to Trio only if it has to wait
    # for something other than the device.

    @enable_ki_protection
    async def synchronize(self) -> None:
        """Wait for everything queued on this context so far, by any task and any route."""
        try:
            await self._bridge.checkpoint_if_cancelled()
            self._queue.check()
            await self._queue.synchronize()
        except BaseException as error:
            await leaving(error, self._bridge)
            raise

    @enable_ki_protection
    async def to_device(self, data: object, *, out: object = None) -> DeviceArray:
        """Queue a copy of an array (on the host or the device) or of a bytes-like (as uint8).

        A scalar fills `out`. Ordinary host memory may be changed as soon as this returns.
        """
        queue = self._queue
        queue.announce()
        try:
            await self._bridge.checkpoint()
            queue.check()
            return await copy.to_device(queue, self._account, data, out)
        except BaseException as error:
            await leaving(error, self._bridge)
            raise

    @enable_ki_protection
    async def to_host(self, array: object, *, out: object = None) -> npt.NDArray[Any]:
        """Queue a copy to the host, and wait as `synchronize` does."""
        stream = self._stream
        try:
            await self._bridge.checkpoint_if_cancelled()
            stream.check()
            return await copy.to_host(stream, self._account, array, out)
        except BaseException as error:
            await leaving(error, self._bridge)
            raise

    async def prepare(
        self,
        kernel: object,
        *args: object,
        grid: _Shape = 1,
        block: _Shape | None = None,
        shared_bytes: int = 0,
    ) -> None:
        """Compile and load a kernel for such arguments, and run nothing.

        The rest matter only to a kernel that is compiled for its launch configuration.
        """
        await self._call(prepare, kernel, args, (grid, block, shared_bytes))

    @enable_ki_protection
    def launch_nowait(
        self,
        kernel: object,
        *args: object,
        grid: _Shape | None = None,
        block: _Shape | None = None,
        threads: _Shape | None = None,
        shared_bytes: int = 0,
    ) -> None:
        """`launch` with no checkpoint, for chains of kernels.

        Raises `trio.WouldBlock` if the kernel needs `prepare`, or if 16,384 operations are waiting.
        Once `stream` has been read none can wait, since a launch by hand would overtake them.
        """
        queue = self._queue
        try:
            call = bind(queue, kernel, args, grid, block, threads, shared_bytes, False)
            queue.enqueue_now(add_launch, call, False)
            call.finish(True)
        except BaseException as error:
            clear_frames(error)
            raise

    @enable_ki_protection
    async def launch(
        self,
        kernel: object,
        *args: object,
        grid: _Shape | None = None,
        block: _Shape | None = None,
        threads: _Shape | None = None,
        shared_bytes: int = 0,
    ) -> None:
        """Queue a kernel, whose arrays are on the device.

        Give `grid` and `block`, or `threads` for at least that many along each axis.
        """
        queue = self._queue
        queue.announce()
        try:
            await self._bridge.checkpoint()
            while queue.lock.locked:
                await self._bridge.call(queue.wait_until_unlocked)
            call = bind(queue, kernel, args, grid, block, threads, shared_bytes, False)
            try:
                queue.enqueue_nowait(add_launch, call)
                blocked = False
            except WouldBlock:
                blocked = True
            if blocked:
                await run.finish(queue, self._account, call)
            call.finish(True)
        except BaseException as error:
            await leaving(error, self._bridge)
            raise

    @enable_ki_protection
    async def run(
        self,
        kernel: object,
        *args: object,
        grid: _Shape | None = None,
        block: _Shape | None = None,
        threads: _Shape | None = None,
        shared_bytes: int = 0,
    ) -> None:
        """Launch and wait. NumPy arrays are copied up, and those that the kernel writes back."""
        stream, call = self._stream, None
        try:
            await self._bridge.checkpoint_if_cancelled()
            while stream.lock.locked:
                await self._bridge.call(stream.wait_until_unlocked)
            call = bind(stream, kernel, args, grid, block, threads, shared_bytes, True)
            try:
                stream.enqueue_nowait(add_launch, call, True)
                waiting = stream.waits.synchronize()
            except WouldBlock:
                waiting = run.finish(stream, self._account, call)
            await waiting
            call.finish(True)
        except BaseException as error:
            if call is not None:
                call.finish(False)
            await leaving(error, self._bridge)
            raise

    @enable_ki_protection
    async def run_sync(self, fn: Callable[[*Args], A], *args: *Args) -> A:
        """Call `fn` in a thread once this context's work has ended, and wait for `fn`'s own."""
        check_our_calls_awaited(args, "an argument")
        stream = self._stream
        try:
            await self._bridge.checkpoint_if_cancelled()
            stream.check()
            return await run_sync.run_sync(stream, fn, args)
        except BaseException as error:
            await leaving(error, self._bridge)
            if isinstance(error, Exception):
                note_unawaited(error, args, "an argument")
            raise

    async def trim(self) -> None:
        """Give idle pooled memory back to the driver now, rather than within a few seconds."""
        await self._call(lambda stream: self._executor.trim())

    @enable_ki_protection
    def record(self, *, timing: bool = False) -> GpuEvent:
        """Mark this point in the context's work. With `timing`, the device notes its time."""
        stream = self._stream
        stream.check()
        return GpuEvent(
            stream, stream.enqueuer.record(events.new_submission(stream, timing=bool(timing)))
        )

    @enable_ki_protection
    def wait_event(self, event: GpuEvent) -> None:
        """Start this context's later work after an event of the same device. The host goes on."""
        check_event(event, self._stream, "wait_event")
        self._stream.check()
        events.wait_event(self._stream, event._stream, event._submission)

    async def capture(
        self, async_fn: Callable[[GpuContext, *Args], Awaitable[object]], *args: *Args
    ) -> Graph:
        """Call `async_fn(recorder, *args)`, and build the work that it asks for into a graph."""
        if not callable(async_fn):
            raise TypeError(
                "capture takes an async function and its arguments, as in "
                f"`gpu.capture(step, x)`, not {async_fn!r}"
            )
        if not in_trio_task():
            return await self._bridge.call(self.capture, async_fn, *args)
        await checkpoint()
        self._queue.check()
        capture = Capture(self._queue)
        try:
            recorder = _Recorder(self._executor, capture, self._account)
            await as_trio_function(async_fn)(recorder, *args)
            return await self._call(build, capture.close(), capture.producers)
        except Exception as error:
            note_unawaited(error, args, "an argument")
            raise
        finally:
            capture.close()

    async def replay(self, graph: Graph) -> None:
        """Queue a graph, like one launch."""
        await self._call(replay, graph)

    @overload
    async def gather(self, a: _Job[A], /, *, overlap: bool = False) -> tuple[A]: ...
    @overload
    async def gather(self, a: _Job[A], b: _Job[B], /, *, overlap: bool = False) -> tuple[A, B]: ...
    @overload
    async def gather(
        self, a: _Job[A], b: _Job[B], c: _Job[C], /, *, overlap: bool = False
    ) -> tuple[A, B, C]: ...
    @overload
    async def gather(
        self, a: _Job[A], b: _Job[B], c: _Job[C], d: _Job[D], /, *, overlap: bool = False
    ) -> tuple[A, B, C, D]: ...
    @overload
    async def gather(
        self,
        a: _Job[A],
        b: _Job[B],
        c: _Job[C],
        d: _Job[D],
        e: _Job[E],
        /,
        *,
        overlap: bool = False,
    ) -> tuple[A, B, C, D, E]: ...
    @overload
    async def gather(
        self,
        a: _Job[A],
        b: _Job[A],
        c: _Job[A],
        d: _Job[A],
        e: _Job[A],
        f: _Job[A],
        /,
        *more: _Job[A],
        overlap: bool = False,
    ) -> tuple[A, ...]: ...
    @overload
    async def gather(self, *, overlap: bool = False) -> tuple[()]: ...

    async def gather(self, *async_fns: _Job[Any], overlap: bool = False) -> tuple[Any, ...]:
        """Call each function with a context, concurrently, and return their results in order.

        They share this context, or with `overlap=True` each gets a fork of it.
        """
        for async_fn in async_fns:
            if not callable(async_fn):
                raise TypeError(
                    "gather takes functions of a context, such as `lambda gpu: job(gpu, x)`, "
                    f"each as an argument of its own, not {async_fn!r}"
                )
        if not in_trio_task():
            return await self._bridge.call(partial(self.gather, *async_fns, overlap=overlap))
        await checkpoint_if_cancelled()
        self._queue.check()
        results: list[Any] = [None] * len(async_fns)
        forks = [self.fork() for _ in async_fns] if overlap else []

        async def serve(index: int, async_fn: _Job[Any]) -> None:
            if overlap:
                async with forks[index] as fork:
                    results[index] = await async_fn(fork)
            else:
                results[index] = await async_fn(self)
            self._queue.announce()  # the caller is about to carry on

        async with trio.open_nursery() as nursery:
            for index, async_fn in enumerate(async_fns):
                name = getattr(getattr(async_fn, "func", async_fn), "__name__", "<lambda>")
                name = f"job {index}" if name == "<lambda>" else name
                nursery.start_soon(serve, index, as_trio_function(async_fn), name=name)
        return tuple(results)

    def fork(
        self,
        *,
        priority: int | None = None,
        reserve: int = 0,
        abandon_on_cancel: bool = False,
        library_stream: bool = False,
    ) -> AbstractAsyncContextManager[GpuContext]:
        """A context with a stream of its own, whose work starts after what this one has queued.

        A lower `priority` runs first. Entering waits until `reserve` bytes of device memory are set
        aside for it. Leaving waits for its work, unless that is cancelled and `abandon_on_cancel`.
        With `library_stream`, PyTorch and CuPy use its stream in `run_sync`, not their default one.
        """
        context = partial(GpuContext, self._executor)
        return Fork(
            self._stream,
            self._account,
            context,
            priority,
            reserve,
            abandon_on_cancel,
            library_stream,
        )

    @enable_ki_protection
    def statistics(self) -> GpuStatistics:
        resources = self._queue.resources
        resources.device.exports.release()
        return GpuStatistics(
            checkpoints=resources.counters.checkpoints,
            syncs=resources.counters.syncs,
            launches=resources.counters.launches,
            tasks_waiting=self._executor.tasks_waiting(),
            device_bytes=resources.memory.in_use(),
            pinned_bytes=resources.staging.in_use() + resources.pinned.in_use(),
            pooled_bytes=resources.device.memory.free_bytes(),
            broken=self._executor.has_failed(),
        )


class _Recorder(GpuContext):
    """Its queue is a `Capture`, so it refuses the calls that need a real one."""

    __slots__ = ()

    @property
    def stream(self) -> NoReturn:
        refuse("work queued by hand")

    async def _refuse_to_wait(self, *args: object, **options: object) -> NoReturn:
        self._queue.check()
        refuse("a call that waits")

    synchronize = to_host = run = run_sync = write_file = trim = capture = _refuse_to_wait

    async def read_file(self, path: object, **options: object) -> NoReturn:
        refuse("reading a file")

    def _refuse_event(self, *args: object, **options: object) -> NoReturn:
        refuse("an event")

    record = wait_event = _refuse_event

    async def replay(self, graph: Graph) -> NoReturn:
        refuse("a replay")

    def fork(self, **options: object) -> NoReturn:
        refuse("a fork, which waits when it ends,")
