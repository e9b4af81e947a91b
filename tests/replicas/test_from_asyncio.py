"""The same calls from asyncio, uvloop and AnyIO."""

import asyncio

import pytest
import trio

import trio_gpu

from .setups import die, echo, hang_with_the_gil, record, run_anything, throw
from .watching import is_alive, lines

pytestmark = pytest.mark.quick_starts


async def use(gate, log, timeout):
    async with trio_gpu.open_replicas(run_anything, devices=["cpu"], kill_after=0) as replicas:
        values = [*range(20), bytes(1 << 20)]
        assert await asyncio.gather(*(replicas.call(echo, each) for each in values)) == values
        with pytest.raises(KeyError):
            await replicas.call(throw, KeyError)

        stuck = asyncio.create_task(replicas.call(hang_with_the_gil, gate.path))
        while not lines(f"{gate.path}.pid"):
            await asyncio.sleep(0.005)
        with pytest.raises(TimeoutError):
            await timeout(replicas.call(record, log, "sent ahead"))
        stuck.cancel()
        assert await replicas.call(record, log, "after") == "after"
        assert stuck.cancelled() and lines(log) == ["after"]
        assert not is_alive(int(*lines(f"{gate.path}.pid")))
        with pytest.raises(trio_gpu.LostReplicaError):
            await replicas.call(die)
    with pytest.raises(trio.ClosedResourceError):
        await replicas.call(echo, 1)


def test_asyncio(gate, log):
    asyncio.run(use(gate, log, lambda call: asyncio.wait_for(call, 0.01)))


def test_anyio_on_uvloop(gate, log):
    anyio, _ = pytest.importorskip("anyio"), pytest.importorskip("uvloop")

    async def timeout(call):
        with anyio.fail_after(0.01):
            await call

    anyio.run(use, gate, log, timeout, backend_options={"use_uvloop": True})


def test_cancelling_the_block_kills_its_call(gate):
    async def block():
        async with trio_gpu.open_replicas(run_anything, devices=["cpu"]) as replicas:
            await replicas.call(hang_with_the_gil, gate.path)

    async def main():
        task = asyncio.create_task(block())
        while not lines(f"{gate.path}.pid"):
            await asyncio.sleep(0.005)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert not is_alive(int(*lines(f"{gate.path}.pid")))

    asyncio.run(main())
