"""What the hash functions refuse, before they queue anything."""

from dataclasses import replace

import numpy as np
import pytest

from trio_gpu import crypto

from .hashing import digests

ROWS = np.zeros((2, 40), np.uint8)


def refusals():
    def many(messages=ROWS, **options):
        return lambda gpu: crypto.sha256_many(gpu, messages, **options)

    def marks(offsets):
        return many(bytes(10), offsets=offsets)

    yield TypeError, "encode", lambda gpu: crypto.sha256(gpu, "text")
    yield TypeError, "bytes-like", lambda gpu: crypto.sha256(gpu, 5)
    yield TypeError, "bytes-like", lambda gpu: crypto.sha256(gpu, [1, 2])
    yield TypeError, "objects", lambda gpu: crypto.sha256(gpu, np.array([b"a"], object))
    yield TypeError, "encode", lambda gpu: crypto.merkle_root(gpu, "text")
    yield TypeError, "key is a str", lambda gpu: crypto.hmac_sha256_many(gpu, "key", ROWS)
    yield TypeError, "key must", lambda gpu: crypto.hmac_sha256_many(gpu, 32, ROWS)
    yield ValueError, "at least 1", lambda gpu: crypto.sha256_chunks(gpu, b"a", 0)
    yield ValueError, "at least 1", lambda gpu: crypto.merkle_root(gpu, b"", -1)
    yield TypeError, "an int", lambda gpu: crypto.merkle_root(gpu, b"a", 4096.0)
    yield TypeError, "encode", many("text")
    yield TypeError, r"messages\[1\] is a str", many([b"a", "b"])
    yield TypeError, r"messages\[0\] must", many([None])
    yield ValueError, "1-D", many(b"flat")
    yield ValueError, "3-D", many(np.zeros((2, 2, 2)))
    yield TypeError, "sequence", many([b"a"], offsets=[0, 1])
    yield ValueError, r"offsets\[2\]", marks([0, 5, 4, 10])
    yield ValueError, r"offsets\[32769\]", marks(np.append(np.ones(32769, int), 0))
    yield ValueError, "10 bytes", marks([0, 11])
    yield ValueError, "10 bytes", marks([0, 6, 12])
    yield ValueError, "10 bytes", marks([4, 8, 12])
    yield ValueError, r"offsets\[2\]", marks([0, 2**63 - 1, -2, 3])
    yield ValueError, "10 bytes", marks([-1, 3])
    yield ValueError, "10 bytes", marks([11])
    yield ValueError, "offsets", marks(np.array([1, 2**64 - 1], np.uint64))
    yield ValueError, "offsets", marks([1, -(2**63), 2])
    yield ValueError, r"n \+ 1", marks([])
    yield ValueError, r"n \+ 1", marks([[0, 1]])
    yield TypeError, "integers", marks([0.0, 1.0])
    yield TypeError, "integers", marks(b"\0\1")
    yield ValueError, "needs 64", many(out=bytearray(63))
    yield ValueError, "read-only", many(out=bytes(64))
    yield ValueError, "strided", many(out=np.zeros(128, np.uint8)[::2])
    yield ValueError, "rows of 64", many(out=np.zeros((2, 64), np.uint8))
    yield ValueError, "overlaps", many(out=ROWS.reshape(-1)[8:])
    yield TypeError, "out must", many(out=[])


@pytest.mark.parametrize(("error", "words", "call"), list(refusals()))
async def test_bad_input(gpu, error, words, call):
    before = gpu.statistics()
    with pytest.raises(error, match=words):
        await call(gpu)
    # An earlier test's memory may come back to the pool at any time.
    assert replace(gpu.statistics(), pooled_bytes=before.pooled_bytes) == before
    assert await crypto.sha256(gpu, b"on") == digests([b"on"])


async def test_bad_input_on_the_device(gpu):
    memory = await gpu.zeros(128, np.uint8)
    with pytest.raises(ValueError, match="overlaps"):
        await crypto.sha256_chunks(gpu, memory[:65], 64, out=memory[64:])
    with pytest.raises(ValueError, match="needs 32"):
        await crypto.sha256_chunks(gpu, memory[:64], 64, out=memory[97:])
    with pytest.raises(ValueError, match="128 bytes"):
        await crypto.sha256_many(gpu, memory, offsets=await gpu.to_device(np.array([0, 129])))
    assert gpu.statistics().launches == 0


async def test_no_error_shows_the_key(gpu):
    for key in "hunter2", ["hunter2"], np.array(["hunter2"], object):
        with pytest.raises(TypeError) as caught:
            await crypto.hmac_sha256_many(gpu, key, ROWS)
        assert "hunter2" not in str(caught.value)
