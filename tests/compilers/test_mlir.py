"""numba-cuda-mlir's kernels, compiled for an H100: the bytes that each parameter gets."""

import struct
from types import SimpleNamespace

import numpy as np
import pytest
from support.hopper import backend_of, launched, plan_of, pointer
from support.mlir_kernels import PACKED, add, annotated, arguments, copy_2d, cuda, every_kind, types
from support.ptx import HOPPER

from trio_gpu._backends import records

from .naming import check_is_named

ONE = {"grid": 1, "block": 1}


@pytest.fixture(autouse=True)
def compiling_for_hopper(monkeypatch):
    """It asks the driver for the target even when it is told one."""
    context = SimpleNamespace(device=SimpleNamespace(compute_capability=HOPPER))
    monkeypatch.setattr("numba_cuda_mlir.numba_cuda.cudadrv.devices.get_context", lambda: context)


def words(*numbers):
    return [struct.pack("<q", number) for number in numbers]


async def test_every_kind_of_argument_has_the_librarys_type_and_place(hopper):
    from numba_cuda_mlir.numba_cuda.typing.typeof import typeof

    kernel, args = cuda.jit(every_kind.py_func), arguments()
    launch = await launched(hopper, kernel, *args, **ONE)
    assert list(kernel.overloads) == [tuple(map(typeof, args))]
    numbers = *args[1], *args[2], *args[3], *args[4:7], args[7].x
    assert launch.parameters[5:17] == [np.asarray(each).tobytes() for each in numbers]
    assert launch.parameters[22] == words(70)[0]
    assert launch.parameters[26:29] == words(0, 2, PACKED.itemsize)


async def test_halves_and_times_are_their_bytes(hopper):
    @cuda.jit
    def kernel(byte, half, date):
        pass

    args = np.int8(1), np.float16(1.5), np.datetime64("2020-01-01")
    launch = await launched(hopper, kernel, *args, **ONE)
    assert launch.parameters == [each.tobytes() for each in args]


async def test_an_array_is_a_memref_with_strides_in_items(hopper):
    class Strided:
        def __init__(self, strides, typestr):
            self.__cuda_array_interface__ = {"version": 3, "shape": (2, 3), "strides": strides}
            self.__cuda_array_interface__ |= {"typestr": typestr, "data": (4096, False)}

    target = await hopper.zeros((2, 3), np.complex64)
    for source, steps in [
        (Strided((-64, 16), "<f4"), (-16, 4)),
        (Strided((36, 12), "<c8"), (36, 12)),  # no whole number of items, so in bytes
    ]:
        await hopper.capture(lambda gpu, x: gpu.launch(copy_2d, target, x, **ONE), source)
        assert backend_of(hopper).launches.pop().parameters == [
            *[pointer(target)] * 2,
            *words(0, 2, 3, 3, 1, 4096, 4096, 0, 2, 3, *steps),
        ]
    fortran = np.zeros((2, 3), order="F")
    launch = await launched(hopper, copy_2d, target, fortran, **ONE)
    assert launch.parameters[-2:] == words(1, 2)


async def test_bfloat16_tensors_are_arrays_of_bfloat16(hopper, torch):
    kernel, tensor = cuda.jit(copy_2d.py_func), torch.ones((2, 3), dtype=torch.bfloat16)
    launch = await launched(hopper, kernel, tensor, tensor.clone(), **ONE)
    [(target, _)] = kernel.overloads
    assert "bfloat16" in str(target.dtype) and launch.parameters[-2:] == words(3, 1)
    assert tensor.sum() == 6


async def test_scalars_are_converted_to_their_declared_types(hopper):
    out = await hopper.zeros(2, np.float64)
    declared = cuda.jit((types.float64[:], types.float32, types.int16))(annotated.py_func)
    for kernel in (annotated, declared):
        launch = await launched(hopper, kernel, out, 0.1, 65535, **ONE)
        assert launch.parameters[5:] == [np.float32(0.1).tobytes(), b"\xff\xff"]
        with pytest.raises(TypeError, match="was declared for"):
            await hopper.launch(kernel, out, out, 1, **ONE)
    with pytest.raises(TypeError, match="was declared for"):
        await hopper.launch(declared, out.view(np.int64), 0.1, 1, **ONE)


async def test_launch_nowait_refuses_what_prepare_would(hopper):
    out = await hopper.zeros(2, np.float64)
    for message, args in [
        ("takes 3 argument", (out, 0.1)),
        ("cannot take dtype", (out.view("V8"), 0.1, 1)),
        ("was declared for", (out, out, 1)),
    ]:
        with pytest.raises(TypeError, match=message):
            hopper.launch_nowait(annotated, *args, **ONE)


async def test_a_kernel_may_take_any_number_of_arguments(hopper):
    @cuda.jit
    def kernel(out, *rest):
        out[0] = rest[0] + rest[1]

    launch = await launched(hopper, kernel, np.zeros(1), 2, 3, **ONE)
    assert launch.parameters[5:] == words(2, 3)


async def test_run_knows_what_is_written(hopper):
    @cuda.jit
    def tally(counts, source):
        cuda.atomic.add(counts, (0, 0), source[0, 0])

    x = await hopper.zeros((2, 3), np.float64)
    plans = [plan_of(hopper, k, await launched(hopper, k, x, x, **ONE)) for k in (copy_2d, tally)]
    assert [plan.written & {0, 1} for plan in plans] == [{0}, {0}]
    assert plans[1].most_accesses is None
    linked = cuda.jit(lto=True)(copy_2d.py_func)
    plan = plan_of(hopper, linked, await launched(hopper, linked, x, x, **ONE))
    assert plan.written is plan.most_accesses is None


async def test_what_its_compiler_asks_of_the_launch_is_done(hopper):
    @cuda.jit(shared_memory_carveout="MaxShared")
    def together(a):
        cuda.cg.this_grid().sync()

    @cuda.jit
    def sized(a):
        a[0] = cuda.shared.array(a.size, np.float64)[0]

    launch = await launched(hopper, together, np.zeros(1), **ONE)
    assert (launch.kind, launch.function.carveout) == (records.COOPERATIVE_LAUNCH, 100)
    with pytest.raises(ValueError, match="give shared_bytes"):
        await hopper.run(sized, np.zeros(1), **ONE)
    assert (await launched(hopper, sized, np.zeros(1), shared_bytes=8, **ONE)).shared_bytes == 8


async def test_a_later_release_is_refused_only_for_what_it_lacks(hopper, monkeypatch):
    monkeypatch.setattr("numba_cuda_mlir.__version__", "2.0.0")
    await launched(hopper, cuda.jit(add.py_func), np.zeros(4), 1, **ONE)
    monkeypatch.delattr(type(add), "_resolve_overload")
    with pytest.raises(TypeError, match=r"numba_cuda_mlir 2\.0\.0.*lacks.*_resolve_overload"):
        await hopper.run(cuda.jit(annotated.py_func), np.zeros(2), 0.1, 1, **ONE)


@pytest.mark.parametrize("options", [{}, {"lto": True}, {"opt": False}], ids=str)
async def test_threads_needs_a_count_for_each_dimension(hopper, options):
    @cuda.jit(device=True)
    def column():
        return cuda.blockIdx.y * cuda.blockDim.y + cuda.threadIdx.y

    @cuda.jit(**options)
    def fill(a):
        a[cuda.grid(1), column()] = 1

    @cuda.jit(**options)
    def flat(a):
        a[cuda.grid(1)] = 1

    @cuda.jit(**options)
    def in_one_block(a):
        a[0, cuda.threadIdx.x] = 1

    a = await hopper.zeros((32, 48), np.float32)
    with pytest.raises(ValueError, match=r"by threadIdx\.x alone"):
        await hopper.launch(in_one_block, a, threads=a.size)
    with pytest.raises(ValueError, match="indexes in 2 dimensions, and threads=1536"):
        await hopper.launch(fill, a, threads=a.size)
    with pytest.raises(ValueError, match="does not index along y"):
        await hopper.launch(flat, a[0], threads=a.shape)
    await hopper.synchronize()
    assert not backend_of(hopper).launches


async def test_waiting_for_the_grid_is_not_indexing(hopper):
    @cuda.jit
    def together(a):
        a[cuda.grid(1)] = 1
        cuda.cg.this_grid().sync()

    assert (await launched(hopper, together, np.zeros(256), threads=256)).grid == (1, 1, 1)


async def test_the_timeline_and_a_fault_name_the_kernel(tmp_path):
    async def launch(gpu):
        await gpu.launch(add, await gpu.zeros(4, np.int64), 1, **ONE)

    await check_is_named("add", launch, tmp_path)


async def test_mistakes_never_reach_the_device(hopper, monkeypatch):
    from numba_cuda_mlir.numba_cuda.misc.special import literally

    @cuda.jit
    def literal(a, n):
        a[0] = literally(n)

    x = await hopper.zeros(4, np.int64)
    for error, message, args in [
        (TypeError, "takes 2 argument", (add, x)),
        (TypeError, "cannot take dtype", (add, x.view("V8"), 1)),
        (TypeError, "cannot take a str", (add, x, "1")),
        (TypeError, "gpu.run", (add, np.zeros(4), 1)),
        (TypeError, "device function", (cuda.jit(device=True)(add.py_func), x, 1)),
        (TypeError, "is not a kernel", (add.forall(4), x, 1)),
        (NotImplementedError, "the value of an argument", (literal, x, 1)),
        (NotImplementedError, "extensions", (cuda.jit(extensions=[object()])(add.py_func), x, 1)),
    ]:
        with pytest.raises(error, match=message):
            await hopper.launch(*args, **ONE)
    monkeypatch.setattr("numba_cuda_mlir.__version__", "0.5.0")
    with pytest.raises(TypeError, match=r"numba_cuda_mlir>=0\.6,"):
        await hopper.launch(cuda.jit(add.py_func), x, 1, **ONE)
    await hopper.synchronize()
    assert not backend_of(hopper).launches
