"""One warp hashes one whole message, which is how small calls share a launch."""

import numpy as np
import pytest
from blake3 import blake3
from numba import cuda
from support.ptx import to_ptx

from trio_gpu.crypto._kernels.blake3 import IV, KEYED_HASH, WARP_BYTES, hash_in_warp

from .hashing import noise

KEY = noise(32, seed=1)


@cuda.jit
def warp_each(data, starts, sizes, key, flags, digests):
    message = cuda.grid(1) // 32
    if message < starts.size:
        words = hash_in_warp(data, starts[message], sizes[message], key, flags)
        if cuda.laneid == 0:
            for n in range(8):
                digests[message, n] = words[n]


@pytest.mark.parametrize("key", [None, KEY], ids=["plain", "keyed"])
async def test_every_number_of_chunks_and_every_alignment(gpu, key):
    edges = [edge + step for edge in range(1024, WARP_BYTES + 1, 1024) for step in (-1, 0, 1)]
    cases = [(shift, size) for shift in range(16) for size in (*range(131), 1023, 1024, 1100)]
    cases += [(size % 19, size) for size in edges if size <= WARP_BYTES]
    starts, sizes = np.array(cases).T.copy()
    data, digests = noise(WARP_BYTES + 32), np.zeros((len(cases), 8), np.uint32)
    words = np.array(IV, np.uint32) if key is None else np.frombuffer(key, np.uint32)
    args = await gpu.to_device(data), starts, sizes, tuple(words), KEYED_HASH if key else 0, digests
    await gpu.run(warp_each, *args, grid=-(-len(cases) // 4), block=128)
    for (start, size), digest in zip(cases, digests, strict=True):
        assert digest.tobytes() == blake3(data[start : start + size], key=key).digest(), size


def test_compiles_to_ptx():
    integers, key = np.zeros(1, np.int64), tuple(np.array(IV, np.uint32))
    digests = np.zeros((1, 8), np.uint32)
    ptx = to_ptx(warp_each, np.zeros(1, np.uint8), integers, integers, key, 0, digests)
    assert "shfl.sync.down" in ptx
    assert ".local" not in ptx
