"""Arguments of the hash functions that are easy to get wrong."""

import array
import ctypes
import mmap

import numpy as np
import pytest

from trio_gpu import crypto
from trio_gpu.crypto import _sha256

from .hashing import digests, noise

pytestmark = pytest.mark.filterwarnings("error:.*serial work:RuntimeWarning")

RAW = noise(24)


def hmac_many(gpu, messages, **options):
    return crypto.hmac_sha256_many(gpu, b"key", messages, **options)


@pytest.mark.parametrize(
    "call", [crypto.sha256_many, crypto.blake3_many, hmac_many], ids=["sha", "blake3", "hmac"]
)
async def test_offsets_that_could_count_items_or_rows_are_refused(gpu, call):
    words = np.frombuffer(RAW, np.uint32)
    rows = words.view(np.uint8).reshape(6, 4)
    for data in words, array.array("f", RAW), await gpu.to_device(words), rows:
        with pytest.raises(TypeError, match=r"flat uint8.*\* 4"):
            await call(gpu, data, offsets=[0, 2, 6])
    as_advised = await call(gpu, words.view(np.uint8), offsets=np.array([0, 2, 6]) * 4)
    assert (as_advised == await call(gpu, [RAW[:8], RAW[8:]])).all()


@pytest.mark.parametrize(
    "meant", [np.zeros(2, np.int32), np.zeros(3, np.int16), np.array([0, 1 << 24], np.int32)]
)
async def test_uint8_offsets_that_could_be_wider_ones_are_refused(gpu, meant):
    data = bytes(int(meant[-1]))
    for offsets in meant.view(np.uint8), await gpu.to_device(meant.tobytes()):
        with pytest.raises(TypeError, match=r"offsets\.view"):
            await crypto.blake3_many(gpu, data, offsets=offsets)


async def test_untyped_memory_is_no_list_of_offsets(gpu):
    for offsets in (
        bytearray(8),
        memoryview(bytes(8)),
        mmap.mmap(-1, 8),
        ctypes.create_string_buffer(8),
        memoryview(np.zeros(2, np.int32)).cast("B"),
        memoryview(np.zeros(2, [("start", "i4")])),
    ):
        with pytest.raises(TypeError, match=r"np\.frombuffer\(offsets"):
            await crypto.sha256_many(gpu, RAW, offsets=offsets)


async def test_offsets_that_declare_their_type_may_be_one_byte_wide(gpu):
    marks = np.array([0, 3, 9], np.uint8)
    for offsets in (
        marks,
        memoryview(marks),
        array.array("B", marks),
        (ctypes.c_int8 * 3)(0, 3, 9),
        memoryview(marks.astype(np.intp).tobytes()).cast("n"),
        await gpu.to_device(marks),
    ):
        result = await crypto.sha256_many(gpu, RAW, offsets=offsets)
        assert result.tobytes() == digests([RAW[:3], RAW[3:9]])


async def test_the_advice_for_arrows_offsets_holds_for_a_slice(gpu):
    pa = pytest.importorskip("pyarrow")
    a = pa.array([b"skipped", b"", b"wasp", b"skipped"])[1:3]
    _, raw, data = a.buffers()
    with pytest.raises(TypeError, match=r"a\.offset"):
        await crypto.sha256_many(gpu, data, offsets=raw)
    offsets = np.frombuffer(raw, np.int32)[a.offset : a.offset + len(a) + 1]
    result = await crypto.sha256_many(gpu, data, offsets=offsets)
    assert result.tobytes() == digests([b"", b"wasp"])


@pytest.mark.parametrize(
    "call",
    [
        lambda gpu, n: crypto.sha256_many(gpu, [b"", bytes(n)]),
        lambda gpu, n: crypto.sha256_many(gpu, np.zeros((2, n), np.uint8)),
        lambda gpu, n: crypto.sha256_many(gpu, bytes(200), offsets=[0, 1, 1 + n]),
        lambda gpu, n: crypto.hmac_sha256_many(gpu, b"key", [bytes(n)]),
        lambda gpu, n: crypto.sha256_chunks(gpu, bytes(200), n),
        lambda gpu, n: crypto.merkle_root(gpu, bytes(n), 1 << 30),
    ],
)
async def test_one_very_long_message_in_a_batch_is_warned_of(gpu, monkeypatch, call):
    monkeypatch.setattr(_sha256, "WARNING_BYTES", 100)
    await call(gpu, 100)
    with pytest.warns(RuntimeWarning, match="longest has 101 bytes") as caught:
        await call(gpu, 101)
    assert caught[0].filename == __file__
