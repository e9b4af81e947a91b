"""A numba-cuda-mlir kernel as a numba-cuda one, which is what the CPU device compiles.

The two libraries have one language and mostly the same names. So a *twin* has the function's own
code, in a scope where each of the one library's objects is replaced by the other's.
"""

# mypy: disable-error-code="import-untyped, import-not-found"

from __future__ import annotations

import sys
from collections.abc import Iterator
from importlib import import_module
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from numba import cuda
from numba_cuda_mlir.descriptor import MLIRDispatcher

_PACKAGE = "numba_cuda_mlir"
#: The modules whose contents have counterparts, by the same names.
_MODULES = {
    f"{_PACKAGE}.cuda": "numba.cuda",
    f"{_PACKAGE}.types": "numba.cuda.types",
    f"{_PACKAGE}.numba_cuda.types": "numba.cuda.types",
    f"{_PACKAGE}.numba_cuda.random": "numba.cuda.random",
    **{f"{_PACKAGE}.cuda.{name}": f"numba.cuda.{name}" for name in ("libdevice", "fp16")},
}
#: In numba-cuda these are classes, and not modules.
_SPACES = "shared", "local", "const"
#: The options that both libraries have, and that change what a kernel does.
_OPTIONS = "debug", "opt", "device", "inline", "fastmath", "launch_bounds", "link"


class Twins:
    """Makes the twins of one kernel, and of the device functions that it calls."""

    def __init__(self) -> None:
        self._made: dict[Any, Any] = {}
        #: What the code may be using that has no counterpart. If so, it will not compile.
        self.missing: set[str] = set()

    def of_dispatcher(self, dispatcher: Any) -> Any:
        if dispatcher in self._made:
            return self._made[dispatcher]
        original = dispatcher.py_func
        scope: dict[str, Any] = {}
        code = original.__code__
        cells = tuple(CellType() for _ in code.co_freevars)
        function = FunctionType(code, scope, original.__name__, original.__defaults__, cells)
        function.__module__ = original.__module__
        options = {
            name: value for name in _OPTIONS if (value := dispatcher.targetoptions.get(name))
        }
        # It is noted first and its scope filled afterwards, since a function may call itself.
        twin = self._made[dispatcher] = cuda.jit(function, **{"opt": False} | options)
        names = set(_names_in(code))
        for name in (names | {"__name__"}) & original.__globals__.keys():
            scope[name] = self._of(original.__globals__[name], name, names)
        for name, cell, theirs in zip(
            code.co_freevars, cells, original.__closure__ or (), strict=True
        ):
            cell.cell_contents = self._of(theirs.cell_contents, name, names)
        return twin

    def _of(self, value: Any, name: str, names: set[str]) -> Any:
        """`names` are all that the code mentions, so they include the attributes that it reads."""
        if isinstance(value, ModuleType):
            return self._of_module(value, names)
        if not _is_theirs(value):
            return value
        if (counterpart := _counterpart(value)) is not None:
            return counterpart
        if isinstance(value, MLIRDispatcher) and not has_declared_types(value):
            return self.of_dispatcher(value)
        self.missing.add(name)
        return object()

    def _of_module(self, module: ModuleType, names: set[str]) -> Any:
        used = names & vars(module).keys()
        if (counterpart := _counterpart(module)) is not None:
            lacking = (name for name in used if not hasattr(counterpart, name))
            self.missing.update(f"{module.__name__}.{name}" for name in lacking)
            return counterpart
        if not any(_is_theirs(vars(module)[name]) for name in used):
            return module
        twin = ModuleType(module.__name__)
        for name in used:
            # Leaving the name out ends the search, should two modules import each other.
            setattr(twin, name, self._of(vars(module)[name], name, names - {name}))
        return twin


def has_declared_types(dispatcher: Any) -> bool:
    """Whether it declares its argument types. A twin would not convert its arguments to them."""
    annotations = dispatcher.py_func.__annotations__.values()
    return not dispatcher._can_compile or any(map(_is_theirs, annotations))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_theirs(value: Any) -> bool:
    own = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return any(str(name).startswith(_PACKAGE) for name in (own, type(value).__module__))


def _counterpart(value: Any) -> Any:
    for space in _SPACES:
        if value is sys.modules.get(f"{_PACKAGE}.cuda.{space}"):
            return getattr(cuda, space)
    for theirs, ours in _MODULES.items():
        if (module := sys.modules.get(theirs)) is None:
            continue
        if value is module:
            return import_module(ours)
        for name, candidate in list(vars(module).items()):
            if candidate is value and hasattr(import_module(ours), name):
                return getattr(import_module(ours), name)
    return None
