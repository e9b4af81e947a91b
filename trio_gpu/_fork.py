"""The `async with` block of a fork."""

from __future__ import annotations

from types import TracebackType
from typing import TYPE_CHECKING, NoReturn

from trio.lowlevel import checkpoint, enable_ki_protection

from ._devices.interface import DeviceFault
from ._scopes import wait_at_exit

if TYPE_CHECKING:
    from ._context import GpuContext


class Fork:
    __slots__ = ("_abandon", "_lane", "_parent")

    def __init__(self, parent: GpuContext, abandon: bool) -> None:
        self._parent, self._abandon = parent, abandon

    def __enter__(self) -> NoReturn:
        raise TypeError("use `async with gpu.fork()`, not `with`")

    def __exit__(self, *error: object) -> None:
        """Python looks for this before it calls `__enter__`."""

    @enable_ki_protection
    async def __aenter__(self) -> GpuContext:
        if hasattr(self, "_lane"):
            raise RuntimeError("a fork is entered only once: call gpu.fork() again")
        self._lane = await self._parent._call(self._parent._lane.scheduler.open_lane)
        return type(self._parent)(self._lane)

    @enable_ki_protection
    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        lane = self._lane
        try:
            lane.close()
        except DeviceFault as fault:
            lane.scheduler.fail(fault)
        if not lane.finished.is_set():
            await wait_at_exit(lane.finished.wait, error, abandon=self._abandon)
        if error is None:
            await checkpoint()
            if lane.stranded:
                raise lane.refusal()
