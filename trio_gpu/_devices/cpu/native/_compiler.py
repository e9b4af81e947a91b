"""From a dispatcher to a `NativeKernel`."""

from __future__ import annotations

from typing import Any

from . import _frontend, _library, _llvm
from ._kernel import NativeKernel
from ._layout import ENTRY, MAX_THREADS
from ._refusals import refuse
from ._retarget import Retargeter, check_fuel_in_loops


def build(dispatcher: Any, argtypes: tuple[Any, ...]) -> NativeKernel:
    options = dispatcher.targetoptions
    if options.get("device"):
        raise TypeError(
            f"{dispatcher.py_func.__name__} is a device function: call it from a kernel, or"
            " remove device=True"
        )
    if options.get("link"):
        raise refuse("linked files (link=...)")
    debug = bool(options.get("debug"))

    lowered = _frontend.lower(dispatcher, argtypes)
    if lowered.library.referenced_objects:
        raise refuse("device arrays captured as globals (pass them as arguments)")
    kernel = lowered.library.get_function(lowered.fndesc.llvm_func_name)
    modules = _frontend.modules_of(lowered.library)

    retargeter = Retargeter(modules, lowered.target_context.target_data)
    sources = [retargeter.entry(kernel, debug=debug), *map(retargeter.module, modules)]
    sources.append(_library.source(retargeter.library_calls))
    optimized = _llvm.optimize(sources, exports={ENTRY, "check.fuel"})

    bounds = options.get("launch_bounds") or MAX_THREADS
    return NativeKernel(
        code=_llvm.emit(check_fuel_in_loops(optimized), exports={ENTRY}),
        scheduler=_llvm.scheduler_code(),
        parameter_count=len(kernel.args) - 1,
        static_shared_bytes=retargeter.static_shared_bytes,
        max_threads=min(bounds if isinstance(bounds, int) else bounds[0], MAX_THREADS),
        exceptions=lowered.call_helper.get_exception if debug else None,
    )
