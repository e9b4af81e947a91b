"""Less usual things to pass as data, offsets and `out`."""

import array
import ctypes

import numpy as np
import pytest

from trio_gpu import crypto

from .ciphers import COUNTER, KEY, NONCE, ctr
from .hashing import digests, noise, split

RAW = noise(96)


@pytest.mark.parametrize(
    "offsets",
    [array.array("i", [0, 3, 9]), memoryview(np.array([0, 3, 9])), (ctypes.c_int * 3)(0, 3, 9)],
)
async def test_offsets_in_a_buffer_are_its_integers(gpu, offsets):
    result = await crypto.sha256_many(gpu, RAW, offsets=offsets)
    assert result.tobytes() == digests([RAW[:3], RAW[3:9]])


async def test_a_memoryview_keeps_its_rows_and_strides(gpu):
    rows = memoryview(RAW).cast("I", (3, 8))
    assert (await crypto.sha256_many(gpu, rows)).tobytes() == digests(split(RAW, 32))
    assert await crypto.aes_ctr(gpu, KEY, COUNTER, rows[::2]) == ctr(RAW[:32] + RAW[64:])


async def test_strided_records_keep_their_padding(gpu):
    records = np.frombuffer(RAW, np.dtype([("a", "u1"), ("b", "f8")], align=True))
    assert await crypto.sha256(gpu, records[::2]) == digests([b"".join(split(RAW, 16)[::2])])


class Copying:
    def __array__(self, dtype=None, copy=None):
        return np.zeros(8, np.uint8)


async def test_an_out_that_would_lose_the_result_is_refused(gpu):
    with pytest.raises(ValueError, match="read-only"):
        await crypto.aes_ctr(gpu, KEY, COUNTER, bytes(8), out=np.float64(0))
    with pytest.raises(TypeError, match="in place"):
        await crypto.aes_ctr(gpu, KEY, COUNTER, bytes(8), out=Copying())


async def test_a_key_on_the_device_is_refused(gpu):
    with pytest.raises(TypeError, match="key must be on the host"):
        crypto.AESGCM(await gpu.to_device(KEY))


@pytest.mark.parametrize(
    "call",
    [
        lambda: crypto.AESGCM(KEY).encrypt(NONCE, RAW, b"header"),
        lambda: crypto.AESGCM(KEY).encrypt_many([NONCE], [RAW], [b"header"]),
        lambda: crypto.merkle_root(RAW, 4096),
        lambda: crypto.sha256_many(None, [RAW]),
    ],
)
async def test_a_forgotten_context_is_named(call):
    with pytest.raises(TypeError, match="must be a GpuContext"):
        await call()
