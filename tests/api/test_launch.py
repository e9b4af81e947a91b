"""`launch`, `run` and `prepare`: arguments, shapes, and cold kernels."""

import collections
import enum

import numpy as np
import pytest
import trio
from numba import cuda
from support.common import AT_ONCE, INLINE
from support.kernels import add, add_to, copy

from trio_gpu.testing import hold

pytestmark = pytest.mark.filterwarnings("ignore:.*Grid size", "ignore:.*Host array used")

Point = collections.namedtuple("Point", "x y")
RECORD = np.dtype([("count", "i2"), ("weight", "f8")], align=True)


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Level(enum.IntEnum):
    HIGH = 70


@cuda.jit
def every_kind(out, small, wide, real, imaginary, flag, times, point, enums, record, cell, grid):
    out[0], out[1], out[2], out[3] = small[0], small[1], small[2], small[3]
    out[4], out[5] = wide[0] // 2**40, wide[1] >> np.uint64(60)
    out[6], out[7] = real[0], real[1]
    out[8], out[9] = imaginary[0].imag, imaginary[1].real
    out[10] = flag
    out[11] = (times[0] + times[1]) > times[0]
    out[12] = point.x + point.y[0] + point.y[1][1]
    out[13], out[14] = enums[0] == Colour.BLUE, enums[1] + 1
    out[15] = record.count * record.weight
    out[16], out[17] = cell[()], grid[0, 1]
    record.count += 1


def arguments():
    records = np.array([(3, 1.5)], RECORD)
    return (
        np.zeros(18),
        (np.int8(-3), np.uint16(60000), np.int32(-7), np.uint32(2**32 - 1)),
        (-(2**50), np.uint64(2**63 + 5)),
        (np.float32(0.25), 1e300),
        (np.complex64(1 + 2j), 3 + 4j),
        True,
        (np.datetime64("2020-01-01"), np.timedelta64(2, "D")),
        Point(1, (2.5, np.arange(3))),
        (Colour.BLUE, Level.HIGH),
        records[0],
        np.array(9.0),
        np.asfortranarray(np.arange(6).reshape(2, 3)),
    )


EXPECTED = [-3, 60000, -7, 2**32 - 1, -1024, 8, 0.25, 1e300, 2, 3, 1, 1, 4.5, 1, 71, 4.5, 9, 1]


async def test_every_kind_of_argument(gpu):
    args = arguments()
    await gpu.run(every_kind, *args, grid=1, block=1)
    assert args[0].tolist() == EXPECTED
    assert args[9]["count"] == 4


@pytest.mark.cuda
async def test_numba_agrees_on_every_kind_of_argument(gpu):
    ours, theirs = arguments(), arguments()
    await gpu.run(every_kind, *ours, grid=1, block=1)
    every_kind[1, 1](*theirs)
    assert ours[0].tolist() == theirs[0].tolist()
    assert len(every_kind.overloads) == 1


@pytest.mark.cuda
async def test_declared_signatures_pointers_and_halves(gpu):
    types = cuda.types

    @cuda.jit((types.CPointer(types.float32), types.float32, types.int16, types.float16[::1]))
    def declared(out, real, whole, halves):
        out[0], out[1], out[2] = real, whole, halves[0]

    @cuda.jit
    def store(out, half):
        out[0] = half

    out, halves = await gpu.zeros(3, np.float32), await gpu.zeros(1, np.float16)
    await gpu.launch(store, halves, np.float16(1.5), grid=1, block=1)
    address = out.__cuda_array_interface__["data"][0]
    await gpu.launch(declared, address, 0.1, 65535, halves, grid=1, block=1)
    assert (await gpu.to_host(out)).tolist() == [np.float32(0.1), -1, 1.5]
    with pytest.raises(TypeError, match="was declared for"):
        await gpu.launch(declared, address, 0.1, 1, out, grid=1, block=1)


async def test_cooperative_launches(gpu):
    @cuda.jit
    def rotate(a):
        i = cuda.grid(1)
        value = a[(i + 1) % a.size]
        cuda.cg.this_grid().sync()
        a[i % a.size] = value

    x = await gpu.to_device(np.arange(256))
    await gpu.launch(rotate, x, grid=8, block=32)
    await gpu.replay(await gpu.capture(lambda gpu: gpu.launch(rotate, x, grid=8, block=32)))
    with pytest.raises(ValueError, match="fewer blocks"):
        await gpu.launch(rotate, x, grid=100_000, block=32)
    values = np.arange(256)

    async def refused(gpu):
        with pytest.raises(ValueError, match="fewer blocks"):
            await gpu.run(rotate, np.arange(256), grid=100_000, block=32)

    await gpu.gather(refused, refused, lambda gpu: gpu.run(rotate, values, grid=8, block=32))
    assert np.array_equal(await gpu.to_host(x), np.roll(np.arange(256), -2))
    assert np.array_equal(values, np.roll(np.arange(256), -1))


async def test_extensions_convert_arguments(gpu):
    class Boxed:
        _numba_type_ = cuda.types.int64

    class Unbox:
        def prepare_args(self, ty, val, stream, retr):
            if isinstance(val, Boxed):
                retr.append(lambda: finished.append(val))
                return ty, 42
            return ty, val

    finished, values = [], np.zeros(1, np.int64)
    await gpu.run(cuda.jit(extensions=[Unbox()])(add.py_func), values, Boxed(), grid=1, block=1)
    assert (values[0], len(finished)) == (42, 1)


@pytest.mark.parametrize("size", [0, 5, INLINE // 8 + 1, AT_ONCE // 8 + 1])
async def test_run_writes_back_what_is_writable(gpu, size):
    source = np.arange(size)
    source.flags.writeable = False
    whole = np.full(2 * size, -1)
    await gpu.run(copy, whole[::2], source, grid=size // 256 + 1, block=256)
    assert np.array_equal(whole[::2], source)
    assert (whole[1::2] == -1).all()
    assert gpu.statistics().checkpoints == 1


async def test_run_honours_numbas_hints(gpu):
    kept, changed = np.zeros(2, np.int64), np.zeros(2, np.int64)
    await gpu.run(add, cuda.In(kept), 1, grid=1, block=2)
    await gpu.run(add, cuda.InOut(changed), 1, grid=1, block=2)
    assert (kept.tolist(), changed.tolist()) == ([0, 0], [1, 1])


async def test_thousands_of_runs_each_get_their_own_result(gpu):
    async def job(number):
        values = np.arange(number % 700) * number
        await gpu.run(add, values, number, grid=3, block=256)
        assert np.array_equal(values, (np.arange(number % 700) + 1) * number)

    async with trio.open_nursery() as nursery:
        for number in range(3000):
            nursery.start_soon(job, number)
    left = gpu.statistics()
    assert (left.launches, left.device_bytes, left.pinned_bytes) == (3000, 0, 0)


async def test_shapes(gpu):
    @cuda.jit
    def note(out):
        out[0], out[1], out[2] = cuda.gridDim.x, cuda.gridDim.y, cuda.gridDim.z
        out[3], out[4], out[5] = cuda.blockDim.x, cuda.blockDim.y, cuda.blockDim.z
        out[6] = cuda.shared.array(0, np.uint8).size

    out = np.zeros(7, np.int64)
    for grid in (0, (3, 0)):
        await gpu.run(note, out, grid=grid, block=1)
    assert not out.any()
    await gpu.run(note, out, grid=(2, np.int32(3)), block=[4, 5, 6], shared_bytes=100_000)
    assert out.tolist() == [2, 3, 1, 4, 5, 6, 100_000]


@cuda.jit
def note_shape(out):
    out[0], out[1] = cuda.gridDim.x, cuda.blockDim.x
    out[2] = cuda.gridDim.y * cuda.gridDim.z * cuda.blockDim.y * cuda.blockDim.z


@pytest.mark.parametrize("threads", [1, 256, 257, np.int32(5000)])
async def test_threads_gives_just_enough_blocks(gpu, threads):
    outs = [await gpu.zeros(3, np.int64) for _ in range(3)]
    await gpu.run(note_shape, outs[0], threads=threads)
    await gpu.launch(note_shape, outs[1], threads=threads)
    gpu.launch_nowait(note_shape, outs[2], threads=threads)
    for out in outs:
        blocks, block, other_axes = await gpu.to_host(out)
        assert (blocks - 1) * block < threads <= blocks * block
        assert other_axes == 1


async def test_threads_suits_a_kernel_whose_blocks_are_bounded(gpu):
    out, bounded = np.zeros(3, np.int64), cuda.jit(launch_bounds=96)(note_shape.py_func)
    await gpu.run(bounded, out, threads=0)
    assert not out.any()
    await gpu.run(bounded, out, threads=1000)
    assert out.tolist() == [11, 96, 1]


async def test_a_launch_needs_threads_or_else_a_grid_and_a_block(gpu):
    x = await gpu.zeros(4, np.int64)
    for shape in ({"threads": 4}, {"grid": (1,), "block": (4,)}):
        await gpu.launch(add, x, 1, **shape)
    for error, words, shape in [
        (TypeError, "not both", {"threads": 4, "grid": 1}),
        (TypeError, "not both", {"threads": 4, "block": 4}),
        (TypeError, "`grid` and `block`, or `threads`", {}),
        (TypeError, "`grid` and `block`, or `threads`", {"grid": 4}),
        (TypeError, "`grid` and `block`, or `threads`", {"block": 4}),
        (TypeError, "threads is an int", {"threads": 4.0}),
        (TypeError, "threads is an int", {"threads": (4.0,)}),
        (ValueError, "threads has one to three", {"threads": ()}),
        (ValueError, "threads has one to three", {"threads": (1, 1, 1, 1)}),
        (ValueError, "threads along y must be from 0", {"threads": (4, -1)}),
        (ValueError, "threads along z must be from 0", {"threads": (1, 1, 2**23)}),
        (TypeError, "grid is an int", {"grid": (1.0,), "block": (4,)}),
        (TypeError, "block is an int", {"grid": (1,), "block": (4.0,)}),
        (TypeError, "shared_bytes is an int", {"threads": 4, "shared_bytes": 0.0}),
        (ValueError, "threads must be from 0", {"threads": -1}),
        (ValueError, "threads must be from 0", {"threads": 2**50}),
    ]:
        for call in (gpu.launch, gpu.run):
            with pytest.raises(error, match=words):
                await call(add, x, 1, **shape)
        with pytest.raises(error, match=words):
            gpu.launch_nowait(add, x, 1, **shape)
    assert (await gpu.to_host(x) == 2).all()


async def test_bad_launches_are_refused_and_the_executor_goes_on(gpu):
    x = await gpu.zeros(4, np.int64)

    @cuda.jit
    def mistyped(a):
        a[0] = a.no_such_thing

    for error, words, args, shape in [
        (TypeError, "not a kernel", (add.py_func, x, 1), {}),
        (TypeError, "not a kernel", ([], x, 1), {}),
        (TypeError, "device function", (cuda.jit(device=True)(add.py_func), x, 1), {}),
        (TypeError, "gpu.run.*gpu.to_device", (add, np.zeros(4), 1), {}),
        (TypeError, "cannot take a str", (add, x, "1"), {}),
        (TypeError, "cannot take a NoneType", (add, x, None), {}),
        (TypeError, "takes 2 argument", (add, x), {}),
        (TypeError, "cannot take dtype", (add, x.view("V8"), 1), {}),
        (Exception, "no_such_thing", (mistyped, x), {}),
        (ValueError, "64 bits", (add, x, 2**64), {}),
        (TypeError, "grid is an int", (add, x, 1), {"grid": 1.0}),
        (ValueError, "grid x", (add, x, 1), {"grid": -1}),
        (ValueError, "grid y", (add, x, 1), {"grid": (1, 65536)}),
        (ValueError, "one to three", (add, x, 1), {"grid": (1, 1, 1, 1)}),
        (ValueError, "block x", (add, x, 1), {"block": 0}),
        (ValueError, "block x", (add, x, 1), {"block": 1025}),
        (ValueError, "smaller block", (add, x, 1), {"block": (64, 64)}),
        (ValueError, "shared_bytes", (add, x, 1), {"shared_bytes": 1 << 20}),
    ]:
        with pytest.raises(error, match=words):
            await gpu.launch(*args, **{"grid": 1, "block": 4} | shape)
    await add_to(gpu, x)
    assert (await gpu.to_host(x) == 1).all()
    assert gpu.statistics().launches == 1


async def test_prepare_runs_nothing_and_makes_a_kernel_usable_under_a_hold(gpu):
    cold, x = cuda.jit(add.py_func), await gpu.zeros(1, np.int64)
    with hold(gpu), pytest.raises(RuntimeError, match="prepare"):
        await gpu.launch(cold, x, 1, grid=1, block=1)
    await gpu.prepare(cold, np.zeros(9, np.int64), 5)
    with hold(gpu):
        await gpu.launch(cold, x, 1, grid=1, block=1)
    assert await gpu.to_host(x) == 1


async def test_a_kernel_sees_new_values_after_recompile(gpu):
    value, out = 1, np.zeros(1)

    @cuda.jit
    def store(out):
        out[0] = value

    await gpu.run(store, out, threads=1)
    value = 2
    await gpu.run(store, out, threads=1)
    assert out[0] == 1
    store.recompile()
    await gpu.run(store, out, threads=1)
    assert out[0] == 2
