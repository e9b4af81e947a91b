"""bfloat16 and float8 are dtypes like any other, and what is narrower is never misread."""

import hashlib

import ml_dtypes
import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from numba import cuda
from support.kernels import add, copy

from trio_gpu import crypto

IN_PYTORCH = [
    "bfloat16",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
]
EVERY = [*IN_PYTORCH, "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"]
#: Each of those dtypes holds these exactly.
VALUES = [0.5, 1, 2, 8]


def floats(array):
    return array.astype(np.float32).tolist()


def set_first(array, value):
    array[0] = value


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("name", EVERY)
async def test_they_go_up_and_down_and_through_dlpack(gpu, name):
    data = np.array(VALUES, name)
    x = await gpu.to_device(data)
    for result in (
        await gpu.to_host(x),
        await gpu.to_host(x, out=np.empty(8, name)[::2]),
        await gpu.to_host(x, out=await gpu.pinned_empty(4, name)),
        await gpu.to_host(OnlyDlpack(x)),
        await gpu.to_host(await gpu.to_device(x, out=await gpu.empty(4, name))),
        await gpu.to_host((await gpu.to_device(data.tobytes())).view(name)),
    ):
        assert (result.dtype, floats(result)) == (data.dtype, VALUES)
    assert (await gpu.to_host(await gpu.zeros(4, name))).tobytes() == bytes(data.nbytes)
    assert await crypto.sha256(gpu, data) == hashlib.sha256(data.tobytes()).digest()


async def test_two_kinds_of_float8_are_not_mixed_up(gpu):
    x = await gpu.zeros(4, float8_e4m3fn)
    for other in float8_e5m2, ml_dtypes.float8_e4m3fnuz, "V1":
        assert (await gpu.zeros(4, other)).dtype == other
        with pytest.raises(ValueError, match="shape and dtype"):
            await gpu.to_host(x, out=np.zeros(4, other))


@pytest.mark.parametrize("dtype", [bfloat16, float8_e4m3fn, float8_e5m2])
async def test_a_scalar_is_rounded_to_fill_them(gpu, dtype):
    x = await gpu.empty(5, dtype)
    for value in 0.3, 3, np.float32(-1.7), dtype(2), bfloat16(0.5), float("nan"):
        filled = await gpu.to_host(await gpu.to_device(value, out=x))
        assert filled.tobytes() == np.full(5, float(value), dtype).tobytes()
    assert (await gpu.to_device(dtype(2))).dtype == dtype
    for wide in np.float16, np.float32, np.int8:
        filled = await gpu.to_device(dtype(2), out=await gpu.empty(1, wide))
        assert (await gpu.to_host(filled)).tolist() == [2]


async def test_a_scalar_that_would_become_another_is_refused(gpu):
    for value, name in (
        (1000.0, "float8_e4m3fn"),
        (float("inf"), "float8_e4m3fn"),
        (-2.0, "float8_e8m0fnu"),
        (1j, "bfloat16"),
        (100.0, "float4_e2m1fn"),
        (9, "int4"),
    ):
        with pytest.raises(ValueError, match=f"not a {name} value"):
            await gpu.to_device(value, out=await gpu.empty(1, name))


async def test_numba_kernels_take_bfloat16_arrays_and_scalars(gpu):
    data = np.array(VALUES, bfloat16)
    await gpu.run(add, data, bfloat16(1.5), threads=4)
    x = await gpu.to_device(data)
    await gpu.launch(add, x, bfloat16(-1), threads=4)
    assert floats(await gpu.to_host(x)) == [1, 1.5, 2.5, 8.5]
    for name in "float8_e5m2", "float8_e4m3fn", "int4":
        with pytest.raises(TypeError, match=f"cannot take dtype {name}"):
            await gpu.run(copy, np.zeros(4, name), np.zeros(4, name), threads=4)


async def test_mlir_kernels_take_them_too(gpu):
    kernel = pytest.importorskip("numba_cuda_mlir.cuda").jit(set_first)
    await gpu.run(kernel, data := np.array(VALUES, bfloat16), bfloat16(3), threads=1)
    assert floats(data) == [3, *VALUES[1:]]


@pytest.mark.parametrize("name", IN_PYTORCH)
async def test_pytorch_has_the_same_values(gpu, torch, name):
    dtype = getattr(torch, name)
    shared = await gpu.run_sync(torch.from_dlpack, await gpu.to_device(np.array(VALUES, name)))
    assert (shared.dtype, shared.cpu().float().tolist()) == (dtype, VALUES)
    on_host = torch.tensor(VALUES).to(dtype)
    tensor = on_host.to(gpu.device.kind)
    for given in tensor, OnlyDlpack(tensor), on_host, OnlyDlpack(on_host):
        result = await gpu.to_host(await gpu.to_device(given))
        assert (result.dtype, floats(result)) == (name, VALUES)
    assert floats(await gpu.to_host(tensor[::2])) == VALUES[::2]
    for wrap in (lambda out: out), OnlyDlpack:
        out = torch.ones(4).to(dtype)
        await gpu.to_host(tensor, out=wrap(out))
        assert out.float().tolist() == VALUES


@pytest.mark.parametrize("dtype", [bfloat16, float8_e4m3fn])
async def test_jax_has_the_same_values(gpu, monkeypatch, dtype):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    x = await gpu.to_device(jax.numpy.asarray(np.array(VALUES, dtype)))
    await gpu.synchronize()
    for result in await gpu.to_host(x), np.asarray(jax.numpy.from_dlpack(x)):
        assert (result.dtype, floats(result)) == (dtype, VALUES)


@pytest.mark.cuda
async def test_cupy_and_numba_have_the_same_values(gpu, cupy):
    x = await gpu.to_device(np.array(VALUES, bfloat16))
    for theirs in cupy.asarray(x), cupy.from_dlpack(x), cuda.as_cuda_array(x):
        result = await gpu.to_host(theirs)
        assert (theirs.dtype, result.dtype, floats(result)) == (bfloat16, bfloat16, VALUES)


async def test_a_file_is_read_into_a_tensor_of_them(gpu, torch, tmp_path):
    (tmp_path / "weights").write_bytes(np.array(VALUES, bfloat16).tobytes())
    tensor = torch.zeros((2, 2), dtype=torch.bfloat16, device=gpu.device.kind)
    result = await gpu.to_host(await gpu.read_file(tmp_path / "weights", out=tensor))
    assert (result.dtype, floats(result)) == (bfloat16, [VALUES[:2], VALUES[2:]])


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", ["complex32", "float4_e2m1fn_x2", "uint4"])
async def test_a_tensor_whose_dtype_has_no_equal_is_only_taken_as_bytes(gpu, torch, name):
    data = bytes(range(8))
    for where in gpu.device.kind, "cpu":
        tensor = torch.tensor(list(data), dtype=torch.uint8, device=where)
        tensor = tensor.view(getattr(torch, name))
        with pytest.raises(TypeError, match=f"{name}.*pass its bits"):
            await gpu.to_device(tensor)
        with pytest.raises(TypeError, match=f"cannot take dtype {name}"):
            await gpu.run(copy, tensor, tensor, threads=1)
        assert await crypto.sha256(gpu, tensor) == hashlib.sha256(data).digest()


@pytest.mark.parametrize("name", ["int4", "float4_e2m1fn", "float6_e2m3fn"])
async def test_items_smaller_than_a_byte_are_copied_but_not_exported(gpu, name):
    x = await gpu.to_device(np.array([1, 2, 3], name))
    assert floats(await gpu.to_host(x)) == [1, 2, 3]
    with pytest.raises(BufferError, match=f"{name} cannot be exported"):
        x.__dlpack__()
