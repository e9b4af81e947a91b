"""Turns what callers pass as keys, `data` and `out` into flat bytes, and moves those about."""

from __future__ import annotations

import functools
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray
from trio.lowlevel import in_trio_task

from .. import DeviceArray, GpuContext
from .._api import library
from ._keys import round_keys

T = TypeVar("T")
AsyncFn = TypeVar("AsyncFn", bound=Callable[..., Awaitable[Any]])

HostBytes: TypeAlias = NDArray[np.uint8]
#: Flat, contiguous `uint8`. It is on the host if it is an `np.ndarray`.
Buffer: TypeAlias = "HostBytes | DeviceArray"

#: The most bytes that are copied on the event loop's own thread.
INLINE_BYTES = 1 << 20
#: Making or reading one Python object takes about as long as copying this many bytes.
OBJECT_COST = 1024
#: Beyond this, the runtime hands a copy of ordinary memory to its threads, which must first wake.
_MOST_UNPINNED = 128 << 10
_NUMBER_FORMATS = frozenset("bBhHiIlLqQnNefd")


def public_call(async_fn: AsyncFn) -> AsyncFn:
    """Check the call's `gpu` argument, and let asyncio tasks await the call too."""
    place = async_fn.__code__.co_varnames.index("gpu")

    @functools.wraps(async_fn)
    async def call(*args: Any, **options: Any) -> Any:
        gpu = args[place] if len(args) > place else options.get("gpu")
        # It is easily forgotten, since `cryptography` and `hashlib` have no such argument.
        if not isinstance(gpu, GpuContext):
            library.check_awaited(gpu, "the first argument")
            raise TypeError(
                f"the first argument must be a GpuContext, not {type(gpu).__name__}: "
                "pass the one from open_gpu_executor"
            )
        if in_trio_task():
            return await async_fn(*args, **options)
        return await library.call_in_trio(gpu, functools.partial(async_fn, *args, **options))

    return cast(AsyncFn, call)


async def host_work(gpu: GpuContext, nbytes: int, fn: Callable[..., T], *args: Any) -> T:
    """Call `fn`, which touches about `nbytes`: in a thread if that would stall the loop."""
    result: T = fn(*args) if nbytes <= INLINE_BYTES else await library.in_thread(gpu, fn, *args)
    return result


def _with_own_layout(obj: Any) -> object:
    """View a buffer of numbers as an array. Read as plain bytes, it would lose its shape."""
    if isinstance(obj, (np.ndarray, bytes, bytearray, np.generic)) or not library.is_bytes_like(
        obj
    ):
        return obj
    view = memoryview(obj)
    return np.asarray(view) if view.format.lstrip("@=<>!") in _NUMBER_FORMATS else obj


def host_view(obj: object, name: str) -> NDArray[Any]:
    """`obj` as an array. Errors call it `name`, and never show its value."""
    if isinstance(obj, DeviceArray):
        raise TypeError(f"{name} must be on the host: pass `await gpu.to_host(a)`")
    return library.host_array(_with_own_layout(obj), name)


def refuse_text(obj: object, name: str, otherwise: str = "") -> None:
    """Refuse a key, nonce or counter that is a str. Encoded, hex is a wrong key of a valid size."""
    if isinstance(obj, str):
        raise TypeError(
            f"{name} is a str, and must be bytes: pass `bytes.fromhex(s)` if it is hex, or "
            f"`base64.b64decode(s)` if it is base64{otherwise}"
        )


def short_bytes(obj: object, name: str, most: int, otherwise: str = "") -> tuple[bytes, int]:
    """A key or a counter, and its size. One of more than `most` bytes is not copied."""
    if type(obj) is bytes:
        return obj, len(obj)
    refuse_text(obj, name, otherwise)
    array = host_view(obj, name)
    return array.tobytes() if array.nbytes <= most else b"", array.nbytes


class Key:
    """An AES key. A shared launch takes it as it is, and any other takes it expanded.

    Pass this about rather than its bytes, which a report of a traceback's locals would show.
    """

    def __init__(self, secret: bytes) -> None:
        self.secret, self.rounds = secret, len(secret) // 4 + 6

    @functools.cached_property
    def arguments(self) -> tuple[Any, int]:
        return round_keys(self.secret)


def read_key(key: object, algorithm: str, *sizes: int) -> bytes:
    advice = ". A password is no key: derive one from it with `hashlib.scrypt`"
    secret, size = short_bytes(key, "key", sizes[-1], advice)
    if size not in sizes:
        allowed = " or ".join(", ".join(map(str, sizes)).rsplit(", ", 1))
        raise ValueError(
            f"key is {size} bytes long, but {algorithm} takes {allowed}. Do not cut or pad it: "
            "if it is hex or base64, decode it"
        )
    return secret


async def converted(gpu: GpuContext, obj: object, name: str) -> object:
    """Another library's table or image as a NumPy array, and anything else as it is.

    Converting may copy it or read a file. So each call does that first, once, and in a thread.
    """
    if type(obj) is DeviceArray or not library.needs_converting(obj):
        return obj
    if library.is_on_device(gpu, obj):
        return obj
    return await library.in_thread(gpu, host_view, obj, name)


async def checked_out(gpu: GpuContext, out: object) -> object:
    """Refuse a bad `out` before anything is queued. Returns `read_out`'s `place`."""
    if out is None or library.is_on_device(gpu, out):
        return out
    if library.needs_converting(out):
        return await library.in_thread(gpu, library.host_target, out)
    return library.host_target(_with_own_layout(out))


def is_sequence(messages: object) -> bool:
    """Whether this is a sequence of messages, rather than one buffer or array."""
    return (
        isinstance(messages, Sequence)
        and not isinstance(messages, str)
        and not library.is_bytes_like(messages)
    )


def layout(gpu: GpuContext, obj: object, name: str) -> tuple[tuple[int, ...], int]:
    """The shape and item size of anything that holds bytes. Queues nothing."""
    if library.is_on_device(gpu, obj):
        return library.describe(gpu, obj)
    array = host_view(obj, name)
    return array.shape, array.itemsize


def check_rows(gpu: GpuContext, out: object, width: int, item: str) -> None:
    """Results are written end to end, so refuse a 2-D `out` whose rows have another width."""
    shape, itemsize = layout(gpu, out, "out")
    if len(shape) == 2 and shape[1] * itemsize != width:
        raise ValueError(f"out has rows of {shape[1] * itemsize} bytes, but {item} has {width}")


def size_of(gpu: GpuContext, obj: object, name: str) -> int:
    """How many bytes `obj` holds. Queues nothing."""
    if type(obj) is bytes:
        return len(obj)
    if type(obj) is DeviceArray:
        return obj.nbytes
    shape, itemsize = layout(gpu, obj, name)
    return math.prod(shape) * itemsize


def flatten(array: NDArray[Any]) -> HostBytes:
    """An array's bytes in C order: a view, unless it is strided."""
    if array.nbytes == 0:
        return np.empty(0, np.uint8)
    if array.dtype.names:
        # NumPy copies records field by field, and would leave stray memory in their padding.
        array = array.view((np.void, array.itemsize))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


async def read_data(gpu: GpuContext, data: object, name: str = "data") -> Buffer:
    """The bytes of `data` in C order, left on the host or the device as they were found."""
    if type(data) is bytes:
        return np.frombuffer(data, np.uint8)
    if library.is_on_device(gpu, data):
        return await library.device_bytes(gpu, data)
    array = host_view(await converted(gpu, data, name), name)
    if array.flags.c_contiguous:
        return flatten(array)
    await wait_if_pinned(gpu, array)
    return await host_work(gpu, array.nbytes, flatten, array)


async def read_out(gpu: GpuContext, out: object, place: object, nbytes: int) -> tuple[Buffer, Any]:
    """A view of the first `nbytes` of `out`, and what the call returns once it has filled that.

    `place` comes from `checked_out`. The call returns `out` only if all of it is the result.
    """
    size = size_of(gpu, place, "out")
    if size < nbytes:
        raise ValueError(f"out holds {size} bytes, but the result needs {nbytes}")
    target: Buffer
    if library.is_on_device(gpu, place):
        target = await library.device_bytes(gpu, place, writable=True)
    elif (array := host_view(place, "out")).flags.c_contiguous:
        target = flatten(array)
    else:
        raise ValueError("out is strided: pass a C-contiguous array")
    return (target, out) if size == nbytes else (target[:nbytes],) * 2


async def read_data_and_out(
    gpu: GpuContext, data: object, out: object, nbytes: int
) -> tuple[Buffer, Buffer, Any]:
    """Returns the bytes of `data`, the target for `nbytes` of result, and the call's result."""
    if out is not None:
        target, result = await read_out(gpu, out, await checked_out(gpu, out), nbytes)
        source = await read_data(gpu, data)
        if overlap(source, target) and address(source) != address(target):
            raise ValueError(
                "out partly overlaps data: start it where data starts, or use separate memory"
            )
        return source, target, result
    source = await read_data(gpu, data)
    if isinstance(source, np.ndarray):
        result, view = new_bytes(nbytes)
        return source, view, result
    target = await library.empty(gpu, nbytes)
    return source, target, target


def address(buffer: Buffer) -> int:
    """Where a buffer starts. The host and the device share one address space."""
    return int(buffer.ctypes.data) if isinstance(buffer, np.ndarray) else library.address(buffer)


def overlap(first: Buffer, second: Buffer) -> bool:
    """Whether two buffers have a byte in common."""
    a, b = address(first), address(second)
    return max(a, b) < min(a + first.nbytes, b + second.nbytes)


class _Unsealed:
    """Shows NumPy a `bytes` object as writable memory, and keeps the object alive."""

    def __init__(self, owner: bytes) -> None:
        self.owner = owner
        interface = np.frombuffer(owner, np.uint8).__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}


def new_bytes(nbytes: int) -> tuple[bytes, HostBytes]:
    """A new `bytes` object, and a view through which to fill it before anyone else sees it.

    C extensions build their results in the same way. `tobytes()` would double the memory, and
    hold the GIL for the whole copy.
    """
    result = bytes(nbytes)
    return result, np.asarray(_Unsealed(result))


async def host_scratch(gpu: GpuContext, count: int, dtype: DTypeLike) -> NDArray[Any]:
    """A host array for our own copies to or from the device. A large one is pinned."""
    if count * np.dtype(dtype).itemsize > _MOST_UNPINNED:
        return await library.pinned_empty(gpu, count, dtype)
    return np.empty(count, dtype)


async def copy_on_device(gpu: GpuContext, source: NDArray[Any] | DeviceArray) -> DeviceArray:
    """A new copy of a flat array, which may be on either side."""
    copy = await library.empty(gpu, source.size, source.dtype)
    if isinstance(source, np.ndarray):
        await library.upload(gpu, source, copy)
        return copy
    return await gpu.to_device(source, out=copy)


async def on_device(gpu: GpuContext, buffer: Buffer) -> DeviceArray:
    """The buffer itself if it is on the device, else an upload of it."""
    return await copy_on_device(gpu, buffer) if isinstance(buffer, np.ndarray) else buffer


async def output_for(gpu: GpuContext, target: Buffer, alignment: int = 1) -> DeviceArray:
    """The target itself if a kernel can write it. Otherwise a new array, to `deliver` later."""
    if isinstance(target, np.ndarray) or library.address(target) % alignment:
        return await library.empty(gpu, target.size)
    return target


async def deliver(gpu: GpuContext, result: DeviceArray, target: Buffer) -> None:
    """Wait, in one checkpoint, until `target` holds `result`. They may be the same object."""
    if isinstance(target, np.ndarray):
        await gpu.to_host(result, out=target)
        return
    if target is not result:
        await gpu.to_device(result, out=target)
    await gpu.synchronize()


async def wait_if_pinned(gpu: GpuContext, buffer: NDArray[Any]) -> None:
    """Before the host touches pinned memory, wait for the queued copies that may use it."""
    if not library.is_ordinary(gpu, buffer):
        await gpu.synchronize()


async def fetch(gpu: GpuContext, buffer: Buffer) -> bytes:
    """What a short buffer holds after the work that is queued so far."""
    if not isinstance(buffer, np.ndarray):
        return (await gpu.to_host(buffer)).tobytes()
    await wait_if_pinned(gpu, buffer)
    return buffer.tobytes()


async def clear(gpu: GpuContext, target: Buffer) -> None:
    """Wait until `target` holds only zeros."""
    if isinstance(target, np.ndarray):
        await wait_if_pinned(gpu, target)
        await host_work(gpu, target.size, target.fill, 0)
    else:
        await gpu.to_device(0, out=target)
        await gpu.synchronize()
