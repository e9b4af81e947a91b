"""Pickling arguments, results and errors, so that the loop never does much of it.

How large an object is cannot be known beforehand. So the loop begins to pickle it, and gives up
once that has made `SMALL` bytes, or on meeting an object that has its own way of being pickled. A
thread then starts again, and writes to shared memory.
"""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import trio

from .channel import SMALL, Packet, SharedFile

T = TypeVar("T")
#: DLPack's numbers for ordinary and for pinned host memory.
_ON_THE_HOST = (1, 3)
#: For an array of up to this many bytes, copying is quicker than asking NumPy for its buffer.
_TINY = 4 << 10
_PICKLING_METHODS = frozenset({"__reduce_ex__", "__reduce__", "__getstate__"})
#: The pickling methods of these modules' classes copy nothing large. Others may: a Pillow image's
#: decodes and copies all its pixels before the pickler has seen a byte.
_QUICK_MODULES = frozenset(
    {"builtins", "collections", "datetime", "decimal", "enum", "functools", "pathlib", "uuid"}
    | {"pathlib._local", "numpy", "pydantic.main", "torch"}
)


class _Slow(BaseException):
    """This is too much for the loop. A `__reduce__` that catches `Exception` must let it by."""


class RemoteTraceback(Exception):
    """The `__cause__` of an error from a replica."""


class _SmallFile(list[bytes]):
    size = 0

    def write(self, data: Any) -> None:
        memory = pickle.PickleBuffer(data).raw()
        self.size += len(memory)
        if self.size > SMALL:
            raise _Slow
        self.append(bytes(memory))


class _Pickler(pickle.Pickler):
    """Writes the memory of arrays and tensors straight to the file."""

    def __init__(self, file: _SmallFile | SharedFile) -> None:
        super().__init__(file, 5)
        self._limit = SMALL if isinstance(file, _SmallFile) else sys.maxsize

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self._reduce_array(value)
        if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
            return self._reduce_tensor(value)
        if _is_on_a_device(value):
            raise _on_a_device(value)
        cls: type = type(value)
        if self._limit == SMALL and not _is_quick_to_pickle(cls):
            raise _Slow
        return NotImplemented

    def _reduce_array(self, array: Any) -> Any:
        size, dtype, flags = array.nbytes, array.dtype, array.flags
        if size > self._limit:
            raise _Slow
        if type(array) is not np.ndarray or dtype.hasobject or not size:
            return NotImplemented
        if flags.fnc:  # in Fortran's order, and not in C's
            return np.transpose, (array.T,)
        if size <= _TINY:
            return np.ndarray, (array.shape, dtype, bytearray(array.tobytes()))
        # Pickle would make a read-only array read-only for the receiver too, so we copy it.
        if not (flags.c_contiguous and flags.writeable):
            array = array.copy()
        # As bytes, since dates and bfloat16 have no format in Python's buffer protocol.
        memory = pickle.PickleBuffer(array.reshape(-1).view(np.uint8))
        return np.ndarray, (array.shape, dtype, memory)

    def _reduce_tensor(self, tensor: Any) -> Any:
        torch = sys.modules["torch"]
        if not (tensor.is_cpu or tensor.is_meta):
            raise _on_a_device(tensor)
        if tensor.numel() * tensor.element_size() > self._limit:
            raise _Slow
        unusual = tensor.is_meta or tensor.is_quantized or tensor.is_nested
        if unusual or type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
            return NotImplemented
        # PyTorch's own way copies the whole storage, however little of it the tensor views.
        try:
            array = tensor.numpy(force=True)
        except TypeError:  # NumPy lacks this dtype
            integers = getattr(torch, f"int{8 * tensor.element_size()}")
            array = tensor.detach().resolve_conj().resolve_neg().view(integers).numpy()
        return _tensor, (tensor.dtype, array, tensor.requires_grad, vars(tensor))


def _tensor(dtype: Any, array: Any, requires_grad: bool, state: Any) -> Any:
    tensor = sys.modules["torch"].from_numpy(array)  # unpickling the dtype has imported it
    if tensor.dtype != dtype:
        tensor = tensor.view(dtype)
    vars(tensor).update(state)
    return tensor.requires_grad_(requires_grad)


@functools.lru_cache
def _is_quick_to_pickle(cls: type) -> bool:
    return all(
        base.__module__ in _QUICK_MODULES or _PICKLING_METHODS.isdisjoint(vars(base))
        for base in cls.__mro__
    )


def _is_on_a_device(value: Any) -> bool:
    if hasattr(type(value), "__dlpack_device__"):
        with contextlib.suppress(Exception):  # Arrow's arrays of text have the method, and refuse
            return value.__dlpack_device__()[0] not in _ON_THE_HOST
    return hasattr(type(value), "__cuda_array_interface__")


def _on_a_device(value: object) -> TypeError:
    return TypeError(
        f"this {type(value).__name__} is on a device, and would open CUDA in the process that "
        "receives it. Copy it to the host first, as `tensor.cpu()` does"
    )


class _QuickUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module not in sys.modules:
            raise _Slow  # importing PyTorch takes seconds
        return super().find_class(module, name)


def _dump(value: object, file: _SmallFile | SharedFile, what: str) -> None:
    try:
        _Pickler(file).dump(value)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise TypeError(f"{what} cannot be pickled for another process: {error}") from error


def _load(unpickler: pickle.Unpickler, what: str) -> Any:
    try:
        return unpickler.load()
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise TypeError(f"{what} cannot be unpickled in another process: {error!r}") from error


def pack_if_small(value: object, what: str) -> bytes | None:
    """`what` names the value in an error."""
    file = _SmallFile()
    try:
        _dump(value, file, what)
    except _Slow:
        return None
    return b"".join(file)


def pack_large(value: object, what: str) -> SharedFile:
    file = SharedFile.create()
    try:
        _dump(value, file, what)
    except BaseException:
        file.close()
        raise
    return file


def pack(value: object, what: str) -> Packet:
    return pack_if_small(value, what) or pack_large(value, what)


def unpack(packet: Packet, what: str) -> Any:
    """Closes the packet."""
    with io.BytesIO(packet) if isinstance(packet, bytes) else io.BufferedReader(packet) as file:
        return _load(pickle.Unpickler(file), what)


async def in_thread(fn: Callable[..., T], *args: object) -> T:
    """Call `fn` in a thread, without queueing behind the program's own threads."""
    limiter = trio.CapacityLimiter(1)
    return await trio.to_thread.run_sync(fn, *args, abandon_on_cancel=True, limiter=limiter)


async def unpack_without_blocking(packet: Packet, what: str) -> Any:
    if isinstance(packet, bytes):
        try:
            return _load(_QuickUnpickler(io.BytesIO(packet)), what)
        except _Slow:
            pass
    return await in_thread(unpack, packet, what)


class _WithoutInit:
    """Pickles an error without calling its `__init__`, which often does not accept its `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> Any:
        return _error, (type(self._error), self._error.args, vars(self._error))


def _error(cls: type[BaseException], args: tuple[object, ...], state: Any) -> BaseException:
    error = cls.__new__(cls, *args)
    BaseException.__setattr__(error, "args", args)
    vars(error).update(state)
    return error


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def describe(error: BaseException) -> str:
    """Its first line names the error, and the traceback follows."""
    return f"{_summary(error)}\n\n{''.join(traceback.format_exception(error)).strip()}"


def pack_error(error: BaseException) -> Packet:
    """The description is pickled apart from the error, so that it arrives whatever happens."""

    def pickled(value: object) -> bytes:
        buffer: Any = io.BytesIO()
        _Pickler(buffer).dump(value)
        return bytes(buffer.getvalue())

    def faithful_pickle() -> bytes:
        with contextlib.suppress(Exception):
            if _summary(pickle.loads(data := pickled(error))) == _summary(error):
                return data
        return pickled(_WithoutInit(error))

    try:
        data = faithful_pickle()
    except Exception as why:
        data = pickled(RuntimeError(f"{_summary(error)} (this error cannot be pickled: {why})"))
    remote = "".join(traceback.format_exception(error)).strip()
    return pack((data, _summary(error), remote), "the error")


async def unpack_error(packet: Packet) -> BaseException:
    data, summary, remote = await unpack_without_blocking(packet, "the error")
    error: BaseException
    try:
        if len(data) > SMALL:
            error = await in_thread(unpack, data, "this error")
        else:
            error = await unpack_without_blocking(data, "this error")
    except Exception as why:
        error = RuntimeError(f"{summary} ({why})")
    # A frozen dataclass can be an error, and refuses the ordinary way of setting this.
    BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"in a replica:\n{remote}"))
    return error
