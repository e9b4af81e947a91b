"""As `numba_cuda.declared`, for numba-cuda-mlir, which also takes annotations for a signature.

We never import that library ourselves. If the user has not imported it yet, we patch it when they
do.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from .numba_cuda.declared import Declaration, declare

_DISPATCHERS = "numba_cuda_mlir.descriptor"
_ITS_NUMBA = "numba_cuda_mlir.numba_cuda"


def defer() -> None:
    if _DISPATCHERS in sys.modules:
        _defer_in(sys.modules[_DISPATCHERS])
    elif _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, _: Any = None, /) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _DISPATCHERS else None
        if spec is not None:
            spec.loader = _Loader(name, str(spec.origin))
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _defer_in(module)


def _defer_in(module: ModuleType) -> None:
    compile_now = module.MLIRDispatcher.compile

    def compile_later(dispatcher: Any, sig: Any, *args: Any, **kwargs: Any) -> Any:
        # A dispatcher is in this map only while its decorator runs. Any other caller really needs
        # the machine code.
        being_defined = sys.modules[f"{_ITS_NUMBA}.core.typeinfer"]._temporary_dispatcher_map
        if being_defined.get(dispatcher.py_func.__name__) is not dispatcher:
            return compile_now(dispatcher, sig, *args, **kwargs)
        signature = sys.modules[f"{_ITS_NUMBA}.typing"].signature(None, *sig)
        return declare(dispatcher, Declaration(signature))

    module.MLIRDispatcher.compile = compile_later
