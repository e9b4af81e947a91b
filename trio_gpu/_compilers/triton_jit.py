"""Triton's `@triton.jit` kernels.

Triton compiles a kernel for the *specialization* of each value: its type, whether an integer is 1
or a multiple of 16, whether an address is a multiple of 16, and all of a `constexpr`. Those of a
call are its variant. We work them out ourselves, because Triton's code for that imports PyTorch.

The parameters are the values that are not constants, and then two pointers to scratch memory.
"""

# mypy: disable-error-code="import-untyped, import-not-found"

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import fields
from functools import partial
from inspect import Parameter
from operator import call
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import triton
from triton._utils import type_canonicalisation_dict
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDAOptions
from triton.compiler import ASTSource
from triton.language import constexpr
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITCallable, JITFunction

from .._arrays.dtypes import NARROW_FLOAT_TYPES, stands_for
from .._arrays.layout import ArrayType
from .._backends.records import LaunchConfig
from .._core.device_state import DeviceState
from . import ptx
from .interface import Depends, EnumOf, Kernel, Load, TupleOf, Variant, require_gpu
from .parameters import Convert, Parameters, half_bits, single
from .plan import LaunchPlan
from .releases import BY_HAND, ReleaseCheck

_WARP = 32
_CONSTEXPR = "constexpr"
#: The columns of tensor memory that Triton's launch allows, and the cards that have more.
_TENSOR_COLUMNS, _MORE_TENSOR_COLUMNS = 512, {107: 576}
#: We ignore `launch_pdl`. That is safe, and only forgoes an overlap with the previous kernel.
_KNOWN_LAUNCH_OPTIONS = {"launch_cooperative_grid", "launch_pdl"}
#: In Triton's IR, the shape of a tile of addresses.
_TILE = re.compile(r"tensor<([\dx]+)x!tt\.ptr")
_FLOATS = float, np.floating, *NARROW_FLOAT_TYPES
_INTEGERS = dict(
    zip(["i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"], "bhiqBHIQ", strict=True)
)
#: The format of each other scalar type, and its conversion. Triton's launch truncates a bfloat16.
_SCALARS: dict[str, tuple[str, Convert | None]] = {
    "u1": ("?", None),
    "fp16": ("H", half_bits),
    "bf16": ("H", lambda value: np.float32(single(value)).view(np.uint32) >> 16),
    "fp32": ("f", single),
    "fp64": ("d", None),
}

#: A type as Triton spells it, and "D" if 16 divides the value. Or "constexpr", and the value.
_Specialization = tuple[str, Any]
#: Gives the specialization of a scalar, or of an array's address.
_Rule = Callable[[Any], _Specialization]


def kernel_for(device: DeviceState, kernel: Any) -> Kernel:
    if isinstance(kernel, JITFunction):
        return TritonKernel(device, kernel, None)
    if isinstance(kernel, Autotuner) and isinstance(kernel.fn, JITFunction):
        if len(kernel.configs) == 1 and not kernel.configs[0].pre_hook:
            return TritonKernel(device, kernel.fn, kernel)
        raise TypeError(
            f"{kernel.fn.__name__} is autotuned, which takes timed launches and hooks of Triton's "
            "own. Launch it once inside `gpu.run_sync`, and from then on pass "
            "`triton.autotune([kernel.best_config], key=[])(kernel.fn)`, if that has no pre_hook"
        )
    raise TypeError(
        f"Triton's {type(kernel).__name__} is not a kernel that trio_gpu launches: pass the "
        "`@triton.jit` function itself, which is a wrapper's `.fn`, with all its arguments and "
        f"with TRITON_INTERPRET unset, or {BY_HAND}"
    )


class _Pointer(NamedTuple):
    """The kind of an array. That of a scalar is its class."""

    item: str


class TritonKernel(Kernel):
    release_check = ReleaseCheck("triton")
    takes_objects = True

    def __init__(self, device: DeviceState, function: Any, tuner: Any) -> None:
        """A `tuner`'s one config has the compiler's options, and values for some arguments."""
        require_gpu(device, function.__name__, "Triton")
        super().__init__(device, function.__name__)
        self._function, self._tuner = function, tuner
        config = triton.Config({}) if tuner is None else tuner.configs[0]
        self._options, self._configured = config.all_kwargs(), _settings_of([config])
        self._keywords = {
            parameter.name: self._options.pop(parameter.name)
            for parameter in function.params
            if parameter.name in self._options
        }
        #: The parameters for which a call gives arguments, in order.
        self._positional = [each for each in function.params if each.name not in self._keywords]
        #: How many of those come before `*args`, if it has that.
        self._before_star = next(
            (
                place
                for place, each in enumerate(self._positional)
                if function.signature.parameters[each.name].kind is Parameter.VAR_POSITIONAL
            ),
            None,
        )
        self.default_block = _WARP * config.num_warps
        if unknown := self._options.keys() - {each.name for each in fields(CUDAOptions)}:
            raise TypeError(
                f"the Config sets {', '.join(sorted(unknown))}, which is neither an argument of "
                f"{self.name} nor an option of Triton's compiler"
            )
        self._check_unchanged()
        if config.num_ctas != 1:
            raise self._unsupported("runs in clusters")

    def _unsupported(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{self.name} {what}, which trio_gpu cannot do: {BY_HAND}")

    def signature(self, descriptions: Sequence[Hashable]) -> Hashable:
        if (named := self._before_star) is not None and len(descriptions) >= named:
            descriptions = *descriptions[:named], TupleOf(tuple, tuple(descriptions[named:]))
        self._left_out(len(descriptions))
        return tuple(map(self._kind, descriptions))

    def _left_out(self, given: int) -> dict[str, Any]:
        """The values of the arguments that a call does not give, by name."""
        most, rest = len(self._positional), self._positional[given:]
        if given > most or not all(each.has_default for each in rest):
            names = ", ".join(each.name for each in self._positional)
            raise TypeError(
                f"{self.name} takes {most} argument(s), but got {given}: pass {names} by position"
            )
        return self._keywords | {each.name: each.default for each in rest}

    def _kind(self, description: Any) -> Hashable:
        cls = type(description)
        if cls is ArrayType:
            name = stands_for(description.dtype) or description.dtype.name
            if name not in type_canonicalisation_dict:
                raise TypeError(f"Triton kernels cannot take dtype {name}: convert it first")
            return _Pointer(type_canonicalisation_dict[name])
        if cls is TupleOf:
            return TupleOf(description.cls, tuple(map(self._kind, description.items)))
        if cls is EnumOf or isinstance(description, type):
            kind: Hashable = description
            return kind
        raise TypeError("Triton kernels take no records, dates or times: pass arrays and numbers")

    def variant(self, signature: Any) -> Variant:
        pairs = zip(self._positional, signature, strict=False)
        rules = [rule for parameter, kind in pairs for rule in self._rules(parameter, kind)]
        function, is_tuned, knobs = self._function, self._tuner is not None, triton.knobs.runtime
        debug = self._options.get("debug", function.debug)

        def variant(values: Sequence[Any]) -> Hashable:
            if function.used_global_vals or function.pre_run_hooks or is_tuned:
                self._check_unchanged()
            return debug or knobs.debug, tuple(map(call, rules, values))

        return variant

    def _check_unchanged(self) -> None:
        """Raise if a hook, a global or the config has changed, as Triton's own launch checks."""
        if self._function.pre_run_hooks:
            raise self._unsupported("has pre-run hooks")
        for (name, _), (value, scope) in self._function.used_global_vals.items():
            if _identity(scope.get(name)) != _identity(value):
                raise RuntimeError(
                    f"{self.name} was compiled for the global {name} = {value}, which has changed "
                    "since: pass it as a `tl.constexpr` argument instead"
                )
        if self._tuner is not None and _settings_of(self._tuner.configs) != self._configured:
            raise RuntimeError(
                f"the configs of {self.name} have changed since its first launch: make a new "
                "`triton.autotune([config], key=[])(kernel.fn)` instead"
            )

    def _rules(self, parameter: Any, kind: Any, nested: bool = False) -> Iterator[_Rule]:
        """Yield a rule for each of an argument's values.

        A parameter's options and annotation do not apply to the items of a tuple.
        """
        annotation = "" if nested else parameter.annotation_type
        if type(kind) is TupleOf and not annotation:
            for item in kind.items:
                yield from self._rules(parameter, item, nested=True)
            return
        if type(kind) is EnumOf:
            yield from self._rules(parameter, kind.value, nested)
            return
        specialize = nested or not parameter.do_not_specialize
        align = nested or (specialize and not parameter.do_not_specialize_on_alignment)
        if parameter.is_constexpr:
            rule = _constant_rule(kind)
        elif type(kind) is _Pointer:
            own = ("*k" if parameter.is_const and not nested else "*") + kind.item
            pointer = annotation or own
            rule = partial(_multiple, pointer, align) if pointer[0] == "*" else None
        elif annotation:
            rule = _annotated_rule(annotation, kind, align)
        else:
            rule = _inferred_rule(kind, specialize, align)
        if rule is None:
            given = "an array" if type(kind) is _Pointer else f"a {_class_of(kind).__name__}"
            wanted = parameter.annotation or "an array, an int, a float, a bool or None"
            raise TypeError(
                f"argument {parameter.name} of {self.name} cannot be {given}: it takes {wanted}"
            )
        yield rule

    def depends_on(self, signature: Hashable) -> Depends:
        """The block is the number of warps that it is compiled for."""
        return Depends.ON_BLOCK

    def check_request(self, config: LaunchConfig) -> None:
        if config.block not in [(_WARP << power, 1, 1) for power in range(6)]:
            raise ValueError(
                "the block of a Triton kernel is 32 times its num_warps, so a power of two from 32 "
                f"to 1024, not {config.block}: leave it out, and pass sizes as `constexpr`s"
            )
        if config.shared_bytes:
            raise ValueError("Triton works out a kernel's shared memory: leave shared_bytes out")

    def _compile(self, signature: Any, config: LaunchConfig | None) -> tuple[Load, bool]:
        assert config is not None
        function, (kinds, (debug, variant)) = self._function, signature
        source, given = _Source(function, variant), iter(kinds)
        left_out = self._left_out(len(kinds))
        for parameter in function.params:
            if parameter.name in left_out:
                value = left_out[parameter.name]
                (rule,) = self._rules(parameter, type(value))
                source.add_default(parameter, value, rule(value))
            else:
                source.add_given(parameter, next(given))
        backend: Any = self.device.backend
        major, minor = backend.compute_capability
        options = self._options | {"num_warps": config.block[0] // _WARP, "debug": bool(debug)}
        compiled = triton.compile(
            source.finish(), GPUTarget("cuda", 10 * major + minor, _WARP), options
        )
        metadata, code = compiled.metadata, compiled.asm.get("ptx")
        self._check_launch(metadata, code)
        facts = ptx.facts(code, source.parameters)
        facts["axes"] = ptx.axes_of(code, metadata.name) if code else None
        # A kernel that reads the number of programs can loop over any number of items.
        if (ir := compiled.asm.get("ttir")) and "tt.get_num_programs" not in ir:
            tiles = (math.prod(map(int, shape.split("x"))) for shape in _TILE.findall(ir))
            facts["items_per_block"] = max(tiles, default=1)
        return partial(self._load, source, compiled.asm["cubin"], metadata, facts), True

    def _check_launch(self, metadata: Any, code: str | None) -> None:
        """Refuse a kernel that needs launch features we lack, including those of later releases."""
        demands = {name for name, value in metadata._asdict().items() if value}
        if any(name.endswith("scratch_size") for name in demands):
            raise self._unsupported("needs scratch memory, for a tensor descriptor or a profile")
        if metadata.num_ctas != 1 or math.prod(getattr(metadata, "cluster_dims", ())) != 1:
            raise self._unsupported("runs in clusters")
        launch_options = {name for name in demands if name.startswith("launch_")}
        if unknown := sorted(launch_options - _KNOWN_LAUNCH_OPTIONS):
            raise self.release_check.refusal(f"launches it with {', '.join(unknown)}")
        # Check that the last two parameters are still the scratch pointers. Their sizes cannot tell
        # them from arrays. But this kernel has no scratch memory, so it never reads them, unless it
        # passes them to a function that it calls.
        is_simple = code and not re.search(r"\bcall(?:\.uni)?\s", code)
        if code and is_simple and any(ptx.reads_parameter(code, index) for index in (-2, -1)):
            raise self.release_check.refusal(
                "does not end its parameters with two scratch pointers"
            )

    def _load(
        self, source: _Source, cubin: bytes, metadata: Any, facts: dict[str, Any]
    ) -> LaunchPlan:
        backend: Any = self.device.backend
        cooperative = bool(metadata.launch_cooperative_grid)
        function = backend.load_cubin(self.name, cubin, metadata.name, cooperative)
        function.check_parameters(source.parameters.places())
        # Specialized warps come on top of those that were asked for.
        block, shared_bytes = (_WARP * metadata.num_warps, 1, 1), metadata.shared
        columns = metadata.tmem_size or 0
        most_columns = _MORE_TENSOR_COLUMNS.get(metadata.target.arch, _TENSOR_COLUMNS)

        def configure(config: LaunchConfig) -> LaunchConfig:
            if columns > most_columns:
                raise ValueError(
                    f"{self.name} needs {columns} columns of tensor memory, and this GPU has "
                    f"{most_columns}: use smaller tiles, or fewer accumulators"
                )
            if block[0] > function.max_threads:
                raise ValueError(
                    f"{self.name} needs {block[0]} threads a block, and this GPU has registers for "
                    f"{function.max_threads} of them: use a smaller `block`, or set `maxnreg`"
                )
            if shared_bytes > function.max_shared_bytes:
                raise ValueError(
                    f"{self.name} needs {shared_bytes} bytes of shared memory, and this GPU has "
                    f"{function.max_shared_bytes}: use smaller tiles, or fewer stages"
                )
            return LaunchConfig(config.grid, block, shared_bytes)

        return LaunchPlan(
            self.name,
            function,
            source.parameters,
            configure=configure,
            is_configured_once=True,
            **facts,
        )


def _settings_of(configs: Sequence[Any]) -> list[Any]:
    return [(each.pre_hook, _identity((*each.all_kwargs().items(),))) for each in configs]


def _class_of(kind: Any) -> type:
    cls: type = kind if isinstance(kind, type) else kind.cls
    return cls


def _multiple(type_name: str, align: bool, number: Any) -> _Specialization:
    return type_name, "D" if align and number % 16 == 0 else ""


def _integer(specialize: bool, align: bool, number: Any) -> _Specialization:
    if number == 1 and specialize:
        return _CONSTEXPR, 1
    type_name = "i32" if -(2**31) <= number < 2**31 else "i64" if number < 2**63 else "u64"
    return type_name, "D" if align and number % 16 == 0 else ""


def _declared_integer(type_name: str, align: bool, number: Any) -> _Specialization:
    try:
        struct.pack("<" + _INTEGERS.get(type_name, "Q"), number)
    except struct.error:
        raise ValueError(f"{number} does not fit an argument of type {type_name}") from None
    return _multiple(type_name, align, number)


def _half(number: Any) -> _Specialization:
    try:
        struct.pack("<e", number)
    except (OverflowError, struct.error):
        raise ValueError(f"{number} does not fit an argument of type fp16") from None
    return "fp16", ""


def _inferred_rule(cls: type, specialize: bool, align: bool) -> _Rule | None:
    if issubclass(cls, bool | np.bool_):
        return lambda value: ("u1", "")
    if issubclass(cls, int | np.integer):
        return partial(_integer, specialize, align)
    if issubclass(cls, _FLOATS):
        return lambda value: ("fp32", "")
    return _constant_rule(cls) if issubclass(cls, (NoneType, constexpr, JITCallable)) else None


def _annotated_rule(annotation: str, kind: Any, align: bool) -> _Rule | None:
    cls, is_pointer = _class_of(kind), annotation[0] == "*"
    if (is_pointer or annotation in _INTEGERS) and issubclass(cls, int | np.integer):
        return partial(_declared_integer, annotation, align and cls is not bool)
    is_number = issubclass(cls, (int, np.integer, np.bool_, *_FLOATS))
    if annotation == "fp16" and is_number:
        return _half
    if (annotation in _SCALARS and is_number) or (is_pointer and cls is NoneType):
        return lambda value: (annotation, "")
    return None


def _constant_rule(kind: Any) -> _Rule | None:
    if kind in (int, bool, str, NoneType):
        return lambda value: (_CONSTEXPR, value)
    return None if type(kind) is _Pointer else lambda value: (_CONSTEXPR, _Constant(value))


class _Constant:
    """A constexpr that equals another only if both compile to the same code.

    0.0 and -0.0 do not, and nor do 1 and True.
    """

    def __init__(self, value: Any) -> None:
        self.value = value.item() if isinstance(value, np.generic) else value
        self._identity = _identity(self.value)
        try:
            self._hash = hash(self._identity)
        except TypeError:
            raise TypeError(
                f"a constexpr must be hashable, and a {type(value).__name__} is not"
            ) from None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is _Constant and self._identity == other._identity


def _identity(value: Any) -> tuple[Any, ...]:
    if isinstance(value, constexpr):
        return constexpr, _identity(value.value)
    if isinstance(value, tuple):
        return type(value), *map(_identity, value)
    if isinstance(value, float):
        return type(value), value.hex()
    # Other objects may hold such numbers too, and then they are equal but print differently.
    cls: Any = type(value)
    has_parts = not isinstance(value, int | str) and cls.__repr__ is not object.__repr__
    return cls, value, repr(value) if has_parts else None


def _tuple(cls: Any, items: list[Any]) -> Any:
    return cls(*items) if hasattr(cls, "_fields") else tuple(items)


class _Source:
    """Builds the source that Triton compiles for one variant, and the layout of its parameters."""

    def __init__(self, function: Any, variant: Sequence[Any]) -> None:
        self._function = function
        self._types: dict[str, Any] = {}
        #: Both are keyed by a path: an argument's number, and then indices into its tuples.
        self._constants: dict[tuple[int, ...], Any] = {}
        self._attributes: dict[tuple[int, ...], Any] = {}
        self.parameters = Parameters()
        self._unread = enumerate(variant)

    def add_given(self, parameter: Any, kind: Any) -> None:
        if parameter.is_constexpr:
            self._constants[(parameter.num,)] = self._read_constant(kind)
            self._types[parameter.name] = _CONSTEXPR
        else:
            self._types[parameter.name] = self._read((parameter.num,), kind)

    def _read_constant(self, kind: Any) -> Any:
        if type(kind) is TupleOf:
            return _tuple(kind.cls, [self._read_constant(item) for item in kind.items])
        if type(kind) is EnumOf:
            return kind.cls(self._read_constant(kind.value))
        _, (_, value) = next(self._unread)
        return value.value if type(value) is _Constant else value

    def _read(self, path: tuple[int, ...], kind: Any) -> Any:
        if type(kind) is TupleOf:
            items = [self._read((*path, place), item) for place, item in enumerate(kind.items)]
            return _tuple(kind.cls, items)
        if type(kind) is EnumOf:
            return self._read(path, kind.value)
        source, specialization = next(self._unread)
        if passed := self._declare(path, specialization):
            self.parameters.add(passed[0], None if kind is NoneType else source, passed[1])
        return specialization[0]

    def add_default(self, parameter: Any, value: Any, specialization: _Specialization) -> None:
        self._types[parameter.name] = specialization[0]
        if passed := self._declare((parameter.num,), specialization):
            format, convert = passed
            self.parameters.add(format, None, constant=convert(value) if convert else value)

    def _declare(
        self, path: tuple[int, ...], specialization: _Specialization
    ) -> tuple[str, Convert | None] | None:
        """Returns the format and the conversion of its parameter, if it has one."""
        type_name, detail = specialization
        if type_name == _CONSTEXPR:
            self._constants[path] = detail.value if type(detail) is _Constant else detail
            return None
        if type_name in _SCALARS:
            return _SCALARS[type_name]
        self._attributes[path] = [["tt.divisibility", 16]] if detail else []
        return _INTEGERS.get(type_name, "Q"), None

    def finish(self) -> Any:
        self.parameters.add("Q", None)
        self.parameters.add("Q", None)
        source = self._function, self._types, self._constants, self._attributes
        if self._function.is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource

            return GluonASTSource(*source)
        return ASTSource(*source)
