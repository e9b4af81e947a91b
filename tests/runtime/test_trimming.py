"""Idle memory goes back to the driver: by itself, and when asked."""

import gc

import numpy as np
import pytest
import trio
from support.common import until
from support.kernels import add, add_to

from trio_gpu._core import trimmer
from trio_gpu.testing import hold

MIB = 1 << 20


@pytest.fixture
async def trimmed(gpu):
    """Earlier tests' memory is gone from the pools."""
    gc.collect()
    await gpu.trim()
    return gpu


def pooled(gpu):
    return gpu.statistics().pooled_bytes


async def test_trim_gives_back_what_is_idle_and_nothing_else(trimmed):
    gpu, before = trimmed, pooled(trimmed)
    kept = await gpu.to_device(np.arange(10 * MIB, dtype=np.int32))
    dropped = [await gpu.empty(size * MIB, np.uint8) for size in (100, 30, 30, 30, 30)]
    await gpu.synchronize()
    in_use = pooled(gpu)
    dropped.clear()
    assert pooled(gpu) >= in_use + 220 * MIB
    await gpu.trim()
    assert pooled(gpu) <= before
    assert np.array_equal(await gpu.to_host(kept), np.arange(10 * MIB))
    assert not (await gpu.to_host(await gpu.zeros(3, np.int64))).any()


@pytest.mark.parametrize("awaited", [True, False])
async def test_an_idle_pool_shrinks_by_itself(trimmed, awaited, monkeypatch):
    """Work that nobody has waited for must let go of its arrays too."""
    monkeypatch.setattr(trimmer, "AGE", 1)
    gpu, pool = trimmed, trimmed._stream.device.memory
    before = pool.reserved_bytes()
    await gpu.zeros(200 * MIB, np.uint8)
    if awaited:
        await gpu.synchronize()
    await until(lambda: pool.reserved_bytes() <= before)


async def test_memory_that_is_used_between_two_looks_is_kept(trimmed):
    gpu, pool = trimmed, trimmed._stream.device.memory
    with gpu._stream.device.trimmer._trimming:  # so that only this test looks
        for _ in range(2 * trimmer.AGE):
            await gpu.empty(200 * MIB, np.uint8)
            pool.age()
            assert not pool.surplus(1, 2)
        pool.age()
        assert [segment.size for segment in pool.surplus(1, 2)] == [200 * MIB]


async def test_a_busy_executor_gives_memory_back_too(trimmed, monkeypatch):
    monkeypatch.setattr(trimmer, "AGE", 1)
    gpu, values, jobs = trimmed, np.zeros(4, np.int64), 0
    large = await gpu.empty(400 * MIB, np.uint8)
    await gpu.run(add, values, 0, threads=4)
    before = pooled(gpu)
    del large
    with trio.fail_after(60):
        while pooled(gpu) >= before + 200 * MIB:
            await gpu.run(add, values, 1, threads=4)
            jobs += 1
    assert (values == jobs).all()


@pytest.mark.cuda
async def test_freeing_is_put_off_while_it_would_stall_other_contexts(trimmed):
    gpu, device = trimmed, trimmed._stream.device
    x = await gpu.zeros(4, np.int64)
    await add_to(gpu, x, 0)
    await gpu.to_host(x)
    with device.trimmer._trimming:
        await gpu.empty(400 * MIB, np.uint8)
        async with gpu.fork() as fork:
            with hold(fork):
                for _ in range(2 * trimmer.AGE):
                    await trio.to_thread.run_sync(device.trimmer.look)
                    await add_to(gpu, x)
                assert (await gpu.to_host(x) == 2 * trimmer.AGE).all()
                assert pooled(gpu) >= 400 * MIB
                with pytest.raises(RuntimeError, match="hold"):
                    await gpu.trim()
    await until(lambda: pooled(gpu) < 400 * MIB)
