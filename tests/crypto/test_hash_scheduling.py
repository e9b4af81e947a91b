"""How the hash functions wait, share the device, stay within memory, and are cancelled."""

import hmac
import random
from contextlib import ExitStack

import numpy as np
import pytest
import trio
import trio.testing

import trio_gpu
from trio_gpu import crypto
from trio_gpu.crypto import _pieces, _sha256
from trio_gpu.testing import hold

from .hashing import contents, digests, housed, noise, ragged, split, tree_hash

SMALL_CALLS = [
    lambda gpu: crypto.sha256(gpu, noise(5000)),
    lambda gpu: crypto.sha256(gpu, b""),
    lambda gpu: crypto.sha256_many(gpu, [b"a", b"bc"]),
    lambda gpu: crypto.sha256_many(gpu, []),
    lambda gpu: crypto.sha256_chunks(gpu, noise(5000), 100),
    lambda gpu: crypto.hmac_sha256_many(gpu, b"key", [b"a", b"bc"]),
    lambda gpu: crypto.merkle_root(gpu, noise(5000), 3),
    lambda gpu: crypto.merkle_root(gpu, b""),
]


@pytest.fixture
def small_pieces(monkeypatch, own_launches):
    monkeypatch.setattr(_sha256, "MAX_PIECE_BYTES", 1024)
    monkeypatch.setattr(_sha256, "SLICE_BYTES", 1024)


async def test_small_calls_are_a_checkpoint_each_and_share_one_sync(gpu):
    for call in SMALL_CALLS:
        before = gpu.statistics()
        await call(gpu)
        assert gpu.statistics().checkpoints - before.checkpoints == 1
    await gpu.gather(*SMALL_CALLS)  # The pools grow to hold all of them at once.
    before = gpu.statistics()
    await gpu.gather(*SMALL_CALLS)
    assert gpu.statistics().syncs - before.syncs == 1


@pytest.mark.parametrize("home", ["ordinary", "pinned", "device"])
@pytest.mark.parametrize("out_home", ["ordinary", "device"])
async def test_pieces(gpu, small_pieces, home, out_home):
    lengths = random.Random(3).choices([0, 0, 0, 10, 100, 500], k=150)
    lengths[20:23] = 1024, 1025, 3000
    messages, flat, offsets = ragged([*lengths, *[0] * 60])
    data, out = await housed(gpu, home, flat), await housed(gpu, out_home, bytes(210 * 32))

    await crypto.sha256_many(gpu, data, offsets=offsets, out=out)
    assert await contents(gpu, out) == digests(messages)
    await crypto.hmac_sha256_many(gpu, b"key", data, offsets=offsets, out=out)
    assert await contents(gpu, out) == b"".join(hmac.digest(b"key", m, "sha256") for m in messages)
    for chunk_size in 300, 1024, 2500:
        expected = digests(split(flat, chunk_size))
        await crypto.sha256_chunks(gpu, data, chunk_size, out=out)
        assert (await contents(gpu, out))[: len(expected)] == expected


async def test_a_mapped_file_larger_than_the_memory_limit(gpu_device, tmp_path):
    raw = noise(600_001)
    (tmp_path / "file").write_bytes(raw)
    data = np.memmap(tmp_path / "file", mode="r")
    async with trio_gpu.open_gpu_executor(gpu_device, memory_limit=128 << 10) as gpu:
        assert await crypto.sha256(gpu, data) == digests([raw])
        for size in 20, 4096, 200_000:
            chunks = split(raw, size)
            assert await crypto.merkle_root(gpu, data, size) == tree_hash(chunks)
            assert (await crypto.sha256_chunks(gpu, data, size)).tobytes() == digests(chunks)
        await gpu.synchronize()
        assert gpu.statistics().device_bytes == 0


async def test_a_tree_shrinks_under_the_smallest_limit(gpu_device):
    async with trio_gpu.open_gpu_executor(gpu_device, memory_limit=1024) as gpu:
        assert await crypto.merkle_root(gpu, noise(900), 100) == tree_hash(split(noise(900), 100))


async def test_a_lack_of_memory_comes_out_bare(gpu_device):
    async with trio_gpu.open_gpu_executor(gpu_device, memory_limit=1 << 16) as gpu:
        everything = await gpu.empty(1 << 16, np.uint8)
        with pytest.raises(trio_gpu.GpuMemoryError):
            await crypto.merkle_root(gpu, noise(100_000))
        del everything
        assert await crypto.merkle_root(gpu, noise(100_000)) == tree_hash(
            split(noise(100_000), 4096)
        )


async def test_lanes_work_at_the_same_time_on_their_own_forks(gpu):
    contexts, done, all_busy = set(), [], trio.Event()

    async def work(context, piece):
        contexts.add(context)
        if len(contexts) == _pieces.LANES:
            all_busy.set()
        await all_busy.wait()
        await context.synchronize()
        done.append(piece.start)

    await _pieces.Plan(gpu, 20, most_messages=1).run(gpu, work)
    assert sorted(done) == list(range(20))
    assert len(contexts - {gpu}) == _pieces.LANES


@pytest.mark.parametrize(
    "call",
    [
        lambda gpu, out: crypto.sha256(gpu, noise(8000)),
        lambda gpu, out: crypto.merkle_root(gpu, noise(8000), 100),
        lambda gpu, out: crypto.sha256_chunks(gpu, noise(8000), 100, out=out),
    ],
)
async def test_cancelling_does_not_wait_for_the_device(gpu, small_pieces, call):
    await call(gpu, None)
    out = np.zeros((80, 32), np.uint8)
    with hold(gpu):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(call, gpu, out)
            await trio.testing.wait_all_tasks_blocked()
            assert gpu.statistics().tasks_waiting > 0
            nursery.cancel_scope.cancel()
    await gpu.synchronize()
    assert not out.any()


async def test_later_work_follows_what_a_cancelled_pipeline_left_queued(gpu):
    source = await gpu.to_device(b"\1" * 100)
    target = await gpu.zeros(100, np.uint8)

    async def work(fork, piece):
        if piece.start == 0:
            holds.enter_context(hold(fork))
            await fork.to_device(source, out=target)
            scope.cancel()
        await fork.synchronize()

    async with gpu.fork() as bystander:
        with ExitStack() as holds:
            with trio.CancelScope() as scope:
                await _pieces.Plan(gpu, 2, most_messages=1).run(gpu, work)
            snapshot = await gpu.to_device(target)
            # Round trips, in which a copy that was not held back would run.
            for _ in range(5):
                await bystander.to_host(source)
    assert (await gpu.to_host(snapshot)).all()
