"""numba-cuda-mlir's `@cuda.jit` kernels.

An array becomes a memref: its address twice, an offset of 0, its shape, and its strides in items,
or in bytes if it is not aligned. A tuple becomes its items, and a record its address.
"""

# mypy: disable-error-code="import-untyped, import-not-found, attr-defined"

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import cuda
from numba_cuda_mlir.array_storage import ArrayStorageLayout, array_is_aligned
from numba_cuda_mlir.descriptor import MLIRDispatcher
from numba_cuda_mlir.lowering_utilities.type_conversions import to_numba_type
from numba_cuda_mlir.mlir_optimization import get_lto_ptx
from numba_cuda_mlir.numba_cuda import types
from numba_cuda_mlir.numba_cuda.core import errors
from numba_cuda_mlir.numba_cuda.core.compiler_lock import global_compiler_lock
from numba_cuda_mlir.numba_cuda.np.numpy_support import as_dtype, from_dtype
from numba_cuda_mlir.numba_cuda.typing.typeof import typeof
from numba_cuda_mlir.tools import resolve_gpu_target

from .._arrays.dtypes import stands_for
from .._arrays.exports import numba_item_type
from .._arrays.layout import ArrayType
from .._backends.records import LaunchConfig
from .._core.device_state import DeviceState
from . import axes, ptx
from .interface import Adapted, EnumOf, Kernel, Load, RecordOf, TupleOf
from .mlir_twins import Twins
from .numba_cuda import NumbaKernel, abi
from .parameters import Axes, ExceptionReport, Parameters
from .plan import LaunchPlan
from .releases import ReleaseCheck

_BY_HAND = "launch it by hand inside `gpu.run_sync`, where the default stream is waited for"
#: The global in which a kernel leaves its first exception, and the meanings of its values from 1.
_ERROR_CODE = "__numba_cuda_mlir_error_code"
_ERRORS = AssertionError, IndexError, ValueError, RuntimeError, ZeroDivisionError
_CARVEOUTS = {"default": -1, "maxl1": 0, "maxshared": 100}


def kernel_for(device: DeviceState, kernel: Any) -> Kernel:
    if not isinstance(kernel, MLIRDispatcher):
        raise TypeError(
            f"numba-cuda-mlir's {type(kernel).__name__} is not a kernel: pass the `@cuda.jit` "
            "function, without [grid, block]"
        )
    if kernel.targetoptions.get("device"):
        raise TypeError(f"{kernel.__name__} is a device function: call it from a kernel")
    return (MlirKernel if device.info.kind == "cuda" else MlirKernelOnCpu)(device, kernel)


class _ArrayKind(NamedTuple):
    #: As numba-cuda sees it.
    plain: Any
    aligned: bool


class MlirKernel(Kernel):
    release_check = ReleaseCheck("numba_cuda_mlir")

    def __init__(self, device: DeviceState, dispatcher: Any) -> None:
        super().__init__(device, dispatcher.__name__)
        self._dispatcher = dispatcher
        if dispatcher.extensions:
            raise self._unsupported("has extensions")
        self._forget_on_recompile(dispatcher)

    def _unsupported(self, what: str) -> NotImplementedError:
        return NotImplementedError(
            f"{self.name} {what}, and trio_gpu launches no such kernel of numba-cuda-mlir's: "
            + _BY_HAND
        )

    def is_device_record(self, argument: object) -> bool:
        return hasattr(argument, "__device_record__") or super().is_device_record(argument)

    def signature(self, descriptions: Sequence[Hashable]) -> Hashable:
        abi.check_count(self._dispatcher, len(descriptions))
        return tuple(map(_kind, descriptions))

    def check_signature(self, signature: Any) -> None:
        self._argtypes(signature)

    def _argtypes(self, kinds: Sequence[Any]) -> tuple[Any, ...]:
        """What its own launch would compile or choose, given its signatures and annotations."""
        dispatcher, given = self._dispatcher, tuple(map(_type, kinds))
        if dispatcher._can_compile:
            declared = inspect.signature(dispatcher.py_func).parameters.values()
            annotations = [each.annotation for each in declared if each.kind != each.VAR_POSITIONAL]
            candidates = [(*map(_annotated, annotations, given), *given[len(annotations) :])]
        else:
            candidates = list(dispatcher.overloads)
        if given in candidates:
            return given
        best, _ = dispatcher._resolve_overload(given, candidate_sig_args=candidates)
        if len(best) != 1:
            verdict = "none" if not best else "more than one"
            raise TypeError(
                f"{self.name} was declared for {candidates}, {verdict} of which fits {given}"
            )
        return tuple(best[0])

    def _compile(self, signature: Any, config: LaunchConfig | None) -> tuple[Load, bool]:
        argtypes = self._argtypes(signature)
        with global_compiler_lock:
            compiled = self._compile_for(argtypes)
        metadata = compiled.metadata
        if metadata.get("setup_callbacks") or metadata.get("teardown_callbacks"):
            raise self._unsupported("allocates memory, or links code that has callbacks")
        arguments = _Arguments(signature, argtypes)
        facts = ptx.facts(metadata.get("ptx"), arguments.parameters)
        facts["axes"] = _axes(compiled)
        return partial(self._load, arguments, metadata, facts), False

    def _compile_for(self, argtypes: tuple[Any, ...]) -> Any:
        """Compile for our card.

        A dispatcher sticks to its first card, so we may need a copy of it.
        """
        backend: Any = self.device.backend
        capability = backend.compute_capability
        dispatcher, options = self._dispatcher, self._dispatcher.targetoptions
        known = dispatcher.overloads.get(argtypes)
        # Its overloads also hold what it was compiled to as another kernel's device function.
        is_kernel = known is not None and known.metadata.get("cubin")
        if is_kernel and known.metadata["gpu_target"]["linker_cc"][:2] == capability:
            return known
        is_for_us = resolve_gpu_target(options)["cc"] == capability
        # To apply a carveout, its compiler would load the code without the driver lock.
        if known is not None or not is_for_us or options.get("shared_memory_carveout") is not None:
            target = {} if is_for_us else {"chip": None, "cc": None}
            options = options | target | {"shared_memory_carveout": None}
            dispatcher = MLIRDispatcher(dispatcher.py_func, options)
        code = dispatcher.py_func.__code__
        if code.co_flags & inspect.CO_VARARGS:
            named = code.co_argcount
            argtypes = *argtypes[:named], types.StarArgTuple.from_types(argtypes[named:])
        try:
            return dispatcher.compile(argtypes)
        except errors.ForceLiteralArg:
            raise self._unsupported("is compiled for the value of an argument") from None

    def _load(self, arguments: _Arguments, metadata: Any, facts: dict[str, Any]) -> LaunchPlan:
        backend: Any = self.device.backend
        options, cooperative = self._dispatcher.targetoptions, metadata.get("use_cooperative")
        cubin, entry = bytes(metadata["cubin"]), metadata["func_name"]
        function = backend.load_cubin(self.name, cubin, entry, bool(cooperative))
        function.check_parameters(arguments.parameters.places())
        if (carveout := options.get("shared_memory_carveout")) is not None:
            function.prefer_shared(_CARVEOUTS.get(str(carveout).lower(), carveout))
        report = None
        if options.get("debug") and (address := function.global_address(_ERROR_CODE)):
            report = ExceptionReport([address], _read_report)
        sized = metadata.get("has_runtime_sized_shared_memory")
        return LaunchPlan(
            self.name,
            function,
            arguments.parameters,
            report=report,
            configure=self._check_shared_bytes if sized else None,
            **facts,
        )

    def _check_shared_bytes(self, config: LaunchConfig) -> LaunchConfig:
        if not config.shared_bytes:
            raise ValueError(
                f"{self.name} has a shared array whose size is not a constant: give shared_bytes"
            )
        return config


class MlirKernelOnCpu(MlirKernel):
    def _compile(self, signature: Any, config: LaunchConfig | None) -> tuple[Load, bool]:
        kinds = tuple(map(_kind_for_numba, signature, self._argtypes(signature)))
        twins = Twins()
        twin = NumbaKernel(self.device, twins.of_dispatcher(self._dispatcher))
        try:
            return twin._compile(kinds, None)
        except Exception as error:
            if not twins.missing:
                raise
            raise NotImplementedError(
                f"{self.name} uses {', '.join(sorted(twins.missing))}, which the CPU device lacks: "
                "it compiles numba-cuda-mlir's kernels with numba-cuda, so it runs only what both "
                "libraries have, and no device function with declared types"
            ) from error


def _axes(compiled: Any) -> Axes | None:
    metadata = compiled.metadata
    code, linked = metadata.get("ptx"), metadata.get("linked_external_link_items") or ()
    module = metadata["mlir_module_optimized"]
    guess = axes.with_positions(axes.of_text(module), module)
    # With link-time optimization, getting PTX takes a second link, which fails for some kinds of
    # linked file.
    if not code and not linked and guess.indexed - {"x"}:
        code = get_lto_ptx(compiled)
    own = ptx.axes_of(code, metadata["func_name"]) if code else guess
    return own and axes.combined([own, *map(axes.of_linked, linked)])


def _kind(description: Any) -> Hashable:
    cls = type(description)
    if cls is ArrayType:
        aligned = array_is_aligned(description.dtype, 0, (description.stride_alignment,))
        return _ArrayKind(abi.kind_of(description), aligned)
    if cls is TupleOf:
        return TupleOf(description.cls, tuple(map(_kind, description.items)))
    kind: Hashable = description
    return kind


def _type(kind: Any) -> Any:
    if isinstance(kind, _ArrayKind):
        dtype, ndim, order, readonly, _ = kind.plain
        return types.Array(_item_type(dtype), ndim, order, readonly=readonly, aligned=kind.aligned)
    if isinstance(kind, TupleOf):
        return types.BaseTuple.from_types([_type(item) for item in kind.items], kind.cls)
    if isinstance(kind, EnumOf):
        return typeof(next(iter(kind.cls)))  # type: ignore[call-overload]
    return _item_type(kind.dtype if isinstance(kind, RecordOf) else np.dtype(kind))


def _item_type(dtype: np.dtype[Any]) -> Any:
    name = stands_for(dtype)
    if name is None:
        with contextlib.suppress(errors.NumbaError, NotImplementedError):
            return from_dtype(dtype)
    raise TypeError(f"numba kernels cannot take dtype {name or dtype}: convert it first")


def _annotated(annotation: Any, given: Any) -> Any:
    """An annotation that names no type of the compiler's is just a comment."""
    if isinstance(annotation, types.Type):
        return annotation
    if annotation is not inspect.Parameter.empty:
        with contextlib.suppress(TypeError, NotImplementedError):
            return to_numba_type(annotation)
    return given


def _kind_for_numba(kind: Any, argtype: Any) -> Hashable:
    if isinstance(kind, _ArrayKind):
        plain: Hashable = kind.plain
        return plain
    if isinstance(kind, TupleOf):
        return TupleOf(kind.cls, tuple(map(_kind_for_numba, kind.items, argtype)))
    if argtype == _type(kind):
        same: Hashable = kind
        return same
    is_pointer = isinstance(argtype, types.CPointer)
    declared = numba_item_type(as_dtype(argtype.dtype if is_pointer else argtype))
    declared = cuda.types.CPointer(declared) if is_pointer else declared
    return Adapted((declared, declared), kind)


class _Arguments:
    """The parameters that a call's values become."""

    def __init__(self, kinds: Sequence[Any], argtypes: Sequence[Any]) -> None:
        leaves = abi.leaves(kinds, argtypes)
        self.parameters = Parameters()
        add = self.parameters.add
        for source, (kind, argtype) in enumerate(leaves):
            if isinstance(argtype, types.Array):
                for part in (source, source, None):
                    add("Q", part)
                unit = ArrayStorageLayout(argtype).unit_bytes
                self.parameters.add_axes(source, argtype.ndim, unit)
            elif isinstance(argtype, types.Record | types.CPointer):
                add("Q", source)
            elif isinstance(argtype, types.Complex):
                dtype = as_dtype(argtype)
                add(f"{dtype.itemsize}s", source, partial(_bytes_as, dtype), dtype.alignment)
            else:
                [(format, convert)] = abi.scalar(types, argtype, exact=_type(kind) == argtype)
                add(format, source, convert)


def _bytes_as(dtype: np.dtype[Any], value: Any) -> bytes:
    data: bytes = dtype.type(value).tobytes()
    return data


def _read_report(report: bytes) -> BaseException | None:
    code = int.from_bytes(report, "little")
    if not code:
        return None
    # The library keeps only the kind of an exception, and not its message.
    return (_ERRORS[code - 1] if code <= len(_ERRORS) else RuntimeError)(f"error code {code}")
