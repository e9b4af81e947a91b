"""From the kinds of a call's arguments to numba's types, and from those to parameter bytes.

A *kind* is a hashable description of an argument that is far cheaper to make and look up than a
numba type. A scalar's kind is its class (a date's is its dtype); the others are defined here.
"""

from __future__ import annotations

import ctypes
import enum
import operator
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import cuda


class ArrayKind(NamedTuple):
    """Flattens to size, itemsize, address, shape and strides."""

    dtype: np.dtype[Any]
    ndim: int
    order: str
    readonly: bool


class RecordKind(NamedTuple):
    """Flattens to an address."""

    dtype: np.dtype[Any]


class TupleKind(NamedTuple):
    cls: type
    items: tuple[Hashable, ...]


class ExtendedKind(NamedTuple):
    """Compiled as one numba type, and turned into another by one of the kernel's extensions."""

    declared: Any
    passed: Any


def check_kernel(kernel: Any) -> None:
    if not isinstance(kernel, cuda.dispatcher.CUDADispatcher):
        raise TypeError(
            f"{kernel!r} is not a kernel: decorate the function with @numba.cuda.jit, and pass "
            "it without [grid, block]"
        )
    if kernel.targetoptions.get("device"):
        raise TypeError(f"{kernel.__name__} is a device function: call it from a kernel")


def unwrap_hint(value: Any) -> tuple[Any, bool] | None:
    """For `cuda.In`, `Out` and `InOut`: the array, and whether it is to be written back."""
    if isinstance(value, cuda.In | cuda.Out):
        return value.value, isinstance(value, cuda.Out)
    return None


def is_device_record(value: object) -> bool:
    return isinstance(value, cuda.cudadrv.devicearray.DeviceRecord)


def has_extensions(kernel: Any) -> bool:
    return bool(kernel.targetoptions.get("extensions"))


def apply_extensions(
    kernel: Any, value: Any, stream: Any, afterwards: list[Callable[[], object]]
) -> tuple[ExtendedKind, Any] | None:
    """What the kernel's `extensions` make of an argument, or None if they leave it alone."""
    declared = passed = kernel.typeof_pyval(value)
    result = value
    for extension in reversed(kernel.extensions):
        passed, result = extension.prepare_args(passed, result, stream=stream, retr=afterwards)
    if result is value and passed == declared:
        return None
    return ExtendedKind(declared, passed), result


def numba_type(kind: Any) -> Any:
    types = cuda.types
    if isinstance(kind, ArrayKind):
        return types.Array(_element(kind.dtype), kind.ndim, kind.order, readonly=kind.readonly)
    if isinstance(kind, RecordKind):
        return _element(kind.dtype)
    if isinstance(kind, TupleKind):
        return types.BaseTuple.from_types([numba_type(item) for item in kind.items], kind.cls)
    if isinstance(kind, ExtendedKind):
        return kind.declared
    if isinstance(kind, type) and issubclass(kind, enum.Enum):
        return cuda.typing.typeof.typeof(next(iter(kind)))
    return _element(np.dtype(kind))


def _element(dtype: np.dtype[Any]) -> Any:
    from numba.cuda.core.errors import NumbaError
    from numba.cuda.np.numpy_support import from_dtype

    try:
        return from_dtype(dtype)
    except (NumbaError, NotImplementedError):
        raise TypeError(f"numba kernels cannot take dtype {dtype}: convert it first") from None


class Signature(NamedTuple):
    argtypes: tuple[Any, ...]
    pack: Callable[..., bytes]


def resolve(kernel: Any, kinds: Sequence[Hashable]) -> Signature:
    """The signature that numba would launch for such arguments."""
    given = tuple(numba_type(kind) for kind in kinds)
    code = kernel.py_func.__code__
    variadic = code.co_flags & 0x04
    if len(given) != code.co_argcount and not variadic:
        raise TypeError(
            f"{kernel.__name__} takes {code.co_argcount} argument(s), but got {len(given)}"
        )
    argtypes = given if kernel._can_compile else _declared(kernel, given)
    passed = tuple(
        kind.passed if isinstance(kind, ExtendedKind) else argtype
        for kind, argtype in zip(kinds, argtypes, strict=True)
    )
    return Signature(argtypes, _packer(passed, exact=passed == given))


def _declared(kernel: Any, given: tuple[Any, ...]) -> tuple[Any, ...]:
    """Choose among the signatures written in the kernel's decorator."""
    types, context = cuda.types, kernel.typingctx
    chosen = context.resolve_overload(kernel.py_func, kernel.nopython_signatures, given, {})
    if chosen is not None:
        return tuple(chosen.args)
    # An integer serves as a raw pointer, though numba's typing has no such conversion.
    for argtypes in kernel.signatures:
        if all(
            (isinstance(wanted, types.CPointer) and isinstance(got, types.Integer))
            or context.can_convert(got, wanted) is not None
            for got, wanted in zip(given, argtypes, strict=True)
        ):
            return tuple(argtypes)
    raise TypeError(f"{kernel.__name__} was declared for {kernel.signatures}, not for {given}")


_Convert = Callable[[Any], tuple[Any, ...]]


def _single(value: Any) -> float:
    return ctypes.c_float(value).value


def _slots(argtype: Any, exact: bool) -> Iterator[tuple[str, _Convert | None]]:
    """For each flattened value of an argument: its format, and any conversion that it needs."""
    types = cuda.types
    if isinstance(argtype, types.Array):
        yield "16xq", None  # numba's meminfo and parent pointers are null
        yield "q", None
        yield "Q", None
        yield from [("q", None)] * (2 * argtype.ndim)
    elif isinstance(argtype, types.BaseTuple):
        for item in argtype:
            yield from _slots(item, exact)
    elif isinstance(argtype, types.EnumMember):
        yield from _slots(argtype.dtype, exact)
    elif isinstance(argtype, types.Record | types.CPointer):
        yield "Q", None
    elif isinstance(argtype, types.Integer):
        if exact:
            yield "q" if argtype.signed else "Q", None
        else:
            yield "Q", lambda value: (operator.index(value) % 2**64,)
    elif isinstance(argtype, types.NPDatetime | types.NPTimedelta):
        yield "q", lambda value: (value.view(np.int64),)
    elif argtype == types.boolean:
        yield "?7x", None
    elif argtype == types.float16:
        yield "Q", lambda value: (np.float16(value).view(np.uint16),)
    elif argtype == types.float32:
        yield "f4x", None if exact else lambda value: (_single(value),)
    elif argtype == types.float64:
        yield "d", None
    elif argtype == types.complex64:
        yield "f4xf4x", lambda value: (_single(value.real), _single(value.imag))
    elif argtype == types.complex128:
        yield "dd", lambda value: (value.real, value.imag)
    else:
        raise TypeError(f"numba cannot pass a {argtype} to a kernel")


def _packer(argtypes: Sequence[Any], exact: bool) -> Callable[..., bytes]:
    slots = [slot for argtype in argtypes for slot in _slots(argtype, exact)]
    pack = struct.Struct("<" + "".join(code for code, _ in slots)).pack
    conversions = [convert for _, convert in slots]
    if not any(conversions):
        return pack

    def convert_and_pack(*values: Any) -> bytes:
        converted: list[Any] = []
        for convert, value in zip(conversions, values, strict=True):
            converted += convert(value) if convert else (value,)
        return pack(*converted)

    return convert_and_pack
