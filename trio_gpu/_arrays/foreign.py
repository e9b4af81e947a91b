"""Other libraries' arrays on our device, borrowed without a copy."""

from __future__ import annotations

import functools
import math
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from .._devices.signatures import ArrayKind
from . import dlpack
from .export import DEFAULT_STREAM
from .layout import c_strides, check_dtype

if TYPE_CHECKING:
    from .._runtime.host import Host

_NOT_DENSE = (
    "only plain dense tensors can be used: convert it with `.to_dense()` or `.dequantize()`"
)


class Geometry:
    """Like `Layout`, for any strides, and for dtypes that NumPy lacks (`dtype` is then None)."""

    #: Set for PyTorch's tensors, which may then be conjugated lazily.
    complex = False

    def __init__(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None,
        dtype: np.dtype[Any] | None,
        itemsize: int,
        readonly: bool,
    ) -> None:
        self.shape, self.dtype, self.itemsize, self.readonly = shape, dtype, itemsize, readonly
        self.size = math.prod(shape)
        self.nbytes = self.size * itemsize
        packed = c_strides(shape, itemsize)
        self.strides = strides = strides or packed

        def matches(expected: tuple[int, ...]) -> bool:
            axes = zip(shape, strides, expected, strict=True)
            return not self.size or all(length == 1 or a == b for length, a, b in axes)

        self.contiguous = matches(packed)
        if dtype is not None:
            check_dtype(dtype)
            fortran = matches(c_strides(shape[::-1], itemsize)[::-1])
            order = "C" if self.contiguous else "F" if fortran else "A"
            self.kind = ArrayKind(dtype, len(shape), order, readonly)
        self.head = self.size, itemsize
        self.tail = shape + (packed if self.contiguous else strides)


_geometry = functools.lru_cache(maxsize=4096)(Geometry)


class Foreign:
    """Queued work refers to this, and this to the array's owner."""

    __slots__ = ("address", "geometry", "owner", "stream")

    def __init__(self, owner: object, address: int, geometry: Geometry, stream: int | None) -> None:
        self.owner, self.address, self.geometry = owner, address, geometry
        #: The producer's stream, if our work has yet to be ordered after it.
        self.stream = stream

    def dtype(self) -> np.dtype[Any]:
        if self.geometry.dtype is None:
            bits = 8 * self.geometry.itemsize
            raise TypeError(
                "this array's dtype (bfloat16, say) is not one of NumPy's: convert it with "
                f"`.float()`, or pass its bits with `.view(torch.int{bits})`"
            )
        return self.geometry.dtype


class Keepsake:
    """Lets queued work keep any object alive, hashable or not."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


class _Unpooled(Foreign):
    """Its library may free memory in a destructor, which would block the loop."""

    __slots__ = ("host",)
    host: Host

    def __del__(self) -> None:
        self.host.dropped.append(self.owner)


@functools.lru_cache(maxsize=256)
def library_of(cls: type) -> str:
    """Which of the libraries that we know an array's class belongs to."""
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    if "torch" in packages and issubclass(cls, sys.modules["torch"].Tensor):
        return "torch"
    return "cupy" if "cupy" in packages and issubclass(cls, sys.modules["cupy"].ndarray) else ""


def is_tensor(value: Any) -> bool:
    return library_of(value.__class__) == "torch"


def lives_on(host: Host, value: Any) -> bool:
    """Whether it is another library's array on this device. Raises if it is on another one."""
    info = host.device.info
    library = library_of(value.__class__)
    if library == "torch":
        kind, index = "cuda" if value.is_cuda else value.device.type, value.get_device()
    elif library == "cupy":
        kind, index = "cuda", value.data.device_id if value.size else info.index
    elif hasattr(type(value), "__cuda_array_interface__") and not hasattr(value, "__dlpack__"):
        # As the last case below, but asking the class spares building the interface.
        kind, index = "cuda", info.index
    elif isinstance(value, np.ndarray | np.generic):
        # numba's mapped and managed arrays are both.
        return info.kind == "cuda" and hasattr(value, "__cuda_array_interface__")
    elif hasattr(value, "__dlpack_device__"):
        code, index = value.__dlpack_device__()
        kinds = {dlpack.CPU: "cpu", dlpack.CUDA_HOST: "cpu", dlpack.CUDA: "cuda"}
        kind = "cuda" if code == dlpack.CUDA_MANAGED else kinds.get(code, f"DLPack device {code}")
    elif hasattr(value, "__cuda_array_interface__"):
        kind, index = "cuda", info.index
    else:
        return False
    if kind == info.kind and (kind == "cpu" or index == info.index):
        return True
    if kind == "cpu":
        return False
    raise ValueError(
        f"this array is on {kind}:{max(index, 0)}, and the executor on {info.kind}:{info.index}: "
        "move it with its own library first"
    )


def borrow(host: Host, value: Any, stream: int | None) -> Foreign:
    """For a value that `lives_on` the device. `stream` is ours, for producers that order it."""
    library = library_of(value.__class__)
    if library == "torch":
        return from_tensor(value)
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is None or host.device.info.kind == "cpu":
        borrowed = _from_dlpack(value, stream)
        if stream is None and host.device.info.kind == "cuda":
            borrowed.stream = DEFAULT_STREAM  # which the producer has ordered instead
        return borrowed
    if interface.get("mask") is not None:
        raise TypeError("masked arrays cannot be used on the device: fill the masked items first")
    dtype = getattr(value, "dtype", None)
    if not isinstance(dtype, np.dtype):
        dtype = np.dtype(interface["typestr"])
    address, readonly = interface["data"]
    strides = interface.get("strides")
    geometry = _geometry(
        tuple(interface["shape"]), strides and tuple(strides), dtype, dtype.itemsize, readonly
    )
    producer = int(interface.get("stream") or DEFAULT_STREAM)
    if library == "cupy":
        return Foreign(value, address, geometry, producer)
    foreign = _Unpooled(value, address or 0, geometry, producer)
    foreign.host = host
    return foreign


def from_tensor(tensor: Any) -> Foreign:
    """PyTorch's array interface names no stream, and its DLPack costs more than a launch."""
    try:
        geometry = _tensor_geometry(tensor.shape, tensor.stride(), tensor.dtype, tensor.layout)
    except (RuntimeError, TypeError):  # nested and compressed tensors have no plain strides
        raise TypeError(_NOT_DENSE) from None
    if tensor.is_neg() or (geometry.complex and tensor.is_conj()):
        raise TypeError("this tensor is a lazy view: pass `t.resolve_conj().resolve_neg()`")
    # The storage, since `t.data = ...` or `t.set_()` would take it from under the tensor.
    return Foreign(tensor.untyped_storage(), tensor.data_ptr(), geometry, tensor_stream(tensor))


def tensor_stream(tensor: Any) -> int | None:
    index = tensor.get_device()
    if index < 0:
        return None
    return sys.modules["torch"]._C._cuda_getCurrentRawStream(index) or DEFAULT_STREAM


@functools.lru_cache(maxsize=4096)
def _tensor_geometry(shape: Any, steps: tuple[int, ...], torch_dtype: Any, layout: Any) -> Geometry:
    name = str(torch_dtype).removeprefix("torch.")
    if str(layout) != "torch.strided" or name.startswith("q"):
        raise TypeError(_NOT_DENSE)
    dtype = np.dtype(name) if isinstance(getattr(np, name, None), type) else None
    itemsize = torch_dtype.itemsize
    strides = tuple(step * itemsize for step in steps)
    geometry = Geometry(tuple(shape), strides, dtype, itemsize, False)
    geometry.complex = torch_dtype.is_complex
    return geometry


def _from_dlpack(value: Any, stream: int | None) -> Foreign:
    try:
        capsule = value.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = value.__dlpack__(stream=stream)
    tensor, readonly = dlpack.open_capsule(capsule)
    ndim, itemsize = tensor.ndim, tensor.bits * tensor.lanes // 8
    if not itemsize:
        raise TypeError("arrays of items smaller than a byte cannot be used: view it as uint8")
    strides = tuple(step * itemsize for step in tensor.strides[:ndim]) if tensor.strides else None
    geometry = _geometry(tuple(tensor.shape[:ndim]), strides, tensor.dtype, itemsize, readonly)
    return Foreign(capsule, tensor.data + tensor.byte_offset, geometry, None)
