"""The DLPack structures, as far as we read and write them.

cuda.core's `StridedMemoryView` reads them about as fast. But it neither asks for no copy nor says
when it got one, and a kernel's writes to a copy would be lost.
"""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any

import numpy as np

from .dtypes import NARROW_FLOATS, stand_in

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
#: The version whose structures these are. Only another major version may change them.
VERSION = 1, 1
_READ_ONLY, _IS_COPIED = 1, 2
_LETTERS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def dtype(self) -> np.dtype[Any]:
        itemsize = self.bits * self.lanes // 8
        if self.lanes == 1:
            if self.code in NARROW_FLOATS and NARROW_FLOATS[self.code].itemsize == itemsize:
                return NARROW_FLOATS[self.code]
            with contextlib.suppress(KeyError, TypeError):
                return np.dtype(f"{_LETTERS[self.code]}{itemsize}")
        return stand_in(f"DLPack type {self.code, self.bits, self.lanes}", itemsize)


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def code_of_extension(dtype: np.dtype[Any]) -> int:
    """The type code of a dtype that NumPy cannot export itself."""
    for code, known in NARROW_FLOATS.items():
        if dtype == known:
            return code
    # DLPack packs items that are smaller than a byte, and NumPy gives each a byte of its own.
    raise BufferError(
        f"an array of {dtype} cannot be exported by DLPack: export its bits, with "
        f"`.view(np.uint{8 * dtype.itemsize})`"
    )


def open_capsule(capsule: object) -> tuple[Tensor, bool]:
    """Return a capsule's tensor, and whether it is read-only or a copy that would lose writes.

    The capsule still owns the memory.
    """
    name = _name(capsule)
    address = _pointer(capsule, name)
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(address)
        if managed.version[0] != VERSION[0]:
            raise BufferError(
                f"this array's library gave DLPack version {managed.version[0]}, and trio_gpu "
                f"reads only version {VERSION[0]}: convert it with PyTorch or CuPy first"
            )
        return managed.tensor, bool(managed.flags & (_READ_ONLY | _IS_COPIED))
    return Tensor.from_address(address), False
