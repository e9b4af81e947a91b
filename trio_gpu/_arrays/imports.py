"""Other libraries' arrays on our device, borrowed without a copy."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype

from .._core.device_state import DeviceState
from . import conversion, dlpack
from .device_array import DeviceArray
from .exports import NO_ORDERING
from .layout import Foreign, Layout, strided_layout_of
from .libraries import (
    DEFAULT_STREAM,
    borrow_from_library,
    from_cupy,
    from_tensor,
    library_of,
    on_any_thread,
)

#: The version of the CUDA Array Interface that can name a stream, and the latest.
_WITH_STREAMS = 3


__all__ = ["Foreign", "borrow_from_library", "from_tensor"]


class KeepAlive:
    """Lets queued work keep any object alive, hashable or not."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


class _Unpooled(Foreign):
    """An array whose destructor may block in the driver. We leave dropping it to the backend."""

    __slots__ = ("device",)

    def __init__(
        self, owner: object, address: int, layout: Layout, stream: int, device: DeviceState
    ) -> None:
        super().__init__(owner, address, layout, stream)
        self.device = device

    def __del__(self) -> None:
        self.device.dropped.append(self.owner)


def is_jax_array(value: Any) -> bool:
    return library_of(value.__class__) == "jax"


def is_tensor(value: Any) -> bool:
    return library_of(value.__class__) == "torch"


def lives_on(device: DeviceState, value: Any) -> bool:
    """Whether it is another library's array on this device. Raises if it is on another one."""
    info = device.info
    library = library_of(value.__class__)
    if library == "torch":
        kind, index = "cuda" if value.is_cuda else value.device.type, value.get_device()
    elif library == "cupy":
        kind, index = "cuda", value.data.device_id if value.size else info.index
    elif hasattr(type(value), "__cuda_array_interface__") and not hasattr(value, "__dlpack__"):
        # As the last case below, but asking the class spares building the interface.
        kind, index = "cuda", info.index
    elif isinstance(value, np.ndarray | np.generic):
        # numba's mapped and managed arrays are NumPy arrays and device arrays at once.
        return info.kind == "cuda" and hasattr(value, "__cuda_array_interface__")
    elif hasattr(value, "__dlpack_device__"):
        code, index = value.__dlpack_device__()
        kinds = {dlpack.CPU: "cpu", dlpack.CUDA_HOST: "cpu", dlpack.CUDA: "cuda"}
        kind = "cuda" if code == dlpack.CUDA_MANAGED else kinds.get(code, f"DLPack device {code}")
    elif hasattr(value, "__cuda_array_interface__"):
        kind, index = "cuda", info.index
    else:
        return False
    if kind == "cpu" and library == "jax":
        # Treat it as host data even on the CPU device, because only reading it through NumPy waits
        # for JAX to compute it.
        return False
    if kind == info.kind and (kind == "cpu" or index == info.index):
        return True
    if kind == "cpu":
        return False
    raise _elsewhere(device, f"{kind}:{max(index, 0)}")


def _elsewhere(device: DeviceState, where: str) -> ValueError:
    return ValueError(
        f"this array is on {where}, and the executor on {device.info}: move it with its own "
        "library first"
    )


def borrow(device: DeviceState, value: Any, stream: int | None) -> Foreign:
    """Borrow a value that `lives_on` the device. A DLPack producer makes `stream` wait for it."""
    library = library_of(value.__class__)
    if library == "torch":
        return from_tensor(value)
    if library == "cupy":
        return from_cupy(value, device.info.index)
    if library == "jax":
        # JAX's array interface does not name the stream that is still computing the array, so we
        # use DLPack. That neither accepts `NO_ORDERING` nor marks the array as read-only.
        return _by_dlpack(device, value, None if stream == NO_ORDERING else stream, readonly=True)
    interface = getattr(value, "__cuda_array_interface__", None)
    if device.info.kind == "cpu" or (interface is None and hasattr(value, "__dlpack__")):
        conversion.check_no_mask(value, "this array")
        return _by_dlpack(device, value, stream, readonly=False)
    if not (isinstance(interface, Mapping) and interface.keys() >= {"data", "shape", "typestr"}):
        raise TypeError(
            f"the __cuda_array_interface__ of this {type(value).__name__} must be a dict with "
            "`data`, `shape` and `typestr`"
        )
    if interface.get("mask") is not None:
        raise TypeError("a device has no masked arrays: fill in a value that the data never has")
    address, readonly = int(interface["data"][0] or 0), bool(interface["data"][1])
    # The interface does not say which GPU has the memory, and a kernel would fault on another's.
    index = device.backend.device_of(address) if address else None
    if index is not None and index != device.info.index:
        raise _elsewhere(device, f"cuda:{index}")
    dtype = _interface_dtype(value, interface)
    # DLPack can say more than an interface that has no streams, or that calls a bfloat16 "bytes".
    says_little = interface.get("version", 0) < _WITH_STREAMS or _is_bytes(value, dtype)
    if says_little and hasattr(value, "__dlpack__"):
        return _by_dlpack(device, value, stream, readonly)
    # numba's interface calls an array contiguous even if it has strides of 0.
    strides = value.strides if library == "numba" else interface.get("strides")
    layout = strided_layout_of(
        _ints(interface["shape"]), None if strides is None else _ints(strides), dtype, readonly
    )
    producer = on_any_thread(int(interface.get("stream") or DEFAULT_STREAM))
    return _Unpooled(value, address, layout, producer, device)


def _interface_dtype(value: Any, interface: Mapping[str, Any]) -> np.dtype[Any]:
    if interface.get("version", 0) > _WITH_STREAMS:
        raise TypeError(
            f"this array has version {interface['version']} of the CUDA Array Interface, and "
            f"trio_gpu reads up to {_WITH_STREAMS}: convert it with PyTorch or CuPy first"
        )
    dtype = getattr(value, "dtype", None)
    if isinstance(dtype, np.dtype):
        return dtype
    fields = interface.get("descr") or []
    is_record = interface["typestr"][1] == "V" and any(field[0] for field in fields)
    described: np.dtype[Any] = descr_to_dtype(fields if is_record else interface["typestr"])
    return described


def _is_bytes(value: Any, dtype: np.dtype[Any]) -> bool:
    """Whether its interface calls its items plain bytes, and it has no NumPy dtype that agrees."""
    own = getattr(value, "dtype", None)
    return dtype.type is np.void and not dtype.names and dtype is not own


def _ints(numbers: Iterable[Any]) -> tuple[int, ...]:
    """Convert to Python's integers, since NumPy's could overflow when a layout multiplies them."""
    return tuple(map(operator.index, numbers))


def streams_of_caller(device: DeviceState, args: Iterable[Any]) -> list[tuple[int, object]]:
    """List the streams on which the caller may have queued work, each with its owning object."""
    streams: dict[int, object] = {DEFAULT_STREAM: None}
    torch: Any = sys.modules.get("torch")
    if torch is not None and hasattr(torch, "cuda") and torch.cuda.is_initialized():
        streams[torch._C._cuda_getCurrentRawStream(device.info.index) or DEFAULT_STREAM] = None
    if (cupy := sys.modules.get("cupy")) is not None and hasattr(cupy, "cuda"):
        current = cupy.cuda.get_current_stream(device.info.index)
        streams[on_any_thread(current.ptr or DEFAULT_STREAM)] = current
    for value in args:
        # Any other library's array may name a stream of its own. We do not ask ours, because
        # reading their interface would export them.
        cls: Any = type(value)
        known = library_of(cls) in ("torch", "cupy", "jax") or cls is DeviceArray
        if not known and hasattr(cls, "__cuda_array_interface__"):
            stream = value.__cuda_array_interface__.get("stream") or DEFAULT_STREAM
            streams[on_any_thread(int(stream))] = value
    return list(streams.items())


def from_host_dlpack(value: Any) -> Foreign:
    """For an array that is to be read or written on the host, whichever the executor's device."""
    if value.__dlpack_device__()[0] not in (dlpack.CPU, dlpack.CUDA_HOST, dlpack.CUDA_MANAGED):
        raise TypeError(f"expected an array on the host, but this {type(value).__name__} is not")
    return _from_capsule(*_ask_for_capsule(value, None), None)


def _by_dlpack(device: DeviceState, value: Any, stream: int | None, readonly: bool) -> Foreign:
    capsule, in_place = _ask_for_capsule(value, stream)
    # Given no stream of ours, the producer has ordered the default stream instead.
    producer = DEFAULT_STREAM if stream is None and device.info.kind == "cuda" else None
    return _from_capsule(capsule, in_place and not readonly, producer)


def _from_capsule(capsule: object, writable: bool, producer: int | None) -> Foreign:
    tensor, unwritable = dlpack.open_capsule(capsule)
    ndim, itemsize = tensor.ndim, tensor.bits * tensor.lanes // 8
    if not itemsize or tensor.bits % 8:
        raise TypeError("arrays of items smaller than a byte cannot be used: view it as uint8")
    strides = tuple(step * itemsize for step in tensor.strides[:ndim]) if tensor.strides else None
    readonly = unwritable or not writable
    layout = strided_layout_of(tuple(tensor.shape[:ndim]), strides, tensor.dtype, readonly)
    return Foreign(capsule, tensor.data + tensor.byte_offset, layout, producer)


def _ask_for_capsule(value: Any, stream: int | None) -> tuple[object, bool]:
    """Return a DLPack capsule, and whether it is the array's own memory rather than a copy."""
    try:
        return value.__dlpack__(stream=stream, max_version=dlpack.VERSION, copy=False), True
    except BufferError:  # it can only give a copy
        return value.__dlpack__(stream=stream, max_version=dlpack.VERSION), False
    except TypeError:  # it is older than those arguments, and so never copies
        try:
            return value.__dlpack__(stream=stream, max_version=dlpack.VERSION), True
        except TypeError:
            return value.__dlpack__(stream=stream), True
