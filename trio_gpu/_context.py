"""`GpuContext`: the calls, each a Trio checkpoint, and the scopes that make more contexts."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, NoReturn, SupportsIndex, TypeVar, TypeVarTuple, overload

import numpy.typing as npt
import trio
from numpy import ndarray
from trio.lowlevel import checkpoint, checkpoint_if_cancelled, enable_ki_protection

from . import _graph
from ._arrays.device_array import DeviceArray
from ._arrays.layout import parse_layout
from ._calls import arrays, guests, launching, quick
from ._calls.arguments import flatten
from ._calls.errors import leaving
from ._devices.interface import DeviceFault, DeviceInfo
from ._fork import Fork
from ._graph import Graph
from ._runtime.lane import Lane

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")
Args = TypeVarTuple("Args")

_Shape = SupportsIndex | Sequence[SupportsIndex]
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


class GpuContext:
    """One ordered queue of GPU work, shared by any number of tasks."""

    __slots__ = ("__weakref__", "_lane")

    def __init__(self, lane: Lane) -> None:
        self._lane = lane

    def __repr__(self) -> str:
        return f"<GpuContext {self._lane.name!r} on {self.device.name}>"

    @property
    def device(self) -> DeviceInfo:
        return self._lane.host.device.info

    @property
    @enable_ki_protection
    def stream(self) -> Any:
        """Its numba.cuda stream, for `kernel[grid, block, gpu.stream](...)`."""
        lane = self._lane
        if lane.closed:
            raise lane.refusal()
        try:
            stream = lane.queue.numba_stream()
            lane.expose()
        except DeviceFault as fault:
            lane.scheduler.fail(fault)
            raise lane.refusal() from fault.__cause__
        return stream

    @enable_ki_protection
    async def _call(
        self, call: Callable[..., Awaitable[A]], *args: object, waits: bool = False
    ) -> A:
        """A cancelled call has done nothing. One that `waits` yields there, so need not here.

        The four calls of a small job spell this out instead, to save a coroutine.
        """
        await (checkpoint_if_cancelled() if waits else checkpoint())
        lane = self._lane
        lane.check()
        try:
            return await call(lane, *args)
        except BaseException as error:
            await leaving(lane, error)
            raise

    async def synchronize(self) -> None:
        """Wait for everything queued on this context so far, by any task and any route."""
        await self._call(lambda lane: lane.waits.checkpoint(), waits=True)

    async def empty(self, shape: _Shape, dtype: npt.DTypeLike) -> DeviceArray:
        """A new array on the device, holding whatever its memory held before."""
        return await self._call(arrays.empty, parse_layout(shape, dtype))

    async def zeros(self, shape: _Shape, dtype: npt.DTypeLike) -> DeviceArray:
        """A new array of zeros on the device."""
        return await self._call(arrays.zeros, parse_layout(shape, dtype))

    async def pinned_empty(self, shape: _Shape, dtype: npt.DTypeLike) -> npt.NDArray[Any]:
        """Host memory that the device copies directly.

        It is in use from a call that names it until this context's next completed wait.
        """
        return await self._call(arrays.pinned_empty, parse_layout(shape, dtype))

    @enable_ki_protection
    async def to_device(self, data: object, *, out: object = None) -> DeviceArray:
        """Queue a copy of an array (on the host or the device) or of a bytes-like (as uint8).

        A scalar fills `out`. Ordinary host memory may be changed as soon as this returns.
        """
        await checkpoint()
        lane = self._lane
        try:
            if not lane.ready():
                await lane.admission.admit()
            if type(data) is ndarray and out is None:
                array = quick.to_device(lane, data)
                if array is not None:
                    return array
            return await arrays.to_device(lane, data, out)
        except BaseException as error:
            await leaving(lane, error)
            raise

    @enable_ki_protection
    async def to_host(self, array: object, *, out: object = None) -> npt.NDArray[Any]:
        """Queue a copy to the host, and wait as `synchronize` does."""
        await checkpoint_if_cancelled()
        lane = self._lane
        try:
            if not lane.ready():
                await lane.admission.admit()
            if (
                type(array) is DeviceArray
                and out is None
                and (staged := quick.to_host(lane, array))
            ):
                await lane.waits.checkpoint()
                return staged[0].copy()
            return await arrays.to_host(lane, array, out)
        except BaseException as error:
            staged = None
            await leaving(lane, error)
            raise

    async def prepare(self, kernel: object, *args: object) -> None:
        """Compile and load a kernel for such arguments, and run nothing."""
        await self._call(launching.prepare, kernel, args)

    @enable_ki_protection
    async def launch(
        self, kernel: object, *args: object, grid: _Shape, block: _Shape, shared_bytes: int = 0
    ) -> None:
        """Queue a `@cuda.jit` kernel, whose arrays are on the device."""
        await checkpoint()
        lane = self._lane
        try:
            if not lane.ready():
                await lane.admission.admit()
            arguments = flatten(lane, kernel, args, False)
            if not quick.launch(lane, arguments, grid, block, shared_bytes):
                await launching.launch(lane, arguments, grid, block, shared_bytes)
        except BaseException as error:
            await leaving(lane, error)
            raise

    @enable_ki_protection
    async def run(
        self, kernel: object, *args: object, grid: _Shape, block: _Shape, shared_bytes: int = 0
    ) -> None:
        """Launch and wait. NumPy arrays are copied up, and the writable ones back."""
        await checkpoint_if_cancelled()
        lane = self._lane
        try:
            if not lane.ready(for_batch=True) or lane.backed_up:
                await lane.admission.admit(for_batch=True)
            arguments: Any = flatten(lane, kernel, args, True)
            ticket = quick.run(lane, arguments, grid, block, shared_bytes)
            if ticket is None:
                await launching.launch(lane, arguments, grid, block, shared_bytes, wait=True)
                return
            arguments = None
            await lane.waits.checkpoint()
            if ticket[2]:
                quick.raise_refusal(ticket)
            for array, staged in ticket[1]:
                array[...] = staged
        except BaseException as error:
            arguments = ticket = None
            await leaving(lane, error)
            raise

    async def run_sync(self, fn: Callable[[*Args], A], *args: *Args) -> A:
        """Call `fn` in a thread, on this stream for PyTorch and CuPy, and wait for its work."""
        return await self._call(guests.run_sync, fn, args, waits=True)

    async def capture(
        self, async_fn: Callable[[GpuContext, *Args], Awaitable[object]], *args: *Args
    ) -> Graph:
        """Call `async_fn(recorder, *args)`, and build the work that it asks for into a graph."""
        await checkpoint()
        self._lane.check()
        recording = _graph.RecordingLane(self._lane)
        try:
            await async_fn(_Recorder(recording), *args)
            recording.closed = True
            return await self._call(_graph.build, recording)
        finally:
            recording.closed = True
            recording.keep.clear()

    async def replay(self, graph: Graph) -> None:
        """Queue a graph, like one launch."""
        await self._call(_graph.replay, graph)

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
                    f"gather takes functions of a context, such as `lambda gpu: job(gpu, x)`, "
                    f"not {async_fn!r}"
                )
        await checkpoint_if_cancelled()
        self._lane.check()
        results: list[Any] = [None] * len(async_fns)
        forks = [self.fork() for _ in async_fns] if overlap else []

        async def serve(index: int, async_fn: _Job[Any]) -> None:
            if overlap:
                async with forks[index] as fork:
                    results[index] = await async_fn(fork)
            else:
                results[index] = await async_fn(self)
            self._lane.coalescer.stirred = True  # the caller is about to carry on

        async with trio.open_nursery() as nursery:
            for index, async_fn in enumerate(async_fns):
                name = getattr(getattr(async_fn, "func", async_fn), "__name__", "<lambda>")
                name = f"job {index}" if name == "<lambda>" else name
                nursery.start_soon(serve, index, async_fn, name=name)
        return tuple(results)

    def fork(self, *, abandon_on_cancel: bool = False) -> AbstractAsyncContextManager[GpuContext]:
        """A context with a stream of its own, whose work starts after what this one has queued.

        Leaving the block waits for that work, unless it is cancelled and `abandon_on_cancel`.
        """
        return Fork(self, abandon_on_cancel)

    @enable_ki_protection
    def statistics(self) -> GpuStatistics:
        scheduler = self._lane.scheduler
        for lane in scheduler.host.exposed.copy():
            lane.release_limbo()
        return GpuStatistics(
            checkpoints=scheduler.checkpoints,
            syncs=scheduler.syncs,
            launches=scheduler.counters.launches,
            tasks_waiting=scheduler.waiting(),
            device_bytes=scheduler.memory.account.used,
            pinned_bytes=scheduler.staging.account.used + scheduler.pinned.account.used,
        )


class _Recorder(GpuContext):
    __slots__ = ()

    @property
    def stream(self) -> NoReturn:
        _graph.refuse("work queued by hand")

    async def _refuse_to_wait(self, *args: object, **options: object) -> NoReturn:
        self._lane.check()
        _graph.refuse("a call that waits")

    synchronize = to_host = run = run_sync = _refuse_to_wait

    async def replay(self, graph: Graph) -> NoReturn:
        _graph.refuse("a replay")

    def fork(self, *, abandon_on_cancel: bool = False) -> NoReturn:
        _graph.refuse("a fork, which waits when it ends,")
