import array

import numpy as np
import pytest

import trio_gpu
from trio_gpu import crypto
from trio_gpu.crypto import _pieces

from .ciphers import COUNTER, HOMES, KEY, LENGTHS, ctr
from .hashing import contents, housed, misaligned, noise
from .vectors import acvp_cases, needs


@needs("acvp-aes-ctr")
async def test_nist_vectors(gpu, either_launch):
    cases = acvp_cases("acvp-aes-ctr")
    assert len(cases) == 150
    for case in cases:
        key, counter, plain, cipher = (bytes.fromhex(case[k]) for k in ("key", "iv", "pt", "ct"))
        result = await crypto.aes_ctr(gpu, key, counter, plain)
        spare_bits = -case["payloadLen"] % 8
        assert int.from_bytes(result) >> spare_bits == int.from_bytes(cipher) >> spare_bits


@pytest.mark.parametrize("key_size", [16, 24, 32])
async def test_lengths(gpu, either_launch, key_size):
    for length in LENGTHS:
        key, counter, data = noise(key_size, length), noise(16, length + 1), noise(length)
        result = await crypto.aes_ctr(gpu, key, counter, data)
        assert type(result) is bytes
        assert result == ctr(data, counter, key), length


@pytest.mark.parametrize("bits", [8, 16, 32, 64, 96, 128])
@pytest.mark.parametrize("piece", [1024, 1 << 20])
async def test_the_counter_carries(gpu, either_launch, monkeypatch, bits, piece):
    monkeypatch.setattr(_pieces, "PIECE_BYTES", piece)
    data = noise(6000)
    for blocks_left in 1, 33, 64, 256, 300:
        counter = ((int.from_bytes(COUNTER) | 2**bits - 1) + 1 - blocks_left).to_bytes(16)
        assert await crypto.aes_ctr(gpu, KEY, counter, data) == ctr(data, counter)


async def test_every_alignment_and_no_byte_outside_out(gpu, either_launch):
    data = noise(1045)
    for shift in range(16):
        for out_shift in {0, shift, 15 - shift}:
            room = await gpu.zeros(1100, np.uint8)
            source = await misaligned(gpu, data, shift)
            await crypto.aes_ctr(gpu, KEY, COUNTER, source, out=room[out_shift:])
            assert await contents(gpu, room) == (bytes(out_shift) + ctr(data)).ljust(1100, b"\0")


@pytest.mark.parametrize("shift", [1, 8, 15])
@pytest.mark.parametrize("in_place", [False, True])
async def test_unaligned_output_ends_anywhere_in_a_row(gpu, either_launch, shift, in_place):
    """Lanes store one another's bytes, also across rows, groups and the shares of warps."""
    for edge in 0, 512, 4096, 12288:
        for size in range(max(edge - 17, 0), edge + 18):
            data = noise(size)
            room = await gpu.to_device(b"\xff" * shift + data + b"\xff" * 40)
            out = room[shift : shift + size]
            source = out if in_place else await misaligned(gpu, data, 3)
            await crypto.aes_ctr(gpu, KEY, COUNTER, source, out=out)
            assert await contents(gpu, room) == b"\xff" * shift + ctr(data) + b"\xff" * 40


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("piece", [1024, 1 << 20])
async def test_homes(gpu, either_launch, monkeypatch, home, piece):
    monkeypatch.setattr(_pieces, "PIECE_BYTES", piece)
    data = noise(9001)
    source = await housed(gpu, home, data)
    for out_home in HOMES:
        out = await housed(gpu, out_home, bytes(9005))
        result = await crypto.aes_ctr(gpu, KEY, COUNTER, source, out=out)
        assert await contents(gpu, result) == ctr(data)
        assert await contents(gpu, out) == ctr(data) + bytes(4)
    assert await contents(gpu, source) == data
    await crypto.aes_ctr(gpu, KEY, COUNTER, source, out=source)
    assert await contents(gpu, source) == ctr(data)


async def test_device_data_gives_a_device_array(gpu):
    for values in np.linspace(0, 1, 60).reshape(6, 10), np.zeros(0):
        result = await crypto.aes_ctr(gpu, KEY, COUNTER, await gpu.to_device(values))
        assert isinstance(result, trio_gpu.DeviceArray)
        assert (result.shape, result.dtype) == ((values.nbytes,), np.uint8)
        assert await contents(gpu, result) == ctr(values.tobytes())


async def test_kinds_of_host_data(gpu):
    grid = np.arange(120, dtype=np.float32).reshape(10, 12)
    for data in grid, grid.T, grid[::2, 1:], array.array("h", range(50)), memoryview(noise(99))[3:]:
        assert await crypto.aes_ctr(gpu, KEY, COUNTER, data) == ctr(data.tobytes())
    key, counter = np.frombuffer(KEY, np.uint32), bytearray(COUNTER)
    assert await crypto.aes_ctr(gpu, key, counter, b"abc") == ctr(b"abc")


async def test_more_groups_than_warps(gpu):
    data = noise((40 << 20 if gpu.device.kind == "cuda" else 3 << 20) + 5)
    result = await crypto.aes_ctr(gpu, KEY, COUNTER, await gpu.to_device(data))
    assert await contents(gpu, result) == ctr(data)
    assert await crypto.aes_ctr(gpu, KEY, COUNTER, data) == ctr(data)


@pytest.mark.cuda
async def test_past_4_gib(gpu):
    data = await gpu.zeros(2**32 + 4099, np.uint8)
    await crypto.aes_ctr(gpu, KEY, COUNTER, data, out=data)
    for start in 2**31 - 32, 2**32 - 32, 2**32 + 4048:
        counter = (int.from_bytes(COUNTER) + start // 16).to_bytes(16)
        assert await contents(gpu, data[start : start + 51]) == ctr(bytes(51), counter)


async def test_a_mapped_file_larger_than_the_memory_limit(gpu_device, tmp_path):
    raw = noise(300_001)
    (tmp_path / "file").write_bytes(raw)
    mapped = np.memmap(tmp_path / "file", mode="r+")
    async with trio_gpu.open_gpu_executor(gpu_device, memory_limit=128 << 10) as gpu:
        await crypto.aes_ctr(gpu, KEY, COUNTER, mapped, out=mapped)
    assert mapped.tobytes() == ctr(raw)


async def test_bad_input_queues_nothing(gpu):
    host, device = np.zeros(64, np.uint8), await gpu.zeros(64, np.uint8)
    before = gpu.statistics().launches
    for error, message, changes in [
        (ValueError, "16, 24 or 32", {"key": b"secret"}),
        (TypeError, "key is a str", {"key": "secret, 16 bytes"}),
        (ValueError, "must be 16", {"counter": bytes(12)}),
        (TypeError, "counter must be bytes-like", {"counter": 1}),
        (TypeError, "encode", {"data": "text"}),
        (TypeError, "Python objects", {"data": np.array([None])}),
        (ValueError, "needs 32", {"out": host[:31]}),
        (ValueError, "read-only", {"out": bytes(32)}),
        (ValueError, "strided", {"out": host[::2]}),
        (ValueError, "overlaps", {"data": host[:32], "out": host[16:]}),
        (ValueError, "overlaps", {"data": device[1:33], "out": device}),
    ]:
        with pytest.raises(error, match=message) as caught:
            await crypto.aes_ctr(
                gpu, **{"key": KEY, "counter": COUNTER, "data": bytes(32), **changes}
            )
        assert "secret" not in str(caught.value)
    assert gpu.statistics().launches == before
