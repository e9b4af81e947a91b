"""`blake3` and `blake3_many` give what the `blake3` package does."""

import random
from itertools import pairwise

import numpy as np
import pytest
from blake3 import blake3

import trio_gpu
from trio_gpu import crypto
from trio_gpu.crypto import _batch, _blake3

from .hashing import contents, housed, misaligned, noise, ragged

KEY = noise(32, seed=1)
HOMES = ["ordinary", "pinned", "device"]
either_mode = pytest.mark.parametrize("key", [None, KEY], ids=["plain", "keyed"])


def around(*edges):
    return [edge + step for edge in edges for step in (-1, 0, 1)]


#: Every block of a chunk, every chunk of two tiles of 16, and the edges of larger tiles.
EDGES = [0, *around(*range(64, 1024, 64), *range(1024, 34 << 10, 1024), 255 << 10, 256 << 10)]


def digests(messages, key=None):
    return b"".join(blake3(bytes(message), key=key).digest() for message in messages)


async def test_a_known_answer(gpu, either_launch):
    expected = "af1349b9f5f9a1a6a0404dea36dcc9499bcb25c9adc112b7cc9a93cae41f3262"
    assert (await crypto.blake3(gpu, b"")).hex() == expected


@either_mode
async def test_one_message_around_every_edge(gpu, either_launch, key):
    sizes = [*EDGES, *around(64 << 10, 272 << 10, 512 << 10, 4 << 20), (4 << 20) + (273 << 10) + 5]
    raw = noise(max(sizes))
    data = await gpu.to_device(raw)
    for size in sizes:
        assert await crypto.blake3(gpu, data[:size], key=key) == digests([raw[:size]], key), size


@pytest.mark.parametrize("shift", range(16))
async def test_every_alignment(gpu, shift):
    sizes = [*range(131), *around(1024, 2048), 17 << 10, 100_003]
    raw = noise(max(sizes), seed=shift)
    data = await misaligned(gpu, raw, shift)
    for size in 1, 65, 2049, len(raw):  # all but the last share a launch
        assert await crypto.blake3(gpu, data[:size]) == digests([raw[:size]])
    found = await crypto.blake3_many(gpu, [data[:size] for size in sizes])
    assert found.tobytes() == digests(raw[:size] for size in sizes)


async def test_any_array_is_its_bytes_in_c_order(gpu, either_launch):
    values = np.arange(3000.0).reshape(30, 100)
    assert await crypto.blake3(gpu, values.T) == digests([values.T.tobytes()])
    assert await crypto.blake3(gpu, await gpu.to_device(values)) == digests([values.tobytes()])
    key = np.frombuffer(noise(64), np.uint16)[::2]
    assert await crypto.blake3(gpu, b"a", key=key) == digests([b"a"], key.tobytes())


@either_mode
@pytest.mark.parametrize("home", HOMES)
async def test_offsets_around_every_edge(gpu, key, home):
    messages, flat, offsets = ragged(random.Random(1).sample(EDGES, len(EDGES)))
    data = await housed(gpu, home, b"abc" + flat)
    found = await crypto.blake3_many(gpu, data, key=key, offsets=offsets + 3)
    assert found.shape == (len(messages), 32) and found.dtype == np.uint8
    assert found.tobytes() == digests(messages, key)


@either_mode
@pytest.mark.parametrize("width", [0, 1, 64, 100, *around(1024, 16 << 10), 3 << 10, 300_000])
async def test_rows(gpu, key, width):
    count = 5 if width > 4096 else 300
    rows = np.frombuffer(noise(count * width), np.uint8).reshape(count, width)
    for given in rows, await gpu.to_device(rows), list(rows):
        assert (await crypto.blake3_many(gpu, given, key=key)).tobytes() == digests(rows, key)


@pytest.mark.parametrize("seed", range(12))
async def test_random_batches(gpu, seed):
    """From nearly even sizes to wildly uneven ones, so that each level meets both numberings."""
    rng = random.Random(seed)
    low = rng.uniform(0, 18)
    high = min(low + rng.choice([0.2, 2, 19]), 19)
    sizes = [int(2 ** rng.uniform(low, high)) for _ in range(rng.randint(1, 30))]
    messages, flat, offsets = ragged(sizes + [0] * rng.randint(0, 1), seed)
    data, key = await gpu.to_device(flat), rng.choice([None, KEY])
    expected = digests(messages, key)
    assert (await crypto.blake3_many(gpu, data, key=key, offsets=offsets)).tobytes() == expected
    arrays = [await gpu.to_device(message) for message in messages]
    assert (await crypto.blake3_many(gpu, arrays, key=key)).tobytes() == expected


async def test_many_tiny_messages_and_a_long_one(gpu):
    sizes = random.Random(2).choices(range(70), k=10_000)
    for extra in [], [300_000]:
        messages, flat, offsets = ragged(sizes[:77] + extra + sizes[77:])
        data, expected = await gpu.to_device(flat), digests(messages)
        assert (await crypto.blake3_many(gpu, messages)).tobytes() == expected
        assert (await crypto.blake3_many(gpu, data, offsets=offsets)).tobytes() == expected
    views = [data[start:stop] for start, stop in pairwise(offsets)]
    assert (await crypto.blake3_many(gpu, views)).tobytes() == expected


async def test_no_messages(gpu):
    for messages in [], np.zeros((0, 5)), await gpu.empty((0, 5), np.uint8):
        assert (await crypto.blake3_many(gpu, messages)).shape == (0, 32)


@pytest.mark.parametrize("shift", [0, 5])
@pytest.mark.parametrize("home", HOMES)
async def test_out_gets_the_digests_and_nothing_else(gpu, home, shift):
    messages, _, _ = ragged([5, 0, 5000, 1024])
    memory = await housed(gpu, home, b"\xee" * 200)
    out = (memoryview(memory) if home == "ordinary" else memory)[shift:]
    await crypto.blake3_many(gpu, messages, out=out)
    assert await contents(gpu, memory) == (b"\xee" * shift + digests(messages)).ljust(200, b"\xee")


@pytest.mark.parametrize("seed", range(4))
async def test_items_from_all_homes(gpu, monkeypatch, seed):
    monkeypatch.setattr(_batch, "ALONE_BYTES", 5000)
    rng = random.Random(seed)
    messages, _, _ = ragged(rng.choices([0, 10, 3000, 5000, 20_000], k=30), seed)
    items = [await housed(gpu, rng.choice(HOMES), message) for message in messages]
    assert (await crypto.blake3_many(gpu, items, key=KEY)).tobytes() == digests(messages, KEY)


@pytest.fixture
def small_pieces(monkeypatch, own_launches):
    monkeypatch.setattr(_blake3, "HOST_PIECE_BYTES", 2048)
    monkeypatch.setattr(_blake3, "DEVICE_PIECE_BYTES", 8192)


@either_mode
@pytest.mark.parametrize("home", HOMES)
async def test_one_message_in_pieces(gpu, small_pieces, key, home):
    """A piece has 2 or 8 chunks. Beyond 16 or 4 pieces, the parts are cut up again."""
    for size in *around(2048, 8192, 32 << 10), 3072, 9216, (34 << 10) + 1, 140_000:
        data = await housed(gpu, home, noise(size))
        assert await crypto.blake3(gpu, data, key=key) == digests([noise(size)], key), size


@pytest.mark.parametrize("out_home", ["ordinary", "device"])
@pytest.mark.parametrize("home", HOMES)
async def test_a_batch_in_pieces(gpu, small_pieces, home, out_home):
    sizes = random.Random(3).choices([0, 0, 10, 100, 1500], k=60)
    sizes[20:24] = 2048, 2049, 8193, 40_000
    messages, flat, offsets = ragged(sizes)
    items = [await housed(gpu, home, message) for message in messages]
    for given, marks in (await housed(gpu, home, flat), offsets), (items, None):
        out = await housed(gpu, out_home, bytes(60 * 32))
        await crypto.blake3_many(gpu, given, key=KEY, offsets=marks, out=out)
        assert await contents(gpu, out) == digests(messages, KEY)


async def test_a_mapped_file_larger_than_the_memory_limit(gpu_device, tmp_path):
    raw = noise(1_500_001)
    (tmp_path / "file").write_bytes(raw)
    data = np.memmap(tmp_path / "file", mode="r")
    async with trio_gpu.open_gpu_executor(gpu_device, memory_limit=128 << 10) as gpu:
        assert await crypto.blake3(gpu, data) == digests([raw])
        for width in 100, 100_000:
            rows = data[:300_000].reshape(-1, width)
            assert (await crypto.blake3_many(gpu, rows)).tobytes() == digests(rows)
        await gpu.synchronize()
        assert gpu.statistics().device_bytes == 0


@pytest.mark.parametrize("limit", [4096, 1 << 16])
async def test_many_calls_take_turns_under_a_memory_limit(gpu_device, either_launch, limit):
    messages = [noise(size, size) for size in [100, 3000, limit + 1, 2 * limit] * 5]
    async with trio_gpu.open_gpu_executor(gpu_device, memory_limit=limit) as gpu:
        calls = [lambda gpu, message=message: crypto.blake3(gpu, message) for message in messages]
        assert b"".join(await gpu.gather(*calls)) == digests(messages)


async def test_the_chunk_counter_has_64_bits(gpu):
    """No test can hash 4 TiB, so this only shows that the high word is not dropped."""
    message, values = _batch.Batch.of(await gpu.zeros(10, np.uint8)), set()
    for start in 0, 1 << 42, 1 << 43:
        value, mode = await gpu.empty(32, np.uint8), _blake3.Mode().subtree(start)
        await _blake3.queue_batch(gpu, message, value, mode)
        values.add(await contents(gpu, value))
    assert len(values) == 3


@pytest.mark.cuda
async def test_4_gib_and_more(gpu):
    size, tail, zeros = 1 << 32, noise(1000), bytes(1 << 26)
    data = await gpu.zeros(size + len(tail), np.uint8)
    await gpu.to_device(tail, out=data[size:])
    reference = blake3(max_threads=blake3.AUTO)
    for _ in range(size // len(zeros)):
        reference.update(zeros)
    assert await crypto.blake3(gpu, data[:size]) == reference.digest()
    found = await crypto.blake3_many(gpu, data, offsets=[0, size, data.size])
    assert found.tobytes() == reference.digest() + digests([tail])
    assert await crypto.blake3(gpu, data) == reference.update(tail).digest()
