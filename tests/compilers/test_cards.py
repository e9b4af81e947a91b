"""Each library's kernels on cards other than an H100, and on two different cards at once."""

import numpy as np
import pytest
from cuda import core
from support.cards import B200, T4, on_cards

import trio_gpu

#: Newer code cannot run on the older card, and older code cannot run on the newer one.
MIXED = on_cards(B200, T4)
TWICE = 'extern "C" __device__ int twice(float* result, float x) { *result = 2 * x; return 0; }'


async def check_each_card_gets_its_own_code(driver, kernel, order=(0, 1, 0), **shape):
    driver.clear()
    for index in order:
        async with trio_gpu.open_gpu_executor(index) as gpu:
            await gpu.run(kernel, np.zeros(1, np.float32), **shape or {"threads": 1})
    found = [(launch.card, launch.architecture) for launch in driver.launches]
    assert found == [(index, (100, 75)[index]) for index in order]


@pytest.fixture(params=["numba.cuda", "numba_cuda_mlir.cuda"])
def numba(request):
    return pytest.importorskip(request.param)


@MIXED
@pytest.mark.parametrize("order", [(0, 1, 0), (1, 0, 1)], ids=str)
async def test_a_numba_kernel_and_its_device_function(driver, numba, order):
    @numba.jit(device=True, inline="never")
    def increment(x):
        return x + 1

    @numba.jit
    def kernel(a):
        a[0] = increment(a[0])

    await check_each_card_gets_its_own_code(driver, kernel, order)


@MIXED
async def test_a_numba_kernel_that_was_compiled_when_it_was_declared(driver, numba):
    @numba.jit("void(float32[::1])")
    def kernel(a):
        a[0] = 1

    await check_each_card_gets_its_own_code(driver, kernel, (1, 0))


@MIXED
async def test_a_numba_kernel_that_links_cuda_c(driver, numba, tmp_path):
    (source := tmp_path / "twice.cu").write_text(TWICE)
    twice = numba.declare_device("twice", "float32(float32)", link=[str(source)])

    @numba.jit
    def kernel(a):
        a[0] = twice(a[0])

    await check_each_card_gets_its_own_code(driver, kernel)


@MIXED
async def test_a_numba_kernel_from_numbas_own_cache(driver, numba, tmp_path):
    (module := tmp_path / "cached.py").write_text("def kernel(a):\n    a[0] = 1\n")
    scope = {"__name__": __name__}
    exec(compile(module.read_text(), module, "exec"), scope)
    for order in [(0,), (1, 0), (0, 1)]:
        kernel = numba.jit(cache=True)(scope["kernel"])
        await check_each_card_gets_its_own_code(driver, kernel, order)


@MIXED
async def test_linked_code_that_indexes_along_y_needs_a_count_for_it(gpu, numba):
    source = numba.CUSource(TWICE.replace("2 * x", "threadIdx.y"))
    column = numba.declare_device("twice", "float32(float32)", link=[source])

    @numba.jit
    def kernel(a):
        a[numba.grid(1)] = column(a[0])

    with pytest.raises(ValueError, match="no count for y"):
        await gpu.run(kernel, np.zeros(4, np.float32), threads=4)


@MIXED
async def test_a_cuda_core_kernel_for_another_card_is_refused(driver):
    source, options = 'extern "C" __global__ void nothing() {}', core.ProgramOptions(arch="sm_100")
    with driver.current(0):
        kernel = core.Program(source, "c++", options).compile("cubin").get_kernel("nothing")
    async with trio_gpu.open_gpu_executor(0) as first, trio_gpu.open_gpu_executor(1) as second:
        await first.run(kernel, threads=1)
        with pytest.raises(ValueError, match=r'another card than T4.*arch="sm_75"'):
            await second.run(kernel, threads=1)
    assert [launch.card for launch in driver.launches] == [0]


@MIXED
async def test_a_triton_kernel(driver):
    from support.triton_kernels import tl, triton

    @triton.jit
    def kernel(a):
        tl.store(a, 1.0)

    await check_each_card_gets_its_own_code(driver, kernel, grid=1)


@MIXED
async def test_a_triton_kernel_that_needs_more_tensor_memory_than_there_is(gpu, driver):
    from support.triton_kernels import tl, triton

    @triton.jit
    def products(out, a, steps, COLUMNS: tl.constexpr):
        """Its three sums are in tensor memory at the same time."""
        rows, columns, depth = tl.arange(0, 128), tl.arange(0, COLUMNS), tl.arange(0, 16)
        first = tl.zeros((128, COLUMNS), tl.float32)
        second, third = first, first
        for step in range(steps):
            left = tl.load(a + rows[:, None] * 16 + depth + step * 16)
            right = a + depth[:, None] * COLUMNS + columns + step * 16
            first = tl.dot(left, tl.load(right), first)
            second = tl.dot(left, tl.load(right + 16), second)
            third = tl.dot(left, tl.load(right + 32), third)
        tl.store(out + rows[:, None] * COLUMNS + columns, (first * second * third).to(tl.float16))

    x = await gpu.empty(128 * 256, np.float16)
    with pytest.raises(ValueError, match="columns of tensor memory, and this GPU has 512"):
        await gpu.run(products, x, x, 2, 256, grid=1, block=256)
    await gpu.run(products, x, x, 2, 32, grid=1)
    assert len(driver.launches) == 1


@MIXED
async def test_a_triton_kernel_that_needs_more_shared_memory_or_threads(gpu, driver):
    from support.triton_kernels import axpy, matmul

    x = await gpu.empty(1 << 16, np.float16)
    with pytest.raises(ValueError, match=f"shared memory, and this GPU has {227 << 10}"):
        await gpu.run(matmul, x, x, x, 1024, 128, 256, grid=1)
    await gpu.prepare(axpy, x, x, 2.0, 3, 64)
    [plan] = gpu._stream.device.kernels[axpy].plans.values()
    plan.function.max_threads = 96  # as if its registers were too many for more
    with pytest.raises(ValueError, match="128 threads a block, and this GPU has registers for 96"):
        await gpu.run(axpy, x, x, 2.0, 3, 64, grid=1)
    assert not driver.launches
