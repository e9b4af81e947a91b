"""How numba-cuda types a kernel's arguments, and which parameters it makes of each.

An array becomes two null pointers, its size, its item size, its address, its shape and its strides.
A tuple becomes its items, a complex number its two parts, and a record its address.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterator, Sequence
from inspect import CO_VARARGS
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numba import cuda

from ..._arrays.dtypes import particulars
from ..._arrays.exports import numba_array_type, numba_item_type
from ..._arrays.layout import ArrayType
from ..._backends.interface import Function
from ..interface import Adapted, EnumOf, RecordOf, TupleOf
from ..parameters import Convert, Parameters, Part, half_bits, single
from ..plan import LaunchPlan


class _ArrayKind(NamedTuple):
    dtype: Any
    ndim: int
    order: str
    readonly: bool
    #: Records are read with wider loads if their dtype has `align=True`, which `==` ignores.
    particulars: Hashable


def kind_of(description: Any) -> Hashable:
    """Drop from a description what numba does not compile for: the alignment of strides."""
    cls = type(description)
    if cls is ArrayType:
        dtype, ndim = description.dtype, description.ndim
        key = particulars(dtype) if description.is_record else None
        return _ArrayKind(dtype, ndim, description.order, description.readonly, key)
    if cls is TupleOf:
        return TupleOf(description.cls, tuple(map(kind_of, description.items)))
    if cls is Adapted:
        return Adapted(description.how, kind_of(description.inner))
    kind: Hashable = description
    return kind


def numba_type(kind: Any) -> Any:
    if isinstance(kind, _ArrayKind):
        return numba_array_type(kind.dtype, kind.ndim, kind.order, kind.readonly)
    if isinstance(kind, RecordOf):
        return numba_item_type(kind.dtype)
    if isinstance(kind, TupleOf):
        return cuda.types.BaseTuple.from_types([numba_type(item) for item in kind.items], kind.cls)
    if isinstance(kind, Adapted):
        return kind.how[0]  # type: ignore[index]
    if isinstance(kind, EnumOf):
        return cuda.typing.typeof.typeof(next(iter(kind.cls)))  # type: ignore[call-overload]
    return numba_item_type(np.dtype(kind))


class Signature:
    """What numba would compile and launch for such arguments."""

    def __init__(self, dispatcher: Any, kinds: Sequence[Hashable]) -> None:
        given = tuple(numba_type(kind) for kind in kinds)
        check_count(dispatcher, len(given))
        self.argtypes = given if dispatcher._can_compile else _declared(dispatcher, given)
        values = leaves(kinds, self.argtypes)
        self.parameters = Parameters()
        #: For each value that is an address, the parameter that it becomes.
        self._pointers: dict[int, int] = {}
        for source, (kind, argtype) in enumerate(values):
            self._add_value(source, kind, argtype)

    def _add_pointer(self, source: int) -> None:
        self._pointers[source] = len(self.parameters)
        self.parameters.add("Q", source)

    def _add_value(self, source: int, kind: Any, argtype: Any) -> None:
        types = cuda.types
        if isinstance(argtype, types.Array):
            if not isinstance(kind, _ArrayKind) or kind.ndim != argtype.ndim:
                raise TypeError(
                    f"an extension's prepare_args returned a {numba_type(kind)} where it declared "
                    f"a {argtype}: return a value of the declared type"
                )
            self.parameters.add("Q", None)
            self.parameters.add("Q", None)
            self.parameters.add("q", source, part=Part.SIZE)
            self.parameters.add("q", source, part=Part.ITEMSIZE)
            self._add_pointer(source)
            self.parameters.add_axes(source, argtype.ndim)
        elif isinstance(argtype, types.Record | types.CPointer):
            self._add_pointer(source)
        else:
            for format, convert in scalar(cuda.types, argtype, exact=numba_type(kind) == argtype):
                self.parameters.add(format, source, convert)

    def plan(self, name: str, function: Function, **facts: Any) -> LaunchPlan:
        return LaunchPlan(name, function, self.parameters, **facts)

    def written_values(self, written: set[int] | None) -> set[int] | None:
        """Map the parameters that `writes.written_parameters` found to the call's values."""
        if written is None:
            return None
        count = len(self.parameters)
        return {source for source, index in self._pointers.items() if index - count in written}


def _declared(dispatcher: Any, given: tuple[Any, ...]) -> tuple[Any, ...]:
    """Choose among the signatures written in the kernel's decorator."""
    types, context = cuda.types, dispatcher.typingctx
    chosen = context.resolve_overload(dispatcher.py_func, dispatcher.nopython_signatures, given, {})
    if chosen is not None:
        return tuple(chosen.args)
    # An integer serves as a raw pointer, though numba's typing has no such conversion.
    for argtypes in dispatcher.signatures:
        if all(
            (isinstance(wanted, types.CPointer) and isinstance(got, types.Integer))
            or context.can_convert(got, wanted) is not None
            for got, wanted in zip(given, argtypes, strict=True)
        ):
            return tuple(argtypes)
    raise TypeError(
        f"{dispatcher.__name__} was declared for {dispatcher.signatures}, not for {given}"
    )


def check_count(dispatcher: Any, given: int) -> None:
    function = dispatcher.py_func
    named, takes_more = function.__code__.co_argcount, function.__code__.co_flags & CO_VARARGS
    if given < named or (given > named and not takes_more):
        wanted = f"at least {named}" if takes_more else named
        message = f"{dispatcher.__name__} takes {wanted} argument(s), but got {given}"
        if given < named and function.__defaults__:
            message += ": numba ignores a kernel's default values, so pass every argument"
        raise TypeError(message)


def leaves(kinds: Sequence[Any], argtypes: Sequence[Any]) -> list[tuple[Any, Any]]:
    """For each of a call's values: its kind, and the type that it is passed as."""
    return [leaf for pair in zip(kinds, argtypes, strict=True) for leaf in _leaves(*pair)]


def _leaves(kind: Any, argtype: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(kind, Adapted):
        yield from _leaves(kind.inner, kind.how[1])  # type: ignore[index]
    elif isinstance(kind, EnumOf):
        yield from _leaves(kind.value, getattr(argtype, "dtype", argtype))
    elif isinstance(kind, TupleOf):
        for item, item_type in zip(kind.items, argtype, strict=True):
            yield from _leaves(item, item_type)
    else:
        yield kind, argtype


def scalar(types: Any, argtype: Any, exact: bool) -> list[tuple[str, Convert | None]]:
    """The format of each of its parameters, and any conversion that the value needs for it.

    `types` is the module that `argtype` is from.
    """
    if isinstance(argtype, types.Integer):
        unsigned = {8: "B", 16: "H", 32: "I", 64: "Q"}[argtype.bitwidth]
        if exact:
            return [(unsigned.lower() if argtype.signed else unsigned, None)]
        return [(unsigned, lambda value: operator.index(value) % 2**argtype.bitwidth)]
    if isinstance(argtype, types.NPDatetime | types.NPTimedelta):
        return [("q", lambda value: value.view(np.int64))]
    if argtype == types.boolean:
        return [("?", None)]
    if argtype == types.float16:
        return [("H", half_bits)]
    if argtype == types.bfloat16:
        return [("H", lambda value: ml_dtypes.bfloat16(value).view(np.uint16))]
    if argtype == types.float32:
        return [("f", None if exact else single)]
    if argtype == types.float64:
        return [("d", None)]
    if argtype == types.complex64:
        return [("f", lambda value: single(value.real)), ("f", lambda value: single(value.imag))]
    if argtype == types.complex128:
        return [("d", lambda value: value.real), ("d", lambda value: value.imag)]
    raise TypeError(
        f"numba cannot pass a {argtype} to a kernel: pass an array, a number or a record"
    )
