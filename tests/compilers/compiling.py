"""Compiling a kernel as `for_cuda` does, on a machine that has only the toolkit."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
from numba.cuda import codegen, dispatcher
from support.ptx import HOPPER

from trio_gpu import NoGpuError
from trio_gpu._backends.cuda import toolkit
from trio_gpu._compilers.numba_cuda.abi import Signature
from trio_gpu._ops.binding import Call


def signature_for(kernel, *args):
    """NumPy arrays stand in for device arrays."""
    device = SimpleNamespace(kernels={}, gpu=0, info=SimpleNamespace(kind="cuda", index=0))
    known = Call(SimpleNamespace(device=device), kernel, args, True).kernel
    [descriptions] = known.forms
    return Signature(kernel, known.signature(descriptions))


@contextlib.contextmanager
def on_hopper():
    try:
        toolkit.version()
    except NoGpuError:
        pytest.skip("needs the CUDA toolkit")
    device = SimpleNamespace(compute_capability=HOPPER)
    with (
        mock.patch.object(dispatcher, "get_current_device", lambda: device),
        mock.patch.object(codegen.devices, "get_context", lambda: SimpleNamespace(device=device)),
    ):
        yield


def compile_kernel(kernel, signature):
    """Returns its LLVM modules, its symbol and its PTX."""
    with on_hopper():
        compiled = dispatcher._Kernel(kernel.py_func, signature.argtypes, **kernel.targetoptions)
        return compiled.library.llvm_strs, compiled.entry_name, compiled.library.get_asm_str()
