"""`threads`, for kernels that index in one, two or three dimensions."""

import numpy as np
import pytest
from numba import cuda


@cuda.jit
def count_1d(a):
    i = cuda.grid(1)
    if i < a.size:
        cuda.atomic.add(a, i, 1)


@cuda.jit
def count_2d(a):
    i, j = cuda.grid(2)
    if i < a.shape[0] and j < a.shape[1]:
        cuda.atomic.add(a, (i, j), 1)


@cuda.jit
def count_3d(a):
    i, j, k = cuda.grid(3)
    if i < a.shape[0] and j < a.shape[1] and k < a.shape[2]:
        cuda.atomic.add(a, (i, j, k), 1)


@cuda.jit
def note_shape(out):
    out[0], out[1], out[2] = cuda.gridDim.x, cuda.gridDim.y, cuda.gridDim.z
    out[3], out[4], out[5] = cuda.blockDim.x, cuda.blockDim.y, cuda.blockDim.z


@pytest.mark.parametrize(
    "shape",
    [(300,), (40, 50), (1, 700), (700, 1), (0, 5), (5, 0), (9, 10, 11), (1, 2, 200)],
    ids=str,
)
async def test_every_item_is_done_once(gpu, shape):
    kernel, x = (count_1d, count_2d, count_3d)[len(shape) - 1], await gpu.zeros(shape, np.int32)
    await gpu.launch(kernel, x, threads=shape)
    gpu.launch_nowait(kernel, x, threads=shape)
    await gpu.run(kernel, x, threads=list(map(np.int64, shape)))
    np.testing.assert_array_equal(await gpu.to_host(x), np.full(shape, 3))


@pytest.mark.parametrize(
    ("bound", "threads", "grid", "block"),
    [
        (None, (40, 50), (3, 4, 1), (16, 16, 1)),
        (None, (1000, 3), (16, 1, 1), (64, 4, 1)),
        (None, (20, 20, 20), (3, 3, 5), (8, 8, 4)),
        (None, (1, 1, 1000), (1, 1, 16), (1, 1, 64)),
        (None, (5, 1), (1, 1, 1), (256, 1, 1)),
        (96, (40, 50), (5, 7, 1), (8, 8, 1)),
    ],
)
async def test_the_block_suits_the_counts_and_the_kernel(gpu, bound, threads, grid, block):
    out, kernel = np.zeros(6, np.int64), cuda.jit(launch_bounds=bound)(note_shape.py_func)
    await gpu.run(kernel if bound else note_shape, out, threads=threads)
    assert out.tolist() == [*grid, *block]


async def test_a_long_y_gets_a_block_with_which_the_grid_can_reach_its_end(gpu):
    """These launches have no threads along x, so that they take no time."""
    out = np.zeros(6, np.int64)
    await gpu.run(note_shape, out, threads=(0, 65535 * 1024))
    await gpu.run(note_shape, out, threads=(0, 65535 * 32, 100))
    with pytest.raises(ValueError, match="threads along y must be from 0 to 67107840"):
        await gpu.run(note_shape, out, threads=(0, 65535 * 1024 + 1))
    assert not out.any()


@cuda.jit
def column():
    return cuda.blockIdx.y * cuda.blockDim.y + cuda.threadIdx.y


@cuda.jit
def through_a_function(a):
    a[cuda.grid(1), column()] = 1


@cuda.jit
def by_blocks(a):
    a[cuda.threadIdx.x, cuda.blockIdx.y] = 1


@cuda.jit
def by_threads(a):
    a[cuda.grid(1), cuda.threadIdx.y] = 1


@cuda.jit
def in_one_block(a):
    a[cuda.threadIdx.x] = 1


@cuda.jit
def one_to_a_block(a):
    a[cuda.blockIdx.x] = 1


@cuda.jit
def diagonal(a):
    i, j = cuda.grid(2)
    if i == j and i < a.shape[0]:
        a[i, j] = 1


@pytest.mark.parametrize(
    ("kernel", "shape", "threads", "words"),
    [
        (diagonal, (5, 5), 25, "no count for y"),
        (count_2d, (4, 5), 20, r"2 dimensions, and threads=20 has no count for y"),
        (count_2d, (4, 5), (20,), r"`threads=\(20, 1\)`"),
        (through_a_function, (256, 5), 20, "no count for y"),
        (by_blocks, (256, 5), 20, "no count for y"),
        (by_blocks, (16, 32), (16, 32), "by blockIdx.y alone"),
        (by_threads, (16, 32), (16, 32), "by threadIdx.y alone"),
        (in_one_block, (300,), 300, "by threadIdx.x alone"),
        (one_to_a_block, (20,), 20, "by blockIdx.x alone"),
        (count_3d, (2, 3, 4), 24, "no count for y or z"),
        (count_3d, (2, 3, 4), (6, 4), r"no count for z.*`threads=\(6, 4, 1\)`"),
        (count_1d, (20,), (4, 5), "does not index along y.*5 times"),
        (count_2d, (4, 5), (4, 5, 2), "does not index along z"),
    ],
)
async def test_counts_that_do_not_fit_the_kernel_are_refused(gpu, kernel, shape, threads, words):
    x = await gpu.zeros(shape, np.int32)
    for call in (gpu.launch, gpu.run):
        with pytest.raises(ValueError, match=words):
            await call(kernel, x, threads=threads)
    with pytest.raises(ValueError, match=words):
        gpu.launch_nowait(kernel, x, threads=threads)
    assert not (await gpu.to_host(x)).any()


async def test_a_kernel_for_any_shape_of_block_takes_one_count(gpu):
    @cuda.jit
    def count(a):
        thread, block, size = cuda.threadIdx, cuda.blockIdx, cuda.blockDim
        rank = thread.x + size.x * (thread.y + size.y * thread.z)
        i = (block.y * cuda.gridDim.x + block.x) * (size.x * size.y * size.z) + rank
        if i < a.size:
            a[i] += 1

    a = np.zeros(1000, np.int32)
    await gpu.run(count, a, threads=a.size)
    assert (a == 1).all()


async def test_a_kernel_that_loops_over_y_takes_the_counts_that_its_error_names(gpu):
    @cuda.jit
    def count(a):
        (x, y), (width, height) = cuda.grid(2), cuda.gridsize(2)
        for i in range(x, a.shape[0], width):
            for j in range(y, a.shape[1], height):
                a[i, j] += 1

    a = np.zeros((40, 50), np.int32)
    with pytest.raises(ValueError, match=r"`threads=\(32, 1\)`"):
        await gpu.run(count, a, threads=32)
    await gpu.run(count, a, threads=(32, 1))
    assert (a == 1).all()
