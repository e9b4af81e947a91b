"""Functions that are declared with a signature, where there is no GPU to compile them for.

``@cuda.jit(signature)`` compiles at once, and then forbids any other signature. The CPU device
compiles for itself, and needs to know only what was declared. So a note of that takes the place of
the compiled code.
"""

from __future__ import annotations

import functools
import math
import weakref
from types import CellType, FunctionType
from typing import Any, NoReturn

from numba.cuda import types, typing
from numba.cuda.core import sigutils, typeinfer
from numba.cuda.dispatcher import CUDADispatcher

from ..._backends.cpu import native

_compile_device = CUDADispatcher.compile_device


class Declaration:
    """Stands in for a compiled function, with just the attributes that a dispatcher reads."""

    objectmode = False
    entry_point = None

    def __init__(self, signature: Any) -> None:
        self.signature = signature

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a function that defer_signatures() kept from being compiled has no {name!r}: with "
            "no GPU, it runs only through trio_gpu's CPU device"
        )


class _KernelDeclaration(Declaration):
    def __init__(self, dispatcher: Any, signature: Any) -> None:
        super().__init__(signature)
        # The dispatcher's finalizer holds its overloads, so a strong reference would keep it alive.
        self._dispatcher = weakref.ref(dispatcher)

    def max_cooperative_grid_blocks(self, blockdim: Any, dynsmemsize: int = 0) -> int:
        """numba's way to choose a grid for ``cuda.cg``, answered for the CPU device. Slow."""
        threads = math.prod(blockdim) if isinstance(blockdim, tuple) else blockdim
        code = native.compile_kernel(self._dispatcher(), self.signature.args)
        return code.resident_blocks(threads, dynsmemsize)


def defer() -> None:
    CUDADispatcher.compile = _declare_kernel
    CUDADispatcher.compile_device = _declare_device_function


def _declare_kernel(dispatcher: Any, signature: Any) -> Any:
    argtypes, _ = sigutils.normalize_signature(signature)
    declaration = _KernelDeclaration(dispatcher, typing.signature(types.void, *argtypes))
    return declare(dispatcher, declaration)


def _declare_device_function(dispatcher: Any, args: Any, return_type: Any = None) -> Any:
    # A dispatcher is in this map only while its decorator runs. Any other caller is compiling a
    # kernel that calls this function, and needs its code.
    if typeinfer._temporary_dispatcher_map.get(dispatcher.py_func.__name__) is not dispatcher:
        return _compile_device(dispatcher, args, return_type)
    return declare(dispatcher, Declaration(typing.signature(return_type, *args)))


def declare(dispatcher: Any, declaration: Declaration) -> Any:
    if not dispatcher.overloads:
        dispatcher.py_func = _frozen(dispatcher)
    return dispatcher.overloads.setdefault(declaration.signature.args, declaration)


def _frozen(dispatcher: Any) -> Any:
    """Its function, with the globals and closure as they are now.

    numba compiles them in as constants. A kernel that is defined in a loop must not see the loop's
    last value just because we compile it later.
    """
    function = dispatcher.py_func

    def frozen_cell(cell: CellType) -> CellType:
        try:
            return CellType(cell.cell_contents)
        except ValueError:  # not yet assigned: the function's own name, if it is recursive
            return cell

    names = {function.__name__: dispatcher, **function.__globals__}
    closure = tuple(map(frozen_cell, function.__closure__ or ()))
    copy = FunctionType(function.__code__, names, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)
