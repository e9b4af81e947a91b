"""Sequences of device arrays, which kernels find through a table of addresses."""

import gc
import random
import weakref

import numpy as np
import pytest
import trio
import trio.testing

from trio_gpu import crypto
from trio_gpu._api import by_address
from trio_gpu._arrays import imports
from trio_gpu._arrays.layout import Foreign
from trio_gpu.crypto import _blake3_flow, _sequences
from trio_gpu.crypto._messages import read_messages
from trio_gpu.testing import hold

from . import hashing, test_blake3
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
    batch = await read_messages(gpu, arrays)
    assert gpu.statistics().launches - before == 1
    assert await contents(gpu, batch.data) == flat
    assert (batch.offsets == offsets).all() and batch.longest == max(sizes)


@either_hash
@pytest.mark.parametrize("seed", range(4))
async def test_mixed_items_in_several_tables(gpu, monkeypatch, many, digests, seed):
    monkeypatch.setattr(by_address, "_AT_ONCE", 7)
    monkeypatch.setattr(_sequences, "ARRAYS_AT_ONCE", 20)
    monkeypatch.setattr(_blake3_flow, "ARRAYS_AT_ONCE", 20)
    rng = random.Random(seed)
    messages, _, _ = ragged([*rng.choices([0, 1, 17, 5000], k=60), *[0] * 20, 3], seed)
    homes = ["device" if seed % 2 else "ordinary", *rng.choices(["device", "ordinary"], k=80)]
    items = [await housed(gpu, *pair) for pair in zip(homes, messages, strict=True)]
    assert (await many(gpu, items)).tobytes() == digests(messages)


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
