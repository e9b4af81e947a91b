"""A call on a fork makes do with what that fork has reserved."""

import pytest

from trio_gpu import open_gpu_executor

from .blocks import note_blocks
from .calls import CALLS, ROW, check
from .hashing import noise

RESERVED = 128 << 10


@pytest.mark.parametrize("size", [120 * ROW, 600 * ROW])
@pytest.mark.parametrize("name", CALLS)
async def test_a_call_succeeds_when_all_other_memory_is_taken(gpu_device, name, size):
    call, plain = CALLS[name], noise(size)
    async with (
        open_gpu_executor(gpu_device, memory_limit=32 * RESERVED) as gpu,
        gpu.fork(reserve=RESERVED) as fork,
    ):
        rest = await gpu.empty(31 * RESERVED, "uint8")
        await check(fork, call, await call.run(fork, call.given(plain)), plain)
        del rest


@pytest.mark.parametrize("size", [120 * ROW, 600 * ROW])
@pytest.mark.parametrize("name", CALLS)
async def test_with_no_limit_it_takes_no_more_either(gpu, monkeypatch, name, size):
    call, plain, held = CALLS[name], noise(size), []
    note_blocks(monkeypatch, lambda span: held.append(gpu.statistics().device_bytes))
    async with gpu.fork(reserve=RESERVED // 2) as outer, outer.fork() as fork:
        await check(fork, call, await call.run(fork, call.given(plain)), plain)
    assert 0 < max(held) <= RESERVED // 2
