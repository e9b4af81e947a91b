"""numba's kernels, compiled and loaded in separate steps.

`dispatcher.compile` does both at once. Compiling takes seconds and disturbs nobody, while loading
stops every launch in the process, so only the second may happen behind the gate.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from cuda.bindings import driver as cu
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.dispatcher import _Kernel

from .. import kernel_cache, signatures
from ..interface import Kernel
from . import ptx
from .driver import Context, DriverError

_ATTRIBUTE = cu.CUfunction_attribute
#: The module globals in which a debug=True kernel leaves its first exception.
_REPORT_FIELDS = ("errcode", "tidx", "tidy", "tidz", "ctaidx", "ctaidy", "ctaidz")


class CudaKernel(Kernel):
    function: Any
    cooperative = False
    #: The function's address, once the driver has accepted an ordinary launch of it. Only then may
    #: launches be buffered, since a refusal could no longer reach their callers.
    proven = 0

    def __init__(self, context: Context, name: str, pack: Callable[..., bytes]) -> None:
        self._context = context
        self.name = name
        self.pack = pack

    def _adopt(self, handle: Any) -> None:
        """Do now all that the driver would put off until the first launch."""
        call = self._context.call
        self.function = function = call(cu.cuKernelGetFunction, handle)
        call(cu.cuFuncLoad, function)

        def attribute(name: str) -> int:
            which = getattr(_ATTRIBUTE, f"CU_FUNC_ATTRIBUTE_{name}")
            return int(call(cu.cuFuncGetAttribute, which, function))

        self.max_threads = attribute("MAX_THREADS_PER_BLOCK")
        most = self._context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.max_shared_bytes = most - attribute("SHARED_SIZE_BYTES")
        dynamic = _ATTRIBUTE.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(cu.cuFuncSetAttribute, function, dynamic, self.max_shared_bytes)

        # A launch that needs more local memory than any before it waits for the whole GPU.
        stack, local = cu.CUlimit.CU_LIMIT_STACK_SIZE, attribute("LOCAL_SIZE_BYTES")
        if local > call(cu.cuCtxGetLimit, stack):
            try:
                call(cu.cuCtxSetLimit, stack, local)
            except DriverError as error:
                raise ValueError(
                    f"{self.name} needs {local} bytes of local memory a thread, more than the "
                    "device can give: use smaller local arrays"
                ) from error


class _CachedKernel(CudaKernel):
    """One of ours, from its entry name and cubin."""

    def __init__(self, context: Context, name: str, pack: Callable[..., bytes], code: bytes):
        super().__init__(context, name, pack)
        self._entry, _, self._cubin = code.partition(b"\0")

    def load(self) -> None:
        call = self._context.call
        library = call(cu.cuLibraryLoadData, self._cubin, [], [], 0, [], [], 0)
        self._adopt(call(cu.cuLibraryGetKernel, library, self._entry))


class DispatcherKernel(CudaKernel):
    """A user's, sharing its module with launches made by hand."""

    def __init__(
        self, context: Context, dispatcher: Any, signature: signatures.Signature, compiled: Any
    ) -> None:
        super().__init__(context, dispatcher.__name__, signature.pack)
        self._dispatcher, self._argtypes, self._compiled = dispatcher, signature.argtypes, compiled
        self.cooperative = compiled.cooperative
        if compiled.debug:
            self.report_size = 4 * len(_REPORT_FIELDS)
        else:
            self.most_accesses = ptx.most_accesses(compiled.library.get_asm_str())

    def load(self) -> None:
        # Another thread may have compiled the same signature meanwhile.
        self._compiled = compiled = self._dispatcher.overloads.get(self._argtypes, self._compiled)
        try:
            function = compiled._codelibrary.get_cufunc()
            compiled.bind()
        except Exception:
            self._context.check()
            raise
        self._adopt(cu.CUkernel(int(function.handle)))
        if self.report_size:
            library = cu.CUlibrary(int(function.module.handle))
            symbols = [f"{function.name}__{field}__".encode() for field in _REPORT_FIELDS]
            self.report_fields = [
                int(self._context.call(cu.cuLibraryGetGlobal, library, symbol)[0])
                for symbol in symbols
            ]
        if self._argtypes not in self._dispatcher.overloads:
            self._dispatcher.add_overload(compiled, self._argtypes)

    def read_report(self, report: bytes) -> BaseException | None:
        code, *place = struct.unpack("<7i", report)
        if not code:
            return None
        exception_type, args, location = self._compiled.call_helper.get_exception(code)
        error: BaseException = (exception_type or RuntimeError)(*args or ())
        where = "" if location is None else " in {}, {} line {}".format(*location)
        error.add_note(f"raised by thread {tuple(place[:3])} of block {tuple(place[3:])}{where}")
        return error


class ReportTurns:
    """Orders the launches of each debug=True kernel, on any streams: they share its globals."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.last_event: dict[int, Any] = {}


def compile_kernel(
    context: Context, dispatcher: Any, kinds: Sequence[Hashable], target: str
) -> CudaKernel:
    signature = signatures.resolve(dispatcher, kinds)
    entry = kernel_cache.entry(dispatcher, signature.argtypes, target)
    if entry is None:
        compiled = _compile(dispatcher, signature.argtypes)
        return DispatcherKernel(context, dispatcher, signature, compiled)
    code = entry.read()
    if code is None:
        compiled = _compile(dispatcher, signature.argtypes)
        code = compiled.entry_name.encode() + b"\0" + bytes(compiled.library.get_cubin().code)
        entry.write(code)
    return _CachedKernel(context, dispatcher.__name__, signature.pack, code)


def _compile(dispatcher: Any, argtypes: tuple[Any, ...]) -> Any:
    with global_compiler_lock:
        compiled = dispatcher.overloads.get(argtypes)
        if compiled is None:
            compiled = dispatcher._cache.load_overload(argtypes, dispatcher.targetctx)
        if compiled is None:
            compiled = _Kernel(dispatcher.py_func, argtypes, **dispatcher.targetoptions)
            compiled.library.get_cubin()
            dispatcher._cache.save_overload(argtypes, compiled)
        return compiled
