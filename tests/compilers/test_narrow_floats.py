"""bfloat16 and float8 in the kernels that only a GPU runs, compiled for an H100."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from support.c_kernels import numbers
from support.hopper import launched

from .test_c_kernels import core_kernel

ONE = {"grid": 1, "block": 1}


async def test_a_c_kernel_gets_a_scalars_bits(hopper):
    out, args = await hopper.zeros(14, np.float64), list(numbers())
    args[1], args[2], args[4] = float8_e5m2(1.5), bfloat16(-3), float8_e4m3fn(0.25)
    launch = await launched(hopper, core_kernel(hopper, "every_scalar"), out, *args, **ONE)
    assert launch.parameters[1:] == [each.tobytes() for each in args]


async def test_triton_gets_pointers_to_them(hopper, monkeypatch):
    triton = pytest.importorskip("triton")

    def store(out, value):
        out.store(value)

    sources, real = [], triton.compile
    monkeypatch.setattr(triton, "compile", lambda *args: sources.append(args[0]) or real(*args))
    for dtype, name in (bfloat16, "*bf16"), (float8_e4m3fn, "*fp8e4nv"), (float8_e5m2, "*fp8e5"):
        x = await hopper.zeros(4, dtype)
        await launched(hopper, triton.jit(store), x, dtype(2), grid=1)
        assert list(sources[-1].signature.values()) == [name, "fp32"]
