"""`open_replicas`, and the calls on what it gives."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import numbers
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from threading import get_ident
from typing import Any

import trio
from trio.lowlevel import Abort, enable_ki_protection

from .._arrays.mistakes import check_awaited, whole_number
from .._asyncio import Bridge, either_library
from .._backends.discovery import Choice
from .._runtime.scopes import plain_nursery
from . import devices as naming
from . import packing
from .channel import Kind
from .child import FOUND_BY_NAME, check_not_importing
from .dispatcher import DEPTH, Call, Dispatcher
from .supervisor import Supervisor


@dataclasses.dataclass(frozen=True)
class ReplicaStatistics:
    #: Replicas that take calls now, and those that are being replaced.
    ready: int
    starting: int
    #: Calls that have not begun, and those that have. A cancelled call runs until it ends.
    waiting: int
    running: int
    #: Calls made, and replicas lost, since the block began.
    calls: int
    restarts: int


class Replicas:
    """Made by `open_replicas`."""

    def __init__(self, dispatcher: Dispatcher, supervisor: Supervisor) -> None:
        self._dispatcher, self._supervisor = dispatcher, supervisor
        #: How many calls at once keep every replica busy, those sent ahead included.
        self.capacity = DEPTH * supervisor.size
        # Each large call has a copy of its arguments in shared memory, so only a few get that far.
        self._large_calls = trio.Semaphore(self.capacity)
        self._bridge, self._thread = Bridge.current(), get_ident()
        self._callers, self._no_callers = 0, trio.Event()
        self._closed = False

    @enable_ki_protection
    async def call(self, *args: object) -> Any:
        """Run the function that `setup` returned, in one replica, and return its result.

        If this is cancelled it returns at once, and a call that has not begun never runs.
        """
        return await self._bridge.call(self._call, args)

    @enable_ki_protection
    async def _call(self, args: tuple[object, ...]) -> Any:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._closed or self._supervisor.stopping:
            raise trio.ClosedResourceError("these replicas were closed when their block ended")
        if get_ident() != self._thread:
            raise RuntimeError(
                "these replicas belong to a loop in another thread: have that loop make the call"
            )
        try:
            call = self._dispatcher.add_call(packing.pack_if_small(args, "the arguments"))
        except TypeError:
            check_awaited(args, "the call")
            raise
        self._callers += 1
        try:
            if call.packet is not None:
                await self._wait_for_answer(call)
            else:
                await self._pack_and_wait(call, args)
        except BaseException:
            if not call.cancelled:
                self._dispatcher.cancel(call)
            self._dispatcher.dispatch()
            raise
        finally:
            self._callers -= 1
            if self._closed and not self._callers:
                self._no_callers.set()
        return await _outcome(call)

    async def _pack_and_wait(self, call: Call, args: object) -> None:
        async with self._large_calls:
            if call.answer is None:
                call.packet = await packing.in_thread(packing.pack_large, args, "the arguments")
                await trio.lowlevel.checkpoint_if_cancelled()
                await self._wait_for_answer(call)

    async def _wait_for_answer(self, call: Call) -> None:
        def withdraw(_: object) -> Abort:
            self._dispatcher.cancel(call)
            return Abort.SUCCEEDED

        self._dispatcher.dispatch()
        if call.answer is None:
            call.task = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(withdraw)

    def statistics(self) -> ReplicaStatistics:
        """How many replicas are ready, and how many calls are waiting and running."""
        dispatcher, supervisor = self._dispatcher, self._supervisor
        return ReplicaStatistics(
            ready=len(dispatcher.ready),
            starting=0 if supervisor.stopping else supervisor.size - len(dispatcher.ready),
            waiting=dispatcher.waiting(),
            running=dispatcher.running(),
            calls=dispatcher.total_calls,
            restarts=supervisor.restarts,
        )

    async def _finish(self) -> None:
        self._closed = True
        if self._callers:
            await self._no_callers.wait()
        self._supervisor.leave()
        await self._supervisor.ended.wait()
        if self._supervisor.exit_error is not None:
            raise self._supervisor.exit_error


async def _outcome(call: Call) -> Any:
    answer, call.answer, call.packet = call.answer, None, None
    assert answer is not None
    try:
        if isinstance(answer, Exception):
            raise answer
        if answer.kind == Kind.ERROR:
            raise await packing.unpack_error(answer.packet)
        return await packing.unpack_without_blocking(answer.packet, "the result")
    finally:
        del answer  # or an error, its traceback and the arguments in it would form a cycle


def open_replicas(
    setup: Callable[..., object],
    *args: object,
    devices: Iterable[str | int] | None = None,
    per_device: int = 1,
    kill_after: float = 10.0,
) -> AbstractAsyncContextManager[Replicas]:
    """Start `per_device` child processes on each device, and replace any that is lost.

    `setup(device, *args)` runs once in each. It returns the blocking function that answers calls,
    or an async context manager that yields an async one. `devices=None` is TRIO_GPU_DEVICE, else
    every GPU. A cancelled call that still runs `kill_after` seconds later has its replica killed.
    """
    check_not_importing()
    if not callable(setup) or inspect.iscoroutinefunction(setup):
        raise TypeError(
            "setup is a plain function that takes the device, or one that is decorated with "
            f"`contextlib.asynccontextmanager`, not {setup!r}"
        )
    check_awaited(args, "args")
    per_device = whole_number(per_device, "per_device is a whole number")
    if per_device < 1:
        raise ValueError(f"per_device must be at least 1, not {per_device}")
    if not isinstance(kill_after, numbers.Real):
        raise TypeError(f"kill_after is a number of seconds, or math.inf, not {kill_after!r}")
    if not kill_after >= 0:
        raise ValueError(f"kill_after is a number of seconds, 0 or more, not {kill_after}")
    manager = _open(setup, args, naming.parse(devices), per_device, float(kill_after))
    return either_library(manager, "open_replicas")


@asynccontextmanager
@enable_ki_protection
async def _open(
    setup: object, args: object, choices: list[Choice], per_device: int, kill_after: float
) -> AsyncIterator[Replicas]:
    try:
        packets = [await packing.in_thread(packing.pack, setup, "setup")]
    except TypeError as error:
        error.add_note(FOUND_BY_NAME)
        raise
    packets.append(await packing.in_thread(packing.pack, args, "the arguments of setup"))
    dispatcher = Dispatcher(kill_after)
    supervisor = Supervisor(dispatcher, await naming.find(choices) * per_device, *packets)
    replicas = Replicas(dispatcher, supervisor)
    try:
        async with plain_nursery() as nursery:
            nursery.start_soon(supervisor.run, name="trio_gpu replicas")
            await supervisor.all_started.wait()
            try:
                yield replicas
            except Exception:
                # An error in the body is no reason to fail other tasks' calls.
                with contextlib.suppress(trio.Cancelled):
                    await replicas._finish()
                raise
            await replicas._finish()
    finally:
        for packet in packets:
            if not isinstance(packet, bytes):
                packet.close()
