"""What `crypto` needs from a context, beyond its public calls."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVar

from ._arrays import export, foreign, on_host
from ._arrays.device_array import DeviceArray
from ._arrays.on_host import is_bytes_like
from ._calls import arrays, launching
from ._calls.launching import Call
from ._context import GpuContext
from ._devices import kernel_cache
from ._devices.interface import DeviceFault
from ._runtime.scheduler import Scheduler

__all__ = [
    "Call",
    "address",
    "cached",
    "describe",
    "device_bytes",
    "executor_of",
    "follow",
    "host_array",
    "in_thread",
    "is_bytes_like",
    "is_on_device",
    "is_pinned",
    "launch_together",
    "memory_limit",
    "multiprocessors",
]

T = TypeVar("T")


def _scheduler(gpu: GpuContext) -> Scheduler:
    """For what tasks may wait on, which no other loop's may. Clean-up needs it after a close."""
    lane = gpu._lane
    if get_ident() != lane.scheduler.thread:
        raise lane.refusal()
    return lane.scheduler


def is_on_device(gpu: GpuContext, value: object) -> bool:
    return arrays.is_on_device(gpu._lane, value)


async def device_bytes(gpu: GpuContext, value: object, *, writable: bool = False) -> DeviceArray:
    """The bytes of an array on the device, in C order. A strided one is copied, or refused."""
    return await gpu._call(arrays.borrow, value, True, writable)


def describe(gpu: GpuContext, value: object) -> tuple[tuple[int, ...], int]:
    """The shape and item size of an array on the device."""
    if isinstance(value, DeviceArray):
        return value.shape, value.dtype.itemsize
    stream = None if gpu.device.kind == "cpu" else export.NO_ORDERING
    geometry = foreign.borrow(gpu._lane.host, value, stream).geometry
    return geometry.shape, geometry.itemsize


def address(array: DeviceArray) -> int:
    return array._address


def host_array(value: object) -> on_host.HostArray:
    """A view of an array, of any dtype but objects, or of a bytes-like as uint8."""
    return on_host.as_array(value, any_dtype=True)


def is_pinned(gpu: GpuContext, array: on_host.HostArray) -> bool:
    return on_host.pinned_block(gpu._lane.host, array) is not None


def multiprocessors(gpu: GpuContext) -> int:
    return gpu._lane.host.device.multiprocessors


def executor_of(gpu: GpuContext) -> object:
    """The same for all the contexts of one executor, and fit for a weak reference."""
    return _scheduler(gpu)


def memory_limit(gpu: GpuContext) -> int | None:
    return gpu._lane.scheduler.memory_limit


async def launch_together(gpu: GpuContext, *calls: Call) -> None:
    """Queue up to 32 launches with no cancellation point between them."""
    await gpu._call(launching.launch_together, calls)


def follow(gpu: GpuContext, fork: GpuContext) -> None:
    """Order the context's later work and waits after what a fork has queued. Never raises."""
    lane = gpu._lane
    try:
        if not lane.closed:
            lane.follow(fork._lane)
    except DeviceFault as fault:
        lane.scheduler.fail(fault)


async def in_thread(gpu: GpuContext, fn: Callable[..., T], *args: object) -> T:
    """For host work that is too long for the loop. Cancellation waits for it."""
    jobs = _scheduler(gpu).jobs
    return await jobs.in_thread(jobs.copiers, fn, *args)


def cached(name: str) -> Callable[[Any], Any]:
    """Keep a kernel's machine code on disk, until a file in its folder changes."""

    def register(kernel: Any) -> Any:
        kernel_cache.register(kernel, name)
        return kernel

    return register
