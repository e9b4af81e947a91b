"""`DeviceArray`, and the calls that make, fill and copy arrays."""

import array
import itertools
import pickle

import numpy as np
import pytest
import trio
from support.common import AT_ONCE, INLINE
from support.kernels import add, add_to
from trio.testing import wait_all_tasks_blocked

from trio_gpu.testing import hold

PADDED = np.dtype([("a", "i1"), ("b", "f8")], align=True)


def noise(shape, dtype=np.uint8):
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(0).bytes(nbytes), dtype).reshape(shape).copy()


@pytest.mark.parametrize("dtype", ["u1", "i2", "f2", "f4", "c16", "M8[s]", "S5", "V3", PADDED])
@pytest.mark.parametrize("shape", [(), (0,), (5,), (3, 0, 2), (4, 3, 2)])
async def test_round_trip(gpu, shape, dtype):
    data = np.frombuffer(noise(shape, f"V{np.dtype(dtype).itemsize}"), dtype).reshape(shape)
    x = await gpu.to_device(data)
    assert (x.shape, x.dtype, x.ndim, x.size) == (data.shape, data.dtype, data.ndim, data.size)
    back = await gpu.to_host(x)
    assert (back.shape, back.dtype, back.flags.owndata) == (data.shape, data.dtype, True)
    assert back.tobytes() == data.tobytes()
    assert (await gpu.to_host(await gpu.zeros(shape, dtype))).tobytes() == bytes(x.nbytes)


@pytest.mark.parametrize("nbytes", [INLINE, INLINE + 24, AT_ONCE, AT_ONCE + 24, 2 * AT_ONCE + 4096])
@pytest.mark.parametrize("form", ["flat", "reversed", "transposed"])
async def test_each_size_of_copy_in_each_form(gpu, nbytes, form):
    def shaped(flat):
        if form == "transposed":
            return flat[: flat.size // 2 * 2].reshape(-1, 2).T
        return flat[::-1] if form == "reversed" else flat

    data, out = shaped(np.arange(nbytes // 8)), shaped(np.zeros(nbytes // 8, np.int64))
    x = await gpu.to_device(data)
    assert await gpu.to_host(x, out=out) is out
    assert np.array_equal(out, data)
    assert np.array_equal(await gpu.to_host(x), data)
    assert gpu.statistics().checkpoints == 2


async def test_bytes_likes_are_uint8(gpu):
    for data in (
        b"abcd",
        bytearray(b"abcd"),
        memoryview(b"aXbXcXdX")[::2],
        array.array("i", b"abcd"),
    ):
        x = await gpu.to_device(data)
        assert (x.shape, x.dtype) == ((4,), np.uint8)
        assert (await gpu.to_host(x)).tobytes() == b"abcd"
    word, out = await gpu.empty((1, 1), np.int32), bytearray(4)
    assert await gpu.to_device(b"wxyz", out=word) is word
    await gpu.to_host(word, out=out)
    assert out == b"wxyz"


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(7, "u1"), (-2, "i2"), (1.1, "f4"), (1.1, "f8"), (2**40, "i8"), (1 + 2j, "c16"), (True, "?")],
)
async def test_a_scalar_fills_out(gpu, value, dtype):
    x = await gpu.zeros((7, 143), dtype)
    await gpu.to_device(value, out=x[1:6])
    expected = np.zeros((7, 143), dtype)
    expected[1:6] = value
    assert np.array_equal(await gpu.to_host(x), expected)


async def test_views(gpu):
    data = np.arange(24, dtype=np.int32).reshape(4, 6)
    x = await gpu.to_device(data)
    for view in (
        lambda a: a[1],
        lambda a: a[-1][2],
        lambda a: a[1:3],
        lambda a: a[3:1],
        lambda a: a[2:99].reshape(-1, 4),
        lambda a: a.reshape((2, 2, 6))[1],
        lambda a: a[1].view(np.uint8)[3:9],
        lambda a: a.view(np.int64),
    ):
        result = await gpu.to_host(view(x))
        assert result.shape == view(data).shape
        assert np.array_equal(result, view(data))
    assert [len(row) for row in x] == [6] * 4


async def test_an_index_gives_numpys_view_if_that_is_contiguous(gpu):
    data = np.arange(12, dtype=np.int16).reshape(3, 1, 4)
    x, refused = await gpu.to_device(data), 0
    items = [0, -1, np.int8(2), None, ..., *np.s_[:, 1:3, 2:, 3:1, ::2, ::-1, 1::-9]]
    for index in itertools.chain(*(itertools.product(items, repeat=n) for n in range(4))):
        try:
            expected = data[index]
        except IndexError:
            with pytest.raises(IndexError):
                x[index]
            continue
        if expected.flags.c_contiguous:
            result = await gpu.to_host(x[index])
            assert (result.shape, result.tolist()) == (expected.shape, expected.tolist()), index
        else:
            refused += 1
            with pytest.raises(ValueError, match="contiguous"):
                x[index]
    assert refused
    await gpu.to_device(-1, out=x[1, 0, 1:3])
    data[1, 0, 1:3] = -1
    assert np.array_equal(await gpu.to_host(x), data)


async def test_copies_on_the_device_may_overlap(gpu):
    data = np.arange(100_000)
    x = await gpu.to_device(data)
    twin = await gpu.to_device(x)
    await gpu.to_device(x[:-1], out=x[1:])
    assert np.array_equal((await gpu.to_host(x))[1:], data[:-1])
    assert np.array_equal(await gpu.to_host(twin), data)


@pytest.mark.parametrize("size", [4, INLINE // 2])
async def test_the_caller_may_overwrite_its_array_at_once(gpu, size):
    data = np.arange(size)
    with hold(gpu):
        x = await gpu.to_device(data)
        data[:] = -1
    assert np.array_equal(await gpu.to_host(x), np.arange(size))


@pytest.mark.parametrize("nbytes", [8, 2 * INLINE, 2 * AT_ONCE])
async def test_nothing_is_written_after_a_cancelled_download(gpu, nbytes):
    x, out = await gpu.zeros(nbytes, np.uint8), np.ones(nbytes, np.uint8)
    with hold(gpu):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: gpu.to_host(x, out=out))
            await wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
    await gpu.synchronize()
    assert out.all()


async def test_a_copy_in_pieces_sees_one_state_of_the_array(gpu):
    x = await gpu.zeros(AT_ONCE // 4, np.int64)
    await gpu.prepare(add, x, 1)

    async def meddle(gpu):
        await wait_all_tasks_blocked()
        held.__exit__(None, None, None)
        await add_to(gpu, x)

    held = hold(gpu)
    held.__enter__()
    before, _ = await gpu.gather(lambda gpu: gpu.to_host(x), meddle)
    assert not before.any()


async def test_pinned_memory_is_copied_directly(gpu):
    source, target = [await gpu.pinned_empty((2, 512), np.float32) for _ in range(2)]
    with hold(gpu):
        x = await gpu.to_device(source[1])
        assert gpu.statistics().pinned_bytes == 2 * source.nbytes  # no staging
        source[:] = 3  # too late for ordinary memory
        del source
        assert gpu.statistics().pinned_bytes == 2 * target.nbytes
    await gpu.to_host(x, out=target[0])
    assert (target[0] == 3).all()
    assert gpu.statistics().pinned_bytes == target.nbytes


async def test_bad_input_is_refused_and_the_executor_goes_on(gpu):
    x = await gpu.to_device(np.arange(4, dtype=np.uint8))
    frozen = np.frombuffer(bytes(4), np.uint8)
    for error, words, call in [
        (TypeError, "encode", lambda: gpu.to_device("text")),
        (TypeError, "objects", lambda: gpu.to_device(np.array([None]))),
        (TypeError, "byte order", lambda: gpu.to_device(np.zeros(2, ">i4"))),
        (TypeError, "byte order", lambda: gpu.empty(2, [("a", ">i4")])),
        (TypeError, "filled", lambda: gpu.to_device(np.ma.array([1], mask=[1]))),
        (TypeError, "not NoneType", lambda: gpu.to_device(None)),
        (TypeError, "on the device", lambda: gpu.to_device(b"abcd", out=np.zeros(4))),
        (TypeError, "on the device", lambda: gpu.to_host(np.zeros(4))),
        (TypeError, "on the host", lambda: gpu.to_host(x, out=x)),
        (TypeError, "shape is", lambda: gpu.empty(2.5, np.uint8)),
        (ValueError, "negative", lambda: gpu.zeros((2, -1), np.uint8)),
        (ValueError, "shape and dtype", lambda: gpu.to_device(np.zeros(4, np.int8), out=x)),
        (ValueError, "shape and dtype", lambda: gpu.to_device(x[1:], out=x)),
        (ValueError, "shape and dtype", lambda: gpu.to_host(x, out=np.zeros(5, np.uint8))),
        (ValueError, "3 bytes", lambda: gpu.to_device(b"abc", out=x)),
        (ValueError, "writable", lambda: gpu.to_host(x, out=frozen)),
        (ValueError, "not a uint8", lambda: gpu.to_device(256, out=x)),
        (ValueError, "not a uint8", lambda: gpu.to_device(0.5, out=x)),
    ]:
        with pytest.raises(error, match=words):
            await call()
    for error, words, call in [
        (TypeError, "to_host", lambda: np.asarray(x)),
        (TypeError, "to_host", lambda: bool(x)),
        (TypeError, "to_host", lambda: pickle.dumps(x)),
        (IndexError, "1-d DeviceArray cannot be indexed by 2", lambda: x[0, 1]),
        (IndexError, "only one", lambda: x[..., ...]),
        (TypeError, "indexed by", lambda: x[[0, 1]]),
        (TypeError, "indexed by", lambda: x[np.array([1])]),
        (TypeError, "indexed by", lambda: x[True]),
        (TypeError, "indexed by", lambda: x[..., 0.5]),
        (TypeError, "0-d", lambda: len(x[0])),
        (IndexError, "out of range", lambda: x[4]),
        (ValueError, "step", lambda: x[::2]),
        (ValueError, "reshape", lambda: x.reshape(3, -1)),
        (ValueError, "whole number", lambda: x.view(np.int64)),
        (ValueError, "multiple of 2", lambda: x[1:3].view(np.int16)),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert (await gpu.to_host(x)).tolist() == [0, 1, 2, 3]
