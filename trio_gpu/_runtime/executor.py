"""One executor: its streams, the background task that serves them, and its end."""

from __future__ import annotations

import itertools
import time
import warnings
from collections.abc import Awaitable, Callable
from functools import partial

import trio
from trio.lowlevel import cancel_shielded_checkpoint, enable_ki_protection

from .._backends import discovery, records
from .._backends.interface import DeviceFault
from .._core.blocks import Account
from .._core.device_state import DeviceState, open_device
from .._core.limits import Limits
from .._core.pool import SEGMENT
from .._core.stream_state import StreamState
from . import claims, growth
from .allocator import Allocator
from .bridge import Bridge, start_thread
from .errors import BrokenGpuError, Health
from .resources import Counters, Resources
from .scheduler import Scheduler
from .stream import Stream
from .tracer import Tracer
from .workers import Workers

_STAGING_LIMIT = 256 << 20
_PAUSE = 2e-3
_KEPT_SEGMENTS = 4
_warned = False

# A block's destructor calls these. We protect them from Ctrl-C here, because `_core` may not import
# Trio.
enable_ki_protection(DeviceState.defer_free)
enable_ki_protection(Scheduler.notify_from_thread)
enable_ki_protection(Scheduler.from_thread)


class KernelName(str):
    """Retained by a replay, so that a fault can name the kernels inside its graph."""


async def open_device_state(choice: discovery.Choice, *, abandon: bool) -> DeviceState:
    global _warned
    device = await trio.to_thread.run_sync(
        open_device,
        choice,
        start_thread,
        abandon_on_cancel=abandon,
        limiter=trio.CapacityLimiter(1),
    )
    if choice.kind == "auto" and device.info.kind == "cpu" and not _warned:
        _warned = True
        warnings.warn(
            "no NVIDIA GPU was found, so kernels will run on the CPU device. To choose it without "
            "this warning, pass device='cpu' or set TRIO_GPU_DEVICE=cpu.",
            RuntimeWarning,
            stacklevel=6,
        )
    return device


class Executor:
    def __init__(self, device: DeviceState, memory_limit: int | None, tracer: Tracer | None):
        self._device = device
        stream_pool = device.backend.stream_pool()
        stream_pool.check()
        self.health = health = Health(self._describe, self._break)
        limits = Limits()
        self._scheduler = scheduler = Scheduler(device, limits)
        self._workers = workers = Workers(device, health, scheduler.notify_progress)
        allocator = partial(
            Allocator,
            device=device,
            scheduler=scheduler,
            workers=workers,
            health=health,
            spawn=self._spawn,
        )
        self._allocators = memory, staging, pinned = (
            allocator("device memory", device.memory, memory_limit),
            allocator("pinned staging", device.pinned, _STAGING_LIMIT),
            allocator("pinned memory", device.pinned, None),
        )
        self.resources = Resources(
            device=device,
            stream_pool=stream_pool,
            health=health,
            limits=limits,
            scheduler=scheduler,
            workers=workers,
            memory=memory,
            memory_limit=memory_limit,
            staging=staging,
            pinned=pinned,
            claims=claims.of_this_run(),
            bridge=Bridge.current(),
            counters=Counters(),
            tracer=tracer,
            open_stream=self.open_stream,
        )
        self._streams: set[Stream] = set()
        self._draining = False
        self._fork_numbers = itertools.count(1)
        #: The `async with` block's body.
        self.body = trio.CancelScope()

    # Our own tasks.

    def start(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        nursery.start_soon(self._serve, name="trio_gpu executor")

    def _spawn(self, async_fn: Callable[[], Awaitable[None]]) -> None:
        self._nursery.start_soon(async_fn, name="trio_gpu allocator")

    @enable_ki_protection
    async def _serve(self) -> None:
        device, scheduler = self._device, self._scheduler
        reclaim = partial(scheduler.from_thread, self._reap)
        device.lock.listeners.add(scheduler.notify_from_thread)
        device.reclaimers.add(reclaim)
        try:
            with trio.CancelScope(shield=True):
                while not self.health.left:
                    try:
                        again = scheduler.step()
                        if device.dropped and device.discard_dropped():
                            self._workers.start(device.backend.tidy, exclusive=True, key="tidy")
                    except Exception as error:
                        self.health.fail(error)  # whatever it cannot handle breaks the executor
                        continue
                    await (cancel_shielded_checkpoint() if again else scheduler.sleep())
        finally:
            device.lock.listeners.remove(scheduler.notify_from_thread)
            device.reclaimers.remove(reclaim)

    def _reap(self) -> None:
        """Retire finished work, because another executor is short of memory."""
        try:
            self._scheduler.reap()
        except Exception as error:
            self.health.fail(error)

    # What it is doing.

    def tasks_waiting(self) -> int:
        for_memory = sum(allocator.waiting for allocator in self._allocators)
        on_streams = sum(stream.tasks_waiting() for stream in self._streams.copy())
        return for_memory + on_streams + self.resources.counters.other_waits

    def is_running(self) -> bool:
        """Whether the device or a thread is at work on something that will end by itself."""
        if self._workers.running or self._device.lock.locked:
            return True
        # A copy ends by itself unless a hold stops it, even if no thread is working on it just now.
        if (self._workers.copying and not self._device.holds) or self._workers.copies_are_moving():
            return True
        try:
            return any(stream.is_running() for stream in self._streams)
        except BrokenGpuError:
            return True

    # Streams.

    async def open_stream(
        self, priority: int, account: Account, name: str = "", for_libraries: bool = False
    ) -> Stream:
        """`priority` is one that the device has. Without a name, it is numbered as a fork."""
        device, pool = self._device, self.resources.stream_pool
        while (backend_stream := pool.take(priority)) is None:
            if device.would_deadlock():
                raise RuntimeError(
                    "this fork needs more CUDA streams, and creating them would wait for the hold "
                    "for ever: before the hold, open as many forks at once, and close them again"
                )
            grow, key = partial(pool.grow, priority), ("streams", priority)
            await growth.make(device, self._workers, grow, exclusive=True, key=key)
        if self._draining or self.health.fault is not None:
            pool.give_back(backend_stream)
            raise self.health.closed()
        name = name or f"fork {next(self._fork_numbers)}"
        stream = Stream(
            self.resources, backend_stream, name, priority, account, self._closed, for_libraries
        )
        self._streams.add(stream)
        device.streams.add(stream.state)
        return stream

    def _closed(self, stream: Stream) -> None:
        self._streams.remove(stream)
        self._release(stream)
        self._scheduler.notify_progress()

    def _release(self, stream: Stream) -> None:
        """Give back the stream of a context that has no work left. Any thread may call this."""
        state = stream.state
        stream.external.close()
        self._device.streams.discard(state)
        self._device.shared_streams.discard(state)
        state.close()
        self.resources.stream_pool.give_back(state.stream)

    # Faults, and the end.

    def _describe(self, error: Exception) -> str:
        kernels: set[str] = set()
        for buffer in (buffer for stream in self._streams for buffer in stream.state.buffers()):
            kernels.update(used for used in buffer.retained if type(used) is KernelName)
            for work in records.decode(b"".join(buffer.records)):
                if isinstance(work, records.Launch):
                    kernels.add(self._device.function_names[work.function])
        message = f"the device has failed: {error}. Kernels in flight: "
        message += ", ".join(sorted(kernels)) or "none of ours"
        if any(s.external.handed_out or s.external.has_had_calls for s in self._streams):
            message += ", and any that were launched by hand or in run_sync"
        return message

    def _break(self) -> None:
        # Cancel first, so that only shielded waits are woken with the error.
        self.body.cancel()
        self._abandon()

    def _abandon(self) -> None:
        """Stop serving the streams. A thread holds on to their memory until their work ends."""
        streams, self._streams = self._streams, set()
        for stream in streams:
            stream.abandon()
        self._workers.stop_copies()
        for allocator in self._allocators:
            allocator.refuse_all()
        self._scheduler.notify_progress()
        if streams:
            self._workers.start(partial(self._outlast, streams, self.health.fault is not None))

    def _outlast(self, streams: set[Stream], faulted: bool) -> None:
        for stream in streams:
            if faulted:
                stream.state.lose_unsubmitted()
            else:
                stream.state.seal()
        while streams:
            for stream in [s for s in streams if _carry_on(s.state) and not s.external.calls]:
                streams.remove(stream)
                self._release(stream)
            time.sleep(_PAUSE * bool(streams))

    async def drain(self) -> None:
        """Wait until no work and no thread is left."""
        self._draining = True
        for stream in list(self._streams):
            stream.close()
        while self._streams or self._workers.running or self._workers.copying:
            await self._scheduler.wait_for_progress()

    async def give_memory_back(self) -> None:
        """If no other executor is open, shrink the pools to what a new one needs at first."""
        for pool in (self._device.memory, self._device.pinned):
            if not self._device.streams and pool.reserved_bytes() > _KEPT_SEGMENTS * SEGMENT:
                shrink = partial(pool.shrink, _KEPT_SEGMENTS)
                self._workers.start(shrink, exclusive=True)
        await self.drain()

    async def trim(self) -> None:
        device = self._device
        if device.backend.freeing_waits and device.would_deadlock():
            raise RuntimeError("freeing memory would wait for the hold for ever: trim after it")
        self._scheduler.reap()
        device.exports.release()

        def trim() -> None:
            device.backend.tidy()
            device.memory.shrink()
            device.pinned.shrink(keep=1)  # every copy needs some, and pinning locks the driver

        await self._workers.start(trim, exclusive=device.backend.freeing_waits).result()

    def has_failed(self) -> bool:
        """Whether the executor has failed.

        This asks the device, in case no call has noticed yet.
        """
        if self.health.fault is None and not (self.health.left or self._device.lock.locked):
            try:
                self.resources.stream_pool.check()
            except DeviceFault:
                return True
        return self.health.fault is not None

    def stop(self) -> None:
        self._draining = True
        self.health.leave()
        self._abandon()
        self._scheduler.wake()


def _carry_on(state: StreamState) -> bool:
    """Submit and retire an abandoned stream's work. Returns whether none of it is left."""
    try:
        obstacle = state.submit()
    except DeviceFault:
        obstacle = None
        state.lose_unsubmitted()
    # Ask this before retiring. If the stream is idle, the loop below then retires all its work.
    idle = state.stream.idle()
    try:
        while state.submissions and state.submissions[0].reached():
            state.retire(state.completed + 1)
    except DeviceFault:
        state.lose_unsubmitted()
    return obstacle is None and idle
