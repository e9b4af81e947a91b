"""numba's kernels, compiled and loaded for a GPU in separate steps.

`dispatcher.compile` does both at once. Compiling takes seconds and disturbs nobody, while loading
stops every launch in the process, so only the second may happen under the driver lock.
"""

from __future__ import annotations

import struct
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from cuda.bindings import driver as cu
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.dispatcher import _Kernel

from ..._backends.cuda import toolkit
from ..._backends.cuda.driver import OUT_OF_MEMORY, Context, no_memory
from ..._backends.cuda.functions import CudaFunction, of_kernel
from .. import axes, cache, ptx
from ..interface import Load
from ..parameters import Axes, ExceptionReport
from ..plan import LaunchPlan
from ..writes import written_parameters
from .abi import Signature

#: The module globals in which a debug=True kernel leaves its first exception.
_REPORT_FIELDS = ("errcode", "tidx", "tidy", "tidz", "ctaidx", "ctaidy", "ctaidz")
#: Keeps our modules loaded. numba unloads one when its last reference goes, and drops its own
#: references when its context is reset.
_modules: list[object] = []


def compile_kernel(backend: Any, dispatcher: Any, kinds: Sequence[Hashable]) -> Load:
    signature, name = Signature(dispatcher, kinds), dispatcher.__name__
    entry = cache.entry(dispatcher, signature.argtypes, backend.target)
    if entry is None:
        compiled = _compile(dispatcher, signature.argtypes)
        written = written_parameters(compiled.library.llvm_strs, compiled.entry_name)
        facts: dict[str, Any] = {"written": signature.written_values(written)}
        facts["axes"] = _axes(compiled)
        if not compiled.debug:
            facts["most_accesses"] = ptx.most_accesses(compiled.library.get_asm_str())
        return partial(_load_overload, backend.context, dispatcher, signature, compiled, facts)
    code = entry.read()
    if code is None:
        compiled = _compile(dispatcher, signature.argtypes)
        code = compiled.entry_name.encode() + b"\0" + bytes(compiled.library.get_cubin().code)
        entry.write(code)
    symbol, _, cubin = code.partition(b"\0")
    return lambda: _plan(name, backend.load_cubin(name, cubin, symbol.decode()), signature)


def _compile(dispatcher: Any, argtypes: tuple[Any, ...]) -> Any:
    with global_compiler_lock, toolkit.explaining_mismatch():
        compiled = dispatcher.overloads.get(argtypes)
        if compiled is None:
            compiled = dispatcher._cache.load_overload(argtypes, dispatcher.targetctx)
        # Code for one launch configuration is never shared with numba: it may be for another.
        if compiled is None or compiled.launch_config_sensitive:
            compiled = _Kernel(dispatcher.py_func, argtypes, **dispatcher.targetoptions)
            compiled.library.get_cubin()
            if not compiled.launch_config_sensitive:
                dispatcher._cache.save_overload(argtypes, compiled)
        # Cached code may be for another card. Compile it for ours now, or loading would do that
        # under the driver lock.
        compiled.library.get_cubin()
        return compiled


def _axes(compiled: Any) -> Axes:
    own = axes.of_llvm(compiled.library.llvm_strs, compiled.entry_name)
    return axes.combined([own, *map(axes.of_linked, compiled.library._linking_files)])


def _plan(name: str, function: CudaFunction, signature: Signature, **facts: Any) -> LaunchPlan:
    function.check_parameters(signature.parameters.places())
    return signature.plan(name, function, **facts)


def _load_overload(
    context: Context, dispatcher: Any, signature: Signature, compiled: Any, facts: dict[str, Any]
) -> LaunchPlan:
    """Load a user's kernel through numba, so that their launches by hand share its module."""
    name, argtypes = dispatcher.__name__, signature.argtypes
    shared = not compiled.launch_config_sensitive
    if shared:  # another thread may have compiled the same signature meanwhile
        compiled = dispatcher.overloads.get(argtypes, compiled)
    try:
        loaded, module = _load_module(compiled._codelibrary)
        compiled.bind()
    except Exception as error:
        _forget_module(compiled._codelibrary)
        context.check()
        if OUT_OF_MEMORY.name in str(error):
            raise no_memory(f"the code of {name}") from error
        raise
    function = of_kernel(context, name, cu.CUkernel(int(loaded.handle)), compiled.cooperative)
    _modules.append(module)
    report = None
    if compiled.debug:
        library = cu.CUlibrary(int(module.handle))
        symbols = [f"{loaded.name}__{field}__".encode() for field in _REPORT_FIELDS]
        fields = [int(context.call(cu.cuLibraryGetGlobal, library, s)[0]) for s in symbols]
        report = ExceptionReport(fields, partial(_read_report, compiled.call_helper))
    if shared and argtypes not in dispatcher.overloads:
        dispatcher.add_overload(compiled, argtypes)
    return _plan(name, function, signature, report=report, **facts)


def _load_module(library: Any) -> tuple[Any, Any]:
    """Its function, and the module itself: numba hands out only a weak proxy of that."""
    try:
        loaded = library.get_cufunc()
        return loaded, loaded.module.get_function.__self__
    except ReferenceError:  # it was launched by hand, and then numba's context was reset
        _forget_module(library)
        loaded = library.get_cufunc()
        return loaded, loaded.module.get_function.__self__


def _forget_module(library: Any) -> None:
    """Have the next load start afresh, since numba cannot load one code object twice."""
    # The old code object still has its handle. If that is unloaded, dropping it would do so again.
    _modules.extend(library._cubin_cache.values())
    library._cubin_cache.clear()
    library._cufunc_cache.clear()


def _read_report(call_helper: Any, report: bytes) -> BaseException | None:
    code, *place = struct.unpack("<7i", report)
    if not code:
        return None
    exception_type, args, location = call_helper.get_exception(code)
    error: BaseException = (exception_type or RuntimeError)(*args or ())
    where = "" if location is None else " in {}, {} line {}".format(*location)
    error.add_note(f"raised by thread {tuple(place[:3])} of block {tuple(place[3:])}{where}")
    return error
