"""CuPy's `RawKernel`.

We launch the function that CuPy itself has loaded, so a module's globals and its constant memory
are the same whoever launches it.
"""

# mypy: disable-error-code="import-untyped, import-not-found"

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cupy
from cupy._core import core, raw
from cupy.cuda import compiler

from .._core.device_state import DeviceState
from . import axes, ptx
from .c_abi import CKernel
from .interface import Kernel
from .parameters import Axes
from .releases import BY_HAND, ReleaseCheck

#: Ways to index that the source does not show: in a header, or through a copy of a whole position.
_DOUBT = re.compile(r'#\s*include\s*"|\b(?:thread|block)Idx\b(?!\s*\.)|_index\s*\(\s*\)')
_patching = threading.Lock()


def kernel_for(device: DeviceState, kernel: object) -> Kernel:
    if not isinstance(kernel, cupy.RawKernel):
        raise TypeError(
            f"CuPy's {type(kernel).__name__} is not a kernel that trio_gpu launches: pass a "
            f"`cupy.RawKernel` or a `RawModule`'s `get_function(name)`, or {BY_HAND}"
        )
    return RawKernel(device, kernel)


class RawKernel(CKernel):
    release_check = ReleaseCheck("cupy")

    def __init__(self, device: DeviceState, kernel: Any) -> None:
        super().__init__(device, kernel.name, "CuPy")
        self._kernel = kernel
        #: CuPy unloads a module when its last reference goes, and `compile()` drops the kernel's.
        self._function: Any = None

    def _compile_source(self) -> None:
        path = self._kernel.file_path
        if path is None:
            with stopping_before_the_load():
                self._function = self._kernel.kernel
            self._axes = self._axes or self._axes_of_source()
        elif path.endswith(".ptx"):
            self._axes = ptx.axes_of(Path(path).read_text("latin-1"), self.name)

    def _axes_of_source(self) -> Axes | None:
        """CuPy keeps only machine code. So if the source leaves a doubt, we compile it to PTX."""
        kernel, guess = self._kernel, axes.of_text(self._kernel.code)
        reads_both = "threadIdx" in kernel.code and "blockIdx" in kernel.code
        if guess.indexed <= {"x"} and reads_both and not _DOUBT.search(kernel.code):
            return guess
        backend: Any = self.device.backend
        major, minor = backend.compute_capability
        arch = min(10 * major + minor, int(compiler._get_max_compute_capability()))
        options = core.assemble_cupy_compiler_options(kernel.options)
        options += f"-arch=compute_{arch}", "--device-as-default-execution-space"
        is_template = bool(kernel.__getstate__()["name_expressions"])
        program = compiler._NVRTCProgram(kernel.code, name_expressions=[self.name] * is_template)
        try:
            code, symbols = program.compile(options)
        except compiler.CompileException:  # it is written for nvcc, or for Jitify
            return guess
        return ptx.axes_of(code.decode("latin-1"), symbols[self.name] if symbols else self.name)

    def _load_function(self) -> Any:
        backend: Any = self.device.backend
        self._function = self._kernel.kernel
        cooperative = bool(self._kernel.enable_cooperative_groups)
        return backend.load_function(self.name, self._function.ptr, cooperative)


class _Compiled(Exception):
    """The code is in CuPy's cache on disk."""


class _ModuleThatIsNotLoaded:
    def _set_mapping(self, mapping: object) -> None:
        self.mapping = mapping

    def load(self, cubin: bytes) -> None:
        raise _Compiled


@contextlib.contextmanager
def stopping_before_the_load() -> Iterator[None]:
    """Ends a compile on this thread at the point where CuPy would load its result.

    CuPy does both in one call. Compiling takes seconds and disturbs nobody, while loading needs the
    driver lock. Called again under that lock, CuPy finds the code in its cache and just loads it.
    """
    us = threading.get_ident()
    with _patching, contextlib.suppress(_Compiled):
        real, get_module = compiler.function, raw._get_raw_module

        def new_module() -> Any:
            return _ModuleThatIsNotLoaded() if threading.get_ident() == us else real.Module()

        def get_module_and_stop(*args: Any, **options: Any) -> Any:
            module = get_module(*args, **options)
            # If we get here, another kernel of this source has loaded the module already. Stop
            # anyway, because getting the function would load its code.
            if threading.get_ident() == us:
                raise _Compiled
            return module

        compiler.function = SimpleNamespace(**{**vars(real), "Module": new_module})
        raw._get_raw_module = get_module_and_stop
        try:
            yield
        finally:
            compiler.function, raw._get_raw_module = real, get_module
