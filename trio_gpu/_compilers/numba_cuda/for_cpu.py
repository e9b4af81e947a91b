"""numba's kernels, compiled for the CPU device."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from ..._backends.cpu import native
from .. import axes, cache
from ..interface import Load
from ..writes import written_parameters
from .abi import Signature


def compile_kernel(backend: Any, dispatcher: Any, kinds: Sequence[Hashable]) -> Load:
    signature = Signature(dispatcher, kinds)
    facts: dict[str, Any] = {}

    def examine(modules: list[str], name: str) -> None:
        facts["written"] = signature.written_values(written_parameters(modules, name))
        facts["axes"] = axes.of_llvm(modules, name)

    entry = cache.entry(dispatcher, signature.argtypes, native.target_id())
    if entry is None:
        code = native.compile_kernel(dispatcher, signature.argtypes, examine)
    elif (saved := entry.read()) is not None:
        code = native.NativeKernel.from_bytes(saved)
    else:
        code = native.compile_kernel(dispatcher, signature.argtypes)
        entry.write(code.to_bytes())
    return lambda: signature.plan(dispatcher.__name__, backend.load(code), **facts)
