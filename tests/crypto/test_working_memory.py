"""The arrays that a call makes for itself."""

import numpy as np
import pytest

from trio_gpu import crypto
from trio_gpu._api import library
from trio_gpu.crypto import _batch, _blake3, _inputs

from .ciphers import KEY, flip, seal
from .hashing import noise, ragged
from .test_blake3 import digests


async def test_the_pieces_of_a_list_take_memory_of_one_size(gpu, monkeypatch):
    """Only then can the pool reuse it without zeroing it first."""
    monkeypatch.setattr(_batch, "ALONE_BYTES", 1000)
    monkeypatch.setattr(_blake3, "HOST_PIECE_BYTES", 16 << 10)
    sizes, empty = [], library.empty

    def noting(context, count, *dtype):
        sizes.append(count)
        return empty(context, count, *dtype)

    monkeypatch.setattr(library, "empty", noting)
    messages, _, _ = ragged([9000, 11_000, 13_000, 15_000, 10_000])
    assert (await crypto.blake3_many(gpu, messages)).tobytes() == digests(messages)
    assert [size for size in sizes if size > 8000] == [16 << 10] * 5


async def test_verdicts_that_come_down_into_pinned_memory(gpu, pieces, monkeypatch):
    monkeypatch.setattr(_inputs, "_MOST_UNPINNED", 0)
    cipher, nonces = crypto.AESGCM(KEY), [n.to_bytes(12) for n in range(6)]
    messages = [noise(size, size) for size in (0, 700, 700, 3000, 5, 700)]
    sealed = [seal(message, b"", nonce) for message, nonce in zip(messages, nonces, strict=True)]
    assert await cipher.decrypt_many(gpu, nonces, sealed) == messages
    sealed[3], sealed[5] = flip(sealed[3], 9), flip(sealed[5], 9)
    out = np.ones(sum(map(len, messages)), np.uint8)
    with pytest.raises(crypto.InvalidTag) as caught:
        await cipher.decrypt_many(gpu, nonces, sealed, out=out)
    assert caught.value.indices == (3, 5)
    assert out.tobytes() == b"".join([*messages[:3], bytes(3000), messages[4], bytes(700)])
