"""Sequences, which are read piece by piece. Kernels find device items through a table."""

import gc
import random
import weakref
from functools import partial

import numpy as np
import pytest
import trio
import trio.testing

from trio_gpu import crypto, open_gpu_executor
from trio_gpu._api import library
from trio_gpu._arrays import imports
from trio_gpu._arrays.layout import Foreign
from trio_gpu.crypto import _batch, _blake3
from trio_gpu.crypto._messages import read_messages
from trio_gpu.testing import hold

from . import hashing, test_blake3
from .blocks import note_blocks
from .ciphers import KEY, seal
from .hashing import contents, housed, misaligned, noise, ragged

either_hash = pytest.mark.parametrize(
    ("many", "digests"),
    [(crypto.sha256_many, hashing.digests), (crypto.blake3_many, test_blake3.digests)],
    ids=["joined", "in place"],
)


def tensor_on(gpu, torch, data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone().to(gpu.device.kind)


@pytest.mark.parametrize("first", range(16))
async def test_one_launch_joins_arrays_at_all_alignments(gpu, first):
    sizes = [first, *range(35), 0, 4095, 4096, 4097, 0, 8192, 20_001]
    messages, flat, offsets = ragged(sizes, first)
    arrays = [await misaligned(gpu, m, (first + 5 * n) % 16) for n, m in enumerate(messages)]
    before = gpu.statistics().launches
    batch = await _batch.joined(gpu, await read_messages(gpu, arrays))
    assert gpu.statistics().launches - before == 1
    assert await contents(gpu, batch.data) == flat
    assert (batch.offsets == offsets).all() and batch.longest == max(sizes)


@either_hash
@pytest.mark.parametrize("seed", range(4))
async def test_mixed_items_in_several_tables(gpu, monkeypatch, many, digests, seed):
    monkeypatch.setattr(library, "_AT_ONCE", 7)
    monkeypatch.setattr(_batch, "ARRAYS_AT_ONCE", 20)
    monkeypatch.setattr(_blake3, "ARRAYS_AT_ONCE", 20)
    rng = random.Random(seed)
    messages, _, _ = ragged([*rng.choices([0, 1, 17, 5000], k=60), *[0] * 20, 3], seed)
    homes = ["device" if seed % 2 else "ordinary", *rng.choices(["device", "ordinary"], k=80)]
    items = [await housed(gpu, *pair) for pair in zip(homes, messages, strict=True)]
    assert (await many(gpu, items)).tobytes() == digests(messages)


@pytest.mark.parametrize("homes", [["ordinary", "pinned"], ["device"], ["ordinary", "device"]])
async def test_a_sequence_need_not_fit_at_once(gpu, monkeypatch, homes):
    """Some items go up alone, some with their neighbours, and some are longer than a piece."""
    monkeypatch.setattr(_batch, "ALONE_BYTES", 1000)
    rng, cipher = random.Random(0), crypto.AESGCM(KEY)
    messages, flat, _ = ragged([*rng.choices([0, 1, 17, 999, 1000, 3000], k=150), 20_000, 5])
    nonces, extras = [n.to_bytes(12) for n in range(len(messages))], messages[::-1]
    sealed = list(map(seal, messages, extras, nonces))

    async def scattered(items):
        return [await housed(gpu, rng.choice(homes), item) for item in items]

    items, associated, to_open = [await scattered(each) for each in (messages, extras, sealed)]
    out, peaks = bytearray(sum(map(len, sealed))), []
    await gpu.synchronize()
    before, reserved = gpu.statistics().device_bytes, len(flat) // 2
    note_blocks(monkeypatch, lambda span: peaks.append(gpu.statistics().device_bytes))
    async with gpu.fork(reserve=reserved) as fork:
        assert (await crypto.sha256_many(fork, items)).tobytes() == hashing.digests(messages)
        assert (await crypto.blake3_many(fork, items)).tobytes() == test_blake3.digests(messages)
        await cipher.encrypt_many(fork, nonces, items, associated, out=out)
        assert out == b"".join(sealed)
        assert bytes(await cipher.decrypt_many(fork, nonces, to_open, associated, out=out)) == flat
    assert 0 < max(peaks) - before <= reserved


@either_hash
@pytest.mark.parametrize("last", ["ordinary", "device"])
async def test_a_pinned_item_is_read_after_the_copy_that_fills_it(gpu, many, digests, last):
    messages = [b"first", noise(100), noise(20_000)]
    pinned, source = await housed(gpu, "pinned", bytes(100)), await gpu.to_device(messages[1])
    items, out = [messages[0], pinned, await housed(gpu, last, messages[2])], bytearray(96)
    # The reservation puts the last item in a piece of its own.
    async with gpu.fork(reserve=4096) as fork:
        await many(fork, items)
        async with trio.open_nursery() as nursery:
            with hold(fork):
                nursery.start_soon(partial(fork.to_host, source, out=pinned))
                await trio.testing.wait_all_tasks_blocked()
                nursery.start_soon(partial(many, fork, items, out=out))
                await trio.testing.wait_all_tasks_blocked()
    assert out == digests(messages)


@either_hash
@pytest.mark.parametrize("read", ["as rows", "as items", "as offsets"])
async def test_so_is_a_strided_view_of_pinned_memory(gpu, many, digests, read):
    values = np.arange(8, 32, dtype=np.uint32).reshape(4, 6)
    pinned, source = await gpu.pinned_empty(values.shape, values.dtype), await gpu.to_device(values)
    rows, data, out = pinned[:3, ::2], noise(32), bytearray(96)
    call, messages = partial(many, gpu, rows), [row.tobytes() for row in values[:3, ::2]]
    if read == "as items":
        call = partial(many, gpu, list(rows))
    elif read == "as offsets":
        call = partial(many, gpu, data, offsets=pinned[:, 0])
        messages = [data[8:14], data[14:20], data[20:26]]
    await call()
    async with trio.open_nursery() as nursery:
        with hold(gpu):
            for step in partial(gpu.to_host, source, out=pinned), partial(call, out=out):
                nursery.start_soon(step)
                await trio.testing.wait_all_tasks_blocked()
    assert out == digests(messages)


@either_hash
async def test_an_out_that_overlaps_a_host_item_is_refused(gpu, many, digests):
    table = np.frombuffer(bytearray(noise(400)), np.uint8).reshape(4, 100)
    for item in table[0, 90:], table[:, 40]:
        with pytest.raises(ValueError, match="overlaps"):
            await many(gpu, [b"first", item], out=table[0, 30:94])
    beside = table[:, :30]
    await many(gpu, [b"first", beside], out=table[0, 30:94])
    assert table[0, 30:94].tobytes() == digests([b"first", beside.tobytes()])


@either_hash
async def test_a_strided_tensor_is_read_before_any_digest_lands_on_it(
    gpu_device, torch, many, digests
):
    async with open_gpu_executor(gpu_device, memory_limit=1 << 16) as gpu:
        messages = [noise(3000, seed) for seed in range(9)]
        out = tensor_on(gpu, torch, noise(320))
        await many(gpu, [*messages, out[::2]], out=out)
        assert out.cpu().numpy().tobytes() == digests([*messages, noise(320)[::2]])


@either_hash
async def test_a_models_tensors(gpu, torch, many, digests):
    square = torch.arange(4096.0, device=gpu.device.kind).reshape(64, 64)
    tensors = [square, square.T, square.bfloat16(), square[3, 1:], square[:0], square[5, 5]]
    tensors += [square[:, ::2], torch.nn.Parameter(square + 1), square > 7]
    raw = [t.detach().contiguous().reshape(-1).view(torch.uint8).cpu().numpy() for t in tensors]
    assert (await many(gpu, tensors)).tobytes() == digests(raw)
    assert (await many(gpu, [b"first", *tensors])).tobytes() == digests([b"first", *raw])


@either_hash
async def test_dropped_arrays_stay_in_use_until_the_work_ends(gpu, torch, many, digests):
    async def made():
        ours = [await gpu.zeros(1 << 16, np.uint8) for _ in range(8)]
        return [*ours, tensor_on(gpu, torch, noise(100))]

    await many(gpu, await made())
    arrays = await made()
    storage = weakref.ref(arrays[-1].untyped_storage())
    await gpu.synchronize()
    with hold(gpu):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(many, gpu, arrays)
            await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
        gc.collect()
        in_use = gpu.statistics().device_bytes
        arrays.clear()
        gc.collect()
        assert gpu.statistics().device_bytes == in_use
        assert storage() is not None
    await gpu.synchronize()
    assert gpu.statistics().device_bytes == 0
    assert storage() is None


@either_hash
async def test_each_producers_stream_is_waited_for_once(gpu, torch, monkeypatch, many, digests):
    """The CPU device has no other streams, so here tensors only claim to have one."""
    if gpu.device.kind != "cpu":
        pytest.skip("the next test has real streams")
    tensors, waits = [tensor_on(gpu, torch, bytes([n + 1]) * 9) for n in range(12)], []
    launches = gpu.statistics().launches

    def borrow(device, tensor):
        foreign = imports.from_tensor(tensor)
        return Foreign(foreign.owner, foreign.address, foreign.layout, 100 + int(tensor[0]) % 2)

    def note(stream, buffer, producer):
        waits.append((producer, gpu.statistics().launches - launches))

    monkeypatch.setattr(imports, "borrow_from_library", borrow)
    monkeypatch.setattr(type(gpu._stream), "add_stream_wait", note)
    assert (await many(gpu, tensors)).tobytes() == digests([t.numpy() for t in tensors])
    assert sorted(waits) == [(100, 0), (101, 0)]


@pytest.mark.cuda
@either_hash
async def test_the_hash_follows_a_busy_producer(gpu, torch, many, digests):
    tensors = [torch.ones(5000, dtype=torch.uint8, device="cuda") for _ in range(8)]
    torch.cuda._sleep(1)
    await many(gpu, tensors)  # Loading a kernel would wait for the producer too.
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        for tensor in tensors:
            tensor.fill_(7)
        assert (await many(gpu, tensors)).tobytes() == digests([b"\7" * 5000] * 8)
