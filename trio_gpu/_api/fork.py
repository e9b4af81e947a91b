"""The `async with` block of a fork."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Generic, NoReturn, TypeVar

from trio.lowlevel import enable_ki_protection, in_trio_task

from .._arrays.mistakes import whole_number
from .._core.blocks import Account
from .._ops import events
from .._runtime import reservations
from .._runtime.errors import leaving
from .._runtime.scopes import wait_at_exit
from .._runtime.stream import Stream

Context = TypeVar("Context")


class Fork(Generic[Context]):
    def __init__(
        self,
        parent: Stream,
        account: Account,
        make_context: Callable[[Stream, Account], Context],
        priority: int | None,
        reserve: int,
        abandon: bool,
        library_stream: bool,
    ) -> None:
        self._parent, self._account, self._make_context = parent, account, make_context
        self._priority, self._abandon = parent.priority, abandon
        if priority is not None:
            wanted = whole_number(priority, "priority is a whole number, lower for sooner, or None")
            levels = parent.device.backend.priorities
            self._priority = min(max(wanted, levels[0]), levels[-1])
        self._reserve = whole_number(reserve, "reserve is a whole number of bytes")
        if self._reserve < 0:
            raise ValueError(f"reserve is a number of bytes, 0 or more, not {reserve}")
        self._library_stream, self._entered = library_stream, False
        self._stream: Stream | None = None
        self._is_reserved = False

    def __enter__(self) -> NoReturn:
        raise TypeError("use `async with gpu.fork()`, not `with`")

    def __exit__(self, *error: object) -> None:
        """Python looks for this before it calls `__enter__`."""

    @enable_ki_protection
    async def __aenter__(self) -> Context:
        if self._entered:
            raise RuntimeError("a fork is entered only once: call gpu.fork() again")
        self._entered = True
        self._parent.announce()
        bridge = self._parent.bridge
        try:
            await bridge.checkpoint()
            await bridge.call(self._open)
        except BaseException as error:
            # An asyncio task can be cancelled after `_open` has finished, so undo whatever it did.
            if self._stream is not None:
                self._stream.close()
            self._end_reservation()
            await leaving(error, bridge)
            raise
        if self._is_reserved and not in_trio_task():
            reservations.note_entered_by_asyncio(self._account)
        assert self._stream is not None
        return self._make_context(self._stream, self._account)

    async def _open(self) -> None:
        parent, resources = self._parent, self._parent.resources
        parent.check()
        if self._reserve:
            self._account = await resources.memory.reserve(
                self._reserve, self._account, strict=True
            )
            self._is_reserved = True
        self._stream = stream = await resources.open_stream(
            self._priority, self._account, for_libraries=self._library_stream
        )
        parent.check()
        events.follow(stream, parent)

    def _end_reservation(self) -> None:
        if self._is_reserved:
            self._parent.resources.memory.release(self._account)

    @enable_ki_protection
    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        stream, bridge = self._stream, self._parent.bridge
        assert stream is not None
        stream.close()
        self._end_reservation()  # memory that is still in use now counts in the parent
        if not stream.finished.is_set():
            wait = partial(wait_at_exit, stream.finished.wait, error, abandon=self._abandon)
            await bridge.call(wait)
        if error is None:
            await bridge.checkpoint()
            if stream.was_abandoned:
                raise stream.refusal()
