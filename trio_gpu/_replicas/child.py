"""What a replica's process runs: import `setup`, learn its device, set up, and answer calls."""

from __future__ import annotations

import contextlib
import inspect
import multiprocessing.spawn
import os
import socket
import sys
from collections.abc import Awaitable, Callable, Iterator
from time import perf_counter
from typing import Any, NoReturn

import trio
from cuda.bindings import driver as cu

from .._backends import discovery
from .._backends.cpu.backend import CpuBackend
from .._backends.cuda import driver
from .._backends.interface import DeviceInfo
from .._backends.machine import longest_spin
from .._runtime.bridge import start_thread
from .._runtime.errors import BrokenGpuError
from .._runtime.executor import Executor
from .channel import Channel, Kind, Message, Packet
from .devices import Device
from .packing import describe, pack, pack_error, unpack

FOUND_BY_NAME = (
    "A replica imports setup by name: define it at the top level of a file. A notebook will not "
    "do, nor will a package's __main__.py."
)
#: The way to the parent, while this process is a replica that imports the program.
_importing: Channel | None = None


def check_not_importing() -> None:
    """Exit if a replica's import of the program calls `open_replicas`.

    Raising would not do: the program might catch the error, and go on to do its work a second time.
    """
    if _importing is not None:
        error = RuntimeError(
            "open_replicas was called while a replica was importing the program. Put the code that "
            'starts the program under `if __name__ == "__main__":`, as for multiprocessing.'
        )
        _exit(_importing, Kind.ERROR, pack_error(error))


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    channel = Channel(socket.socket(fileno=descriptor))
    try:
        first = channel.receive()
        if first.kind == Kind.LIST_GPUS:
            channel.send(Kind.RESULT, 0, pack(_list_gpus(unpack(first.packet, "")), ""))
        else:
            _run(channel, first)
    except Exception as error:
        _exit(channel, Kind.ERROR, pack_error(error))
    except BaseException as error:
        _give_up(channel, f"it raised {describe(error)}")


def _exit(channel: Channel, kind: Kind, last_word: Packet) -> NoReturn:
    """Send a last message, and exit with no clean-up, which could hang on a failed device."""
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    channel.send(kind, 0, last_word)
    os._exit(1)


def _give_up(channel: Channel, cause: str) -> NoReturn:
    _exit(channel, Kind.LOST, cause[:16_000].encode(errors="replace"))


def _list_gpus(needs_one: bool) -> list[str]:
    return driver.device_names() if needs_one or discovery.has_nvidia_gpu() else []


def _run(channel: Channel, preparation: Message) -> None:
    born_with = os.environ["CUDA_VISIBLE_DEVICES"]
    setup = _import_setup(channel, preparation)
    if has_started_cuda := _has_started_cuda():
        _check_still_visible(born_with)
    channel.send(Kind.RESULT, 0, pack(has_started_cuda, ""))
    # A spare process waits here.
    device: Device = unpack(channel.receive().packet, "")
    os.environ.update(device.environment())
    info = DeviceInfo("cuda", 0, device.model) if device.visible else CpuBackend(start_thread).info
    made = setup(info, *unpack(channel.receive().packet, "the arguments of setup"))
    if hasattr(made, "__aenter__"):
        trio.run(_serve_async, channel, device, made)
    elif _is_blocking_function(made):
        _serve(channel, device, made)
    else:
        raise TypeError(
            "setup must return a blocking function, or an async context manager that yields an "
            f"async function, not {made!r}"
        )
    channel.send(Kind.RESULT, 0, pack(None, ""))


def _is_blocking_function(made: object) -> bool:
    # What `contextlib.contextmanager` makes can be called too, but only as a decorator.
    is_manager = isinstance(made, contextlib.ContextDecorator)
    return callable(made) and not (is_manager or inspect.iscoroutinefunction(made))


def _import_setup(channel: Channel, preparation: Message) -> Any:
    global _importing
    _importing = channel
    multiprocessing.spawn.prepare(unpack(preparation.packet, ""))
    try:
        setup = unpack(channel.receive().packet, "setup")
    except TypeError as error:
        error.add_note(FOUND_BY_NAME)
        raise
    _importing = None
    return setup


def _has_started_cuda() -> bool:
    """Whether CUDA has started, and so has read CUDA_VISIBLE_DEVICES for the last time."""
    try:
        return bool(cu.cuDeviceGetCount()[0] != cu.CUresult.CUDA_ERROR_NOT_INITIALIZED)
    except (RuntimeError, OSError):  # there is no driver
        return False


def _check_still_visible(gpu: str) -> None:
    if gpu and os.environ.get("CUDA_VISIBLE_DEVICES") != gpu:
        raise RuntimeError(
            "setup or the program's imports changed CUDA_VISIBLE_DEVICES, so this replica would "
            "not get its own GPU. Set it with `os.environ.setdefault`, or pass `devices`."
        )


class _Calls:
    """What blocking and async functions have in common: how a call ends."""

    def __init__(self, channel: Channel, device: Device) -> None:
        self._channel, self._context = channel, None
        _check_still_visible(device.visible)
        if device.visible:
            # Start CUDA only now, if `setup` has not. We ask for more channels than PyTorch does,
            # which only an executor needs and which slow a restart, so PyTorch gets to go first.
            driver.device_names()
            self._context = driver.Context(0)
        self._wait_for_gpu(None)
        channel.send(Kind.RESULT, 0, pack(None, ""))

    def _wait_for_gpu(self, error: Exception | None) -> None:
        """A kernel may fault after its function has returned. The next call must not be blamed."""
        if self._context is None:
            return
        with self._context.attached():
            (result,) = cu.cuCtxSynchronize()
        if result and result.name.removeprefix("CUDA_ERROR_") in driver.STICKY:
            detail = "" if error is None else f". The function raised {describe(error)}"
            _give_up(self._channel, f"its device faulted with {result.name}{detail}")

    def succeed(self, number: int, result: object) -> None:
        self._wait_for_gpu(None)
        try:
            self._channel.send(Kind.RESULT, number, pack(result, "the result"))
        except Exception as error:
            self.fail(number, error)

    def fail(self, number: int, error: Exception) -> None:
        self._wait_for_gpu(error)
        if ExceptionGroup("", [error]).subgroup(BrokenGpuError):
            _give_up(self._channel, f"its device faulted: {describe(error)}")
        self._channel.send(Kind.ERROR, number, pack_error(error))


def _arguments(packet: Packet) -> Any:
    return unpack(packet, "the arguments")


def _serve(channel: Channel, device: Device, fn: Callable[..., object]) -> None:
    calls, most, took = _Calls(channel, device), longest_spin(), 0.0
    while (message := channel.receive(spin=min(took, most))).kind == Kind.CALL:
        began = perf_counter()
        try:
            result = fn(*_arguments(message.packet))
        except Exception as error:
            calls.fail(message.number, error)
        else:
            calls.succeed(message.number, result)
            del result
        took = perf_counter() - began


async def _serve_async(channel: Channel, device: Device, manager: Any) -> None:
    async with manager as async_fn:
        if not callable(async_fn):
            raise TypeError(f"setup's context manager must yield a function, not {async_fn!r}")
        await _wait_for_executors()
        calls = _Calls(channel, device)
        while (message := await _receive(channel)).kind == Kind.CALL:
            try:
                try:
                    result = await _checked(async_fn(*_arguments(message.packet)))
                finally:
                    await _wait_for_executors()
            except Exception as error:
                calls.fail(message.number, error)
            else:
                calls.succeed(message.number, result)
                del result


def _checked(call: object) -> Awaitable[object]:
    if not inspect.isawaitable(call):
        raise TypeError(
            "setup's context manager must yield an async function, and this one returned a "
            f"{type(call).__name__}: for a blocking function, have `setup` return it"
        )
    return call


async def _receive(channel: Channel) -> Message:
    # If the manager has failed since the last call, the next must stay unbegun.
    await trio.lowlevel.checkpoint()
    while (message := channel.receive_nowait()) is None:
        await trio.lowlevel.wait_readable(channel)
    return message


async def _wait_for_executors() -> None:
    """The driver cannot wait for work that is still in our own buffers, or on the CPU device."""
    for executor in list(_executors(trio.lowlevel.current_task())):
        for stream in list(executor._streams):
            with contextlib.suppress(trio.ClosedResourceError):
                await stream.synchronize()


def _executors(task: trio.lowlevel.Task) -> Iterator[Executor]:
    """Find the executors that a task and its children have open, by their background tasks."""
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            if getattr(child.coro, "cr_code", None) is Executor._serve.__code__:
                yield inspect.getcoroutinelocals(child.coro)["self"]
            yield from _executors(child)
