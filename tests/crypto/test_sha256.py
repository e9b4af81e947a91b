"""SHA-256 and HMAC give the standard's answers for every length, alignment and kind of input."""

import array
import hashlib
import hmac
import random

import numpy as np
import pytest

from trio_gpu import crypto
from trio_gpu.crypto import _sha256
from trio_gpu.crypto._keys import state_after

from .hashing import contents, digests, housed, misaligned, noise, ragged, split
from .vectors import acvp_cases, needs

HOMES = ["ordinary", "pinned", "device"]
#: Around each 16-byte load, and each place where padding needs another block.
EDGES = [0, 1, 3, 15, 16, 17, 48, 49, 54, 55, 56, 57, 63, 64, 65, 119, 120, 127, 128, 129]


@needs("acvp-sha256")
async def test_nist_messages(gpu, either_launch):
    cases = [case for case in acvp_cases("acvp-sha256") if case["testType"] == "AFT"]
    messages = [bytes.fromhex(case["msg"])[: case["len"] // 8] for case in cases]
    expected = [bytes.fromhex(case["md"]) for case in cases]
    assert len(cases) == 512
    assert [bytes(row) for row in await crypto.sha256_many(gpu, messages)] == expected
    assert [await crypto.sha256(gpu, message) for message in messages] == expected


@needs("acvp-sha256")
async def test_nist_monte_carlo(gpu):
    (case,) = (case for case in acvp_cases("acvp-sha256") if case["testType"] == "MCT")
    seed = bytes.fromhex(case["msg"])
    results = [bytes.fromhex(result["md"]) for result in case["resultsArray"]]
    # Each result seeds the next thousand steps, so all hundred runs can go side by side.
    chains = [[start] * 3 for start in [seed, *results[:-1]]]
    for _ in range(1000):
        flat = b"".join(b"".join(chain)[: len(seed)].ljust(len(seed), b"\0") for chain in chains)
        rows = await crypto.sha256_chunks(gpu, flat, len(seed))
        chains = [[*chain[1:], bytes(row)] for chain, row in zip(chains, rows, strict=True)]
    assert [chain[-1] for chain in chains] == results


@pytest.mark.parametrize("shift", range(16))
async def test_every_length_at_every_alignment(gpu, either_launch, shift):
    data = await misaligned(gpu, noise(200), shift)
    for size in EDGES:
        assert await crypto.sha256(gpu, data[:size]) == digests([noise(200)[:size]])
    messages, flat, offsets = ragged(range(200))
    result = await crypto.sha256_many(gpu, await misaligned(gpu, flat, shift), offsets=offsets)
    assert result.tobytes() == digests(messages)


@pytest.mark.parametrize("count", [0, 1, 31, 32, 33, 127, 128, 129, 1000])
@pytest.mark.parametrize("width", [0, 55, 64])
async def test_rows(gpu, count, width):
    rows = np.frombuffer(noise(count * width), np.uint8).reshape(count, width)
    for messages in rows, await gpu.to_device(rows), list(rows):
        result = await crypto.sha256_many(gpu, messages)
        assert (type(result), result.shape, result.dtype) == (np.ndarray, (count, 32), np.uint8)
        assert result.tobytes() == digests(rows)


@pytest.mark.parametrize("size", [0, 1, 4095, 4096, 4097])
@pytest.mark.parametrize("chunk_size", [1, 56, 64, 4096, 1 << 70])
async def test_chunks(gpu, size, chunk_size):
    result = await crypto.sha256_chunks(gpu, noise(size), chunk_size)
    assert result.tobytes() == digests(split(noise(size), chunk_size))


async def test_threads_take_more_messages_while_one_has_a_long_one(gpu, monkeypatch):
    monkeypatch.setattr(_sha256.library, "multiprocessors", lambda gpu: 1)
    lengths = random.Random(1).choices(range(300), k=5000)
    lengths[7] = lengths[-1] = 50_000
    messages, flat, offsets = ragged(lengths)
    assert (await crypto.sha256_many(gpu, flat, offsets=offsets)).tobytes() == digests(messages)


async def test_kinds_of_data(gpu):
    values = np.arange(48, dtype=np.float32).reshape(6, 8)
    hosts = [values, values.T, values[::2, ::-3], values.astype(">i2"), np.array(2.5), values > 7]
    hosts += [np.zeros(3, "i2,f8"), np.arange(3).astype("M8[s]"), memoryview(b"abcdef")[::2]]
    hosts += [array.array("H", [1, 2, 3]), np.empty((0, 4))]
    kinds = [*hosts, b"abc", bytearray(b"abc"), await gpu.to_device(values)]
    expected = [*(host.tobytes() for host in hosts), b"abc", b"abc", values.tobytes()]
    for data, raw in zip(kinds, expected, strict=True):
        assert await crypto.sha256(gpu, data) == digests([raw])
    assert (await crypto.sha256_many(gpu, kinds[:-1])).tobytes() == digests(expected[:-1])
    assert (await crypto.sha256_many(gpu, kinds)).tobytes() == digests(expected)
    assert (await crypto.sha256_many(gpu, values.T)).tobytes() == digests(map(bytes, values.T))


async def test_tensors(gpu):
    torch = pytest.importorskip("torch")
    if gpu.device.kind == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    tensor = torch.arange(60, device=gpu.device.kind).reshape(6, 10).to(torch.bfloat16)
    for rows in tensor, tensor.T, tensor.cpu():
        raw = rows.contiguous().view(torch.int16).cpu().numpy()
        assert await crypto.sha256(gpu, rows) == digests([raw.tobytes()])
        out = torch.zeros((len(rows), 32), dtype=torch.uint8, device=gpu.device.kind)
        assert await crypto.sha256_many(gpu, rows, out=out) is out
        assert out.cpu().numpy().tobytes() == digests(raw)


@pytest.mark.parametrize("home", HOMES)
async def test_kinds_of_offsets(gpu, home):
    flat, marks = noise(250), [5, 5, 70, 200, 200]
    expected = digests([b"", flat[5:70], flat[70:200], b""])
    data = await housed(gpu, home, flat)
    arrays = [np.array(marks, dtype) for dtype in (np.int32, np.uint8, np.uint64, ">i8")]
    for offsets in [marks, *arrays, np.repeat(marks, 2)[::2], await gpu.to_device(arrays[0])]:
        assert (await crypto.sha256_many(gpu, data, offsets=offsets)).tobytes() == expected
    assert (await crypto.sha256_many(gpu, data, offsets=[250])).shape == (0, 32)


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("shift", [0, 1, 4])
async def test_out_gets_the_digests_and_nothing_around_them(gpu, home, shift):
    memory = await housed(gpu, home, b"\xee" * 400)
    out = np.frombuffer(memory, np.uint8)[shift:] if home == "ordinary" else memory[shift:]
    await crypto.sha256_chunks(gpu, noise(1000), 100, out=out)
    expected = b"\xee" * shift + digests(split(noise(1000), 100))
    assert await contents(gpu, memory) == expected.ljust(400, b"\xee")


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("size", [1023, 1024, 1025, 2048, 3000])
async def test_a_long_message_goes_in_slices(gpu, own_launches, monkeypatch, home, size):
    monkeypatch.setattr(_sha256, "SLICE_BYTES", 1024)
    data = await housed(gpu, home, noise(size))
    before = gpu.statistics().checkpoints
    assert await crypto.sha256(gpu, data) == digests([noise(size)])
    assert gpu.statistics().checkpoints - before == -(-size // 1024)


async def test_the_length_field_has_64_bits(gpu):
    absorbed = 5 << 40
    block = b"abc\x80".ljust(56, b"\0") + ((absorbed + 3) * 8).to_bytes(8, "big")
    scheme = _sha256.Scheme(absorbed=absorbed)
    digest = await _sha256.hash_one(gpu, np.frombuffer(b"abc", np.uint8), scheme)
    assert digest.view(">u4").tolist() == list(state_after(block))


async def test_a_very_long_message_warns(gpu, own_launches, monkeypatch, recwarn):
    assert _sha256.WARNING_BYTES == 16 << 20
    monkeypatch.setattr(_sha256, "WARNING_BYTES", 100)
    await crypto.sha256(gpu, bytes(100))
    assert not [warning for warning in recwarn if "merkle_root" in str(warning.message)]
    with pytest.warns(RuntimeWarning, match="merkle_root.*hashlib") as caught:
        assert await crypto.sha256(gpu, bytes(101)) == hashlib.sha256(bytes(101)).digest()
    assert caught[0].filename == __file__


@pytest.mark.parametrize("key_size", [0, 1, 16, 32, 63, 64, 65, 131])
async def test_hmac(gpu, key_size):
    key = noise(key_size, seed=9)

    def tags(messages):
        return b"".join(hmac.digest(key, bytes(message), "sha256") for message in messages)

    messages, flat, offsets = ragged(EDGES)
    assert (await crypto.hmac_sha256_many(gpu, key, messages)).tobytes() == tags(messages)

    data, out = await misaligned(gpu, flat, 5), await gpu.empty((len(messages), 32), np.uint8)
    assert await crypto.hmac_sha256_many(gpu, key, data, offsets=offsets, out=out) is out
    assert await contents(gpu, out) == tags(messages)

    rows = np.frombuffer(noise(200 * 57), np.uint8).reshape(200, 57)
    assert (await crypto.hmac_sha256_many(gpu, bytearray(key), rows)).tobytes() == tags(rows)


async def test_many_messages(gpu):
    """Enough that the checks and the joining leave the loop's thread, and take several steps."""
    messages, flat, offsets = ragged(random.Random(2).choices(range(20), k=140_000))
    expected, out = digests(messages), await gpu.empty((len(messages), 32), np.uint8)
    await crypto.sha256_many(gpu, await gpu.to_device(flat), offsets=offsets, out=out)
    assert await contents(gpu, out) == expected
    few = [*messages[:9000], bytearray(messages[9000])]
    assert (await crypto.sha256_many(gpu, few)).tobytes() == expected[: 9001 * 32]


@pytest.mark.cuda
async def test_past_4_gib(gpu):
    size, chunk, tail = 1 << 32, 1 << 14, noise(1000)
    data = await gpu.zeros(size + len(tail), np.uint8)
    await gpu.to_device(tail, out=data[size:])
    expected = digests([bytes(chunk)]) * (size // chunk) + digests([tail])
    assert (await crypto.sha256_chunks(gpu, data, chunk)).tobytes() == expected
    offsets = np.append(np.arange(0, size + 1, chunk), data.size)
    assert (await crypto.sha256_many(gpu, data, offsets=offsets)).tobytes() == expected

    left = digests([b"\0" + bytes(chunk)])
    for _ in range(32 - 14):
        left = digests([b"\1" + left + left])
    root = digests([b"\1" + left + digests([b"\0" + tail])])
    assert await crypto.merkle_root(gpu, data, chunk) == root
